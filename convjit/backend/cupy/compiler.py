"""From a kernel's name and constants to machine code, through NVRTC and the disk cache. It needs no GPU."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from convjit import cache as disk
from convjit.backend.gpu.arguments import Choice, Constants

_TYPES = {
    **{"float32": "float", "float64": "double", "float16": "Half", "bfloat16": "BFloat"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
    **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned"},
}


@cache
def sources() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "kernels").iterdir()}


def variant_header(constants: Constants) -> str:
    """The text of variant.cuh. Its values are numbers, types and members of fixed lists, never a user's text."""

    def line(name: str, value: int | np.dtype | Choice) -> str:
        if isinstance(value, np.dtype):
            return f"using {name} = {_TYPES[value.name]};"
        return f"#define {name} {'::'.join(value) if isinstance(value, Choice) else int(value)}"

    return "\n".join(line(*item) for item in constants.items()) + "\n"


def main_source(kernel: str, argument_bytes: int) -> str:
    return f'#include "{kernel}.cu"\nstatic_assert(sizeof(Arguments) == {argument_bytes});\n'


def cubin(source: str, variant: str, capability: int) -> bytes:
    name = disk.entry_name("cubin", source, variant, capability, version())
    if (code := disk.read(name)) is None:
        code, _ = compile_without_spills(source, variant, capability)
        disk.write(name, code)
    return code


def compile_without_spills(source: str, variant: str, capability: int) -> tuple[bytes, str]:
    """The machine code and the assembler's report. A kernel that spills is given more registers."""
    for relaxed in 0, 1, 2, 8:
        code, report = _compile(source, f"{variant}#define RELAXED {relaxed}\n", capability)
        if " 0 bytes spill stores" in report:
            break
    return code, report


@cache
def version() -> tuple[int, ...]:
    return tuple(_call("nvrtcVersion"))


def _compile(source: str, variant: str, capability: int) -> tuple[bytes, str]:
    headers = {**sources(), "variant.cuh": variant.encode()}
    names = [name.encode() for name in headers]
    # Only the "a" target has wgmma, and it runs on every sm_90.
    options = [f"-arch=sm_{capability}{'a' * (capability == 90)}".encode(), b"-std=c++17", b"--ptxas-options=-v"]
    if version() >= (12, 9):
        options.append(b"--no-cache")  # what comes from the driver's cache has no report
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"main.cu", len(names), [*headers.values()], names)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{_log(program)}\n{variant}") from None
        return _fetch(program, "CUBIN"), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _log(program: Any) -> str:
    return _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(*_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *values = getattr(nvrtc, function)(*arguments)
    if status:
        raise RuntimeError(f"NVRTC reports {status.name}.")
    return values
