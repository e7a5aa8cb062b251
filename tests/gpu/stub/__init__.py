"""Puts driver.c in place of the CUDA driver and runtime, for the rest of this process."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def install():
    """Call it before anything imports a GPU library. It returns the stub, whose counters may be read."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("driver.c"), Path(folder, "libcuda.so.1")
        subprocess.run(
            ["gcc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
        )
        stub = ctypes.CDLL(str(library))

    # The runtime is linked into cuda-bindings, whose table of C functions CuPy copies at import, from 14.3 on.
    from cuda.bindings import cyruntime

    for name, capsule in cyruntime.__pyx_capi__.items():
        _set_pointer(capsule, getattr(stub, name, stub.succeed))
    return stub
