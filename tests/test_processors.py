"""The CPU kernels as other processors would get them."""

import platform
import re
from contextlib import contextmanager
from itertools import cycle, product
from unittest.mock import patch

import llvmlite.binding as llvm
import numpy as np
import pytest
from ml_dtypes import bfloat16

import convjit
from tests.processes import run

ARM = "aarch64-unknown-linux-gnu"
BYTE_PAIRS = list(product(("uint8", "int8"), repeat=2))
LAYERS = [  # inputs, outputs, groups, kernel, precision
    (64, 64, 1, 3, "high"),
    (32, 24, 1, 5, "highest"),
    (3, 32, 1, 7, "high"),
    (32, 32, 32, 3, "high"),
    (32, 32, 32, 7, "high"),
    (32, 32, 8, 3, "high"),
    (1, 1, 1, 15, "high"),
    (3, 3, 1, 3, "high"),
]


def test_kernels_compile_for_aarch64_without_spills_in_their_inner_loops(tmp_path):
    run(run_and_compile_as_neon, CONVJIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize(
    ("processor", "instructions"), [("neoverse-n1", "sdot udot"), ("neoverse-v1", "sdot udot usdot bfdot")]
)
def test_arm_s_dot_products_are_exact_and_compile_without_spills(processor, instructions, tmp_path):
    run(run_and_compile_neon_dots, processor, instructions.split(), CONVJIT_CACHE_DIR=tmp_path)


def test_avx_vnni_alone_is_exact_and_compiles_without_spills(tmp_path):
    if not llvm.get_host_cpu_features().get("avxvnni"):
        pytest.skip("needs a CPU with AVX-VNNI")
    run(run_and_compile_vnni, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avxvnni", CONVJIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("processor", [None, "generic", "nehalem", "sandybridge"])
def test_float16_converts_exactly_with_or_without_instructions_for_it(processor):
    if processor not in (None, "generic") and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    run(convert_float16, **({"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""} if processor else {}))


@np.errstate(all="ignore")
def convert_float16():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = convjit.filter1d(every, [1.0], dtype="float32")
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    ties = (wide[1:].astype(np.float64) + wide[:-1]) / 2
    for dtype in np.float32, np.float64:
        values = np.r_[ties, 65520, 1e30].astype(dtype)
        values = np.r_[values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
        np.testing.assert_array_equal(convjit.filter1d(values, [1.0], dtype="float16"), values.astype(np.float16))


def run_layers():
    random = np.random.default_rng(0)
    for inputs, outputs, groups, kernel, precision in LAYERS:
        x = random.standard_normal((2, 19, 37, inputs), np.float32)
        w = random.standard_normal((kernel, kernel, inputs // groups, outputs), np.float32)
        options = {"padding": "SAME", "padding_mode": "reflect", "groups": groups, "precision": precision}
        y = convjit.conv2d(x, w, **options)
        for function, arguments in (convjit.conv2d, (x, w)), (convjit.conv_grad_weight, (x, y, w.shape)):
            got, expected = (function(*arguments, **options, backend=name) for name in ("cpu", "numpy"))
            assert np.linalg.norm(got - expected) < 2e-6 * np.linalg.norm(expected)


def target_machine(triple, processor, features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, features, opt=3)
    machine.set_asm_verbosity(True)
    return machine


def assembly_for(machine, source):
    module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_assembly(module)


def multiplications_without_spills(machine, modules, instruction):
    """The mnemonics that match `instruction` in the innermost loops, which must keep their vectors in registers."""
    found = set()
    for name, source in modules.items():
        blocks = re.split(r"(?m)^(?=\.LBB|(?://|#) %bb)", assembly_for(machine, source))
        loops = [block for block in blocks if "This Inner Loop Header" in block and re.search(instruction, block)]
        assert loops or not re.match("(product|slide|tile)_routine", name), name
        for loop in loops:
            assert not re.search(r"\b(q|ymm)\d+.*(Spill|Reload)", loop), f"{name}\n{loop}"
            found.update(re.findall(instruction, loop))
    return found


@contextmanager
def keeping_modules():
    """Gives the LLVM code of each routine that is compiled meanwhile."""
    from convjit.backend.cpu.runtime import compiler

    modules, translate = {}, compiler.translate

    def keep(function, parameters, symbol, *rest):
        modules[symbol] = str(module := translate(function, parameters, symbol, *rest))
        return module

    with patch.object(compiler, "translate", keep):
        yield modules


def load_as_neon():
    with patch("platform.machine", return_value="aarch64"):
        from convjit.backend.cpu.runtime import compiler, machine
    assert machine.ISA == "NEON"
    return compiler


def run_and_compile_as_neon():
    load_as_neon()
    # The FFT's doubled butterflies overfill any processor's registers, so they are left out.
    with keeping_modules() as modules, patch("convjit.backend.cpu.kernels.fft.layout.FUSES_MULTIPLY_ADD", False):
        run_layers()
    assert multiplications_without_spills(target_machine(ARM, "neoverse-n1"), modules, "fmla")


def only(name):
    from convjit.backend import cpu

    return patch.object(cpu, "KERNELS", [kernel for kernel in cpu.KERNELS if kernel.name == name])


def run_integer_layers(pairs, native):
    """On direct tiles of several widths, and on the other kernels that have dot products."""
    random = np.random.default_rng(0)
    layers = [("direct", *each) for each in zip(pairs, cycle([(64, 48), (3, 16), (67, 4)]))]
    layers += [("shallow", ("int8", "int8"), (1, 48)), ("inner", native, (70, 3))]
    for kernel, types, (inputs, outputs) in layers:
        x, w = (
            random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
            for dtype, shape in zip(types, [(5, 7, inputs), (3, 3, inputs, outputs)], strict=True)
        )
        with only(kernel):
            got, expected = (convjit.conv2d(x, w, padding="SAME", backend=name) for name in ("cpu", "numpy"))
        np.testing.assert_array_equal(got, expected)


def run_and_compile_vnni():
    with keeping_modules() as modules:
        run_integer_layers([*BYTE_PAIRS, ("int16", "int8"), ("uint16", "int16")], native=("uint8", "int8"))
    machine = target_machine(llvm.get_process_triple(), "haswell", "+avxvnni")
    assert multiplications_without_spills(machine, modules, r"vpdp\w+") == {"vpdpbusd", "vpdpwssd"}


def with_neon_dots_spelled_out(module):
    """Arm's integer dot products as plain arithmetic, which any processor runs."""
    source = re.sub(r"(?m)^declare .*@llvm\.aarch64.*", "", str(module)).replace("@llvm.aarch64.neon.", "@")
    for name, (first, second) in {"sdot": "ss", "udot": "zz", "usdot": "zs"}.items():
        steps = "".join(
            f"%p{n} = shufflevector <16 x i32> %p, <16 x i32> %p, <4 x i32> "
            f"<i32 {n}, i32 {n + 4}, i32 {n + 8}, i32 {n + 12}>\n%s{n + 1} = add <4 x i32> %s{n}, %p{n}\n"
            for n in range(4)
        )
        source += f"""define internal <4 x i32> @{name}.v4i32.v16i8(<4 x i32> %s0, <16 x i8> %a, <16 x i8> %b) {{
            %x = {first}ext <16 x i8> %a to <16 x i32>
            %w = {second}ext <16 x i8> %b to <16 x i32>
            %p = mul <16 x i32> %x, %w
            {steps} ret <4 x i32> %s4 }}
        """
    return llvm.parse_assembly(source)


def run_and_compile_neon_dots(processor, instructions):
    """Integers also run here. bfloat16 is only planned."""
    compiler, machine = load_as_neon(), target_machine(ARM, processor)
    emit = compiler.machine_code
    with patch.object(compiler, "assembly", lambda source: assembly_for(machine, source)), keeping_modules() as modules:
        with patch.object(compiler, "machine_code", lambda module: emit(with_neon_dots_spelled_out(module))):
            run_integer_layers(BYTE_PAIRS, native=("int8", "int8"))
        with (
            patch.multiple(compiler, machine_code=lambda _: b"", load=lambda *_: 1),
            patch("convjit.backend.cpu.link", lambda *_: lambda *_: None),
        ):
            for kernel, inputs, groups in ("direct", 3, 1), ("winograd", 64, 1), ("depthwise", 48, 48):
                x, w = np.ones((19, 37, inputs), bfloat16), np.ones((3, 3, inputs // groups, 48))
                with only(kernel):
                    convjit.conv2d(x, w, padding="SAME", groups=groups, precision="fast")
    assert multiplications_without_spills(machine, modules, r"\w+dot|fmla") - {"fmla"} == {*instructions}
