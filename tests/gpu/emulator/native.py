"""Building the .cu files for the host, and running them."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import pytest

from convjit.backend.cupy import compiler

_HERE = Path(__file__).parent
_KERNELS = Path(compiler.__file__).with_name("kernels")
_BUILD = _HERE.parents[2] / "build" / "emulator"
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing"]
_KERNEL_FLAGS = ["-O0", "-fsanitize=alignment", "-fvisibility=hidden", "-fno-exceptions", "-nostdlib"]
_ONE_AT_A_TIME = threading.Lock()


def missing(what):
    """CI must run everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def build(source, variant, _capability):
    """In place of a cubin, the path of a shared library."""
    kernel = re.match(r'#include "(\w+)', source)[1]
    entry = f'extern "C" __global__ void enter(const void* a) {{ {kernel}(*(const Arguments*)a); }}\n'
    flags = [*_KERNEL_FLAGS, "-include", _HERE / "device.h", "-I", _KERNELS]
    return str(_library({"main.cpp": source + entry, "variant.cuh": variant}, flags)).encode()


def launch(library, arguments, blocks, threads, shared_bytes):
    with _ONE_AT_A_TIME:
        fault = machine().launch(_entry(library), arguments, blocks, threads, shared_bytes)
    assert fault is None, fault


@cache
def _entry(library):
    return ctypes.CDLL(library).enter


@cache
def machine():
    path = _library({"main.cpp": '#include "machine.cpp"'}, ["-O2", "-I", _HERE])
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_size_t
    library.launch.restype = ctypes.c_char_p
    return library


def _library(files, flags):
    path = _BUILD / f"{hashlib.sha256(repr((files, flags, _sources())).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        program = shutil.which("g++") or missing("g++")
        _BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILD) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = [program, *_FLAGS, *flags, "-I", ".", "main.cpp", "-o", "library.so"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:1500]
            Path(folder, "library.so").replace(path)
    return path


@cache
def _sources():
    paths = [*_KERNELS.iterdir(), _HERE / "device.h", _HERE / "machine.cpp"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
