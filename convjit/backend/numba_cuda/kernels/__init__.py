"""Each kernel's module has `build(constants)`. The fields of its record are described in backend/cupy/kernels.

Numba types all that is inside a `build` from the kernel's signature, so it has no annotations.
"""
