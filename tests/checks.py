"""How close a result must come to the reference's."""

from functools import cache

import ml_dtypes
import numpy as np

from tests.cases import FLOATS, layer
from tests.kernels import KERNELS, loosest_bound
from tests.targets import REFERENCE, TARGETS

COMPILED = [target for target in TARGETS if target is not REFERENCE]
DISPATCHED = [target for target in COMPILED if target.kernel is None]
QUICK = [target for target in COMPILED if not target.tiny]
CPU = [target for target in TARGETS if target.backend == "cpu"]

# The contract's bounds on the relative L2 error of a sum.
BOUNDS = {"float64": 1e-13, "highest": 2e-6, "high": 2e-6, "fast": 1e-2}
BFLOAT16_WINOGRAD_ERROR = 7e-3  # under "fast", its transforms are rounded to bfloat16
_WORST_CELL = 5  # how many times the L2 bound the largest error of a result may be


def relative_error(result, exact):
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)


def measured_error(target, sizes, **options):
    """The relative L2 error of `layer(*sizes, **options)` on normal data, against the reference in float64."""
    return relative_error(_on_normal_data(target, layer(*sizes, **options)), _exact(sizes))


@cache
def _exact(sizes):
    return _on_normal_data(REFERENCE, layer(*sizes, dtype="float64"))


def _on_normal_data(target, case):
    # In float64 the products of these values are exact, but their sums are not.
    return target.run(case.function, **case.arguments(lambda rng, shape, _: rng.standard_normal(shape, np.float32)))


def assert_same(result, expected, case=""):
    """The same shape, type and values, where NaN equals NaN."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    wide = np.float64 if expected.dtype.name in FLOATS else expected.dtype
    np.testing.assert_array_equal(result.astype(wide), expected.astype(wide), str(case))


def check(target, case, values=None):
    """Run the case on the target, and compare with the reference."""
    arguments = case.arguments(values)
    assert_matches_reference(target.run(case.function, **arguments), case, arguments, target.backend)


def assert_matches_reference(result, case, arguments, backend=None):
    """Selections and integer sums are exact. Other sums are within the bound, before the result's own rounding."""
    expected = REFERENCE.run(case.function, **arguments)
    arrays = [arguments[name] for name in case.operands]
    whole = all(array.dtype.kind in "biu" for array in (expected, *arrays))
    if whole or case.name.startswith(("max_pool", "min_pool", "pad")) or expected.size == 0:
        return assert_same(result, expected, case)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)

    # Errors scale with the terms and the sums, which an activation, a narrow type or cancellation can hide.
    unbounded = {name: value for name, value in (("activation", None), ("dtype", "float64")) if arguments.get(name)}
    sums = REFERENCE.run(case.function, **arguments | unbounded) if unbounded else expected
    factors = arrays if case.name == "separable_filter" else arrays[:2]
    scale = max(_largest(sums), np.prod([_largest(array) for array in factors]))
    precision = "float64" if expected.dtype in (np.float64, np.complex128) else arguments.get("precision", "high")
    bound = BOUNDS[precision]
    if precision == "fast":  # the contract's bound is so wide that it would hide faults
        bound = max(BOUNDS["high"], *(loosest_bound(name, "fast") for name in ([backend] if backend else KERNELS)))
        if arrays[0].dtype.name == "bfloat16":
            bound = max(bound, BFLOAT16_WINOGRAD_ERROR / _WORST_CELL)
    floating, wide = expected.dtype.kind not in "biu", np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        result.astype(wide),
        expected.astype(wide),
        rtol=float(ml_dtypes.finfo(expected.dtype).eps) if floating else 0,
        atol=_WORST_CELL * bound * scale + (0 if floating else 1),
        err_msg=str(case),
    )


def _largest(array):
    values = np.abs(array if array.dtype.kind == "c" else array.astype(np.float64))
    return values.max(initial=0, where=np.isfinite(values))
