"""Which types go in, which comes out, and what sums are taken in."""

from typing import Any, NamedTuple

import numpy as np

from convjit import hosting

FLOAT16, FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("float16", "float32", "float64", "int32", "int64"))
NUMPY_FLOATS = (FLOAT32, FLOAT64, FLOAT16)
INTEGERS = tuple(map(np.dtype, ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")))
COMPLEX64, COMPLEX128 = COMPLEX = (np.dtype("complex64"), np.dtype("complex128"))
NAMES = (*map(str, NUMPY_FLOATS), "bfloat16", *map(str, INTEGERS + COMPLEX))


class Types(NamedTuple):
    result: np.dtype
    sum: np.dtype
    operand: np.dtype
    unwraps: bool = False  # the sum may pass int64, and the result must not wrap


def named(name: str) -> np.dtype:
    """The type that NumPy or PyTorch prints so."""
    name = name.removeprefix("torch.")
    if name == "bfloat16":
        # Only when it is needed, since it takes longer to import than all of this package.
        return np.dtype(hosting.imported("ml_dtypes").bfloat16)
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype in NUMPY_FLOATS or is_bfloat16(dtype)


def real_type(dtype: np.dtype) -> np.dtype:
    """The type of a complex number's two parts, and any other type itself."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def check_activation(activation: Any, result: np.dtype) -> Any:
    if activation and result.kind == "c":
        raise TypeError(f"Complex numbers cannot go through the activation {activation!r}.")
    return activation


def check_dtype(name: str, dtype: np.dtype) -> None:
    if not dtype.isnative:
        raise TypeError(f"{name} has type {dtype}; it must be in this machine's byte order.")
    if not is_float(dtype) and dtype not in INTEGERS + COMPLEX:
        advice = {"u": " Convert it to int64 or float64."}
        raise TypeError(
            f"{name} has type {dtype}; the supported types are {', '.join(NAMES)}." + advice.get(dtype.kind, "")
        )


def parse_dtype(value: Any) -> np.dtype:
    """A NumPy type from any spelling of it, PyTorch's included."""
    try:
        spelled = isinstance(value, str) or type(value).__module__ == "torch"
        dtype = named(str(value)) if spelled else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype must be a type such as 'float32' or numpy.uint8, not {value!r}.") from None
    dtype = dtype.newbyteorder("=") if not dtype.isnative else dtype
    check_dtype("dtype", dtype)
    if dtype.kind == "b":
        raise TypeError("dtype cannot be bool: ask for 'uint8', or compare the result with a threshold.")
    return dtype


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 255) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def floating(dtype: np.dtype) -> Types:
    return Types(dtype, FLOAT64 if dtype == FLOAT64 else FLOAT32, dtype)


def product_types(
    x: np.dtype, w: np.dtype | None, addends: list[np.dtype], terms: int, needs_fractions: bool = False
) -> Types:
    """The types for a sum of `terms` products of x and w (or of x alone), plus `addends`."""
    dtypes = [dtype for dtype in (x, w, *addends) if dtype is not None]
    if any(dtype.kind == "c" for dtype in dtypes):
        return _complex(product_types(real_type(x), None, [*map(real_type, dtypes)], terms))
    if is_float(x):
        return floating(x)
    if any(is_float(dtype) for dtype in dtypes):
        return floating(_promote(dtypes))
    x_range, w_range = integer_range(x), (1,) if w is None else integer_range(w)
    products = [a * b for a in x_range for b in w_range]
    low = terms * min(products) + sum(integer_range(dtype)[0] for dtype in addends)
    high = terms * max(products) + sum(integer_range(dtype)[1] for dtype in addends)
    if needs_fractions:
        exact: np.dtype = FLOAT32 if max(-low, high) <= 2**24 else FLOAT64
        return Types(FLOAT32, exact, exact)
    exact = INT32 if low >= -(2**31) and high < 2**31 else INT64
    return Types(exact, exact, exact)


def longest_chain(dtype: np.dtype) -> int:
    """How many additions may lie between a term and its floating sum. Longer sums are added up in blocks.

    Equal terms round alike, so a chain of n is off by up to n / 4 roundings: 1.9e-6 in float32 at this length.
    """
    return 128 if dtype == FLOAT32 else 2048


def for_length(types: Types, terms: int) -> Types:
    """Past a million terms, even a float32 sum in blocks would lose the promised accuracy."""
    return types._replace(sum=FLOAT64) if types.sum == FLOAT32 and terms > 2**20 else types


def selection_types(x: np.dtype) -> Types:
    """The types for picking cells of x, as `pad` and max pooling do."""
    if x.kind == "c":
        return _complex(floating(real_type(x)))
    wide = INT32 if np.can_cast(x, INT32) else INT64
    return floating(x) if is_float(x) else Types(x, wide, wide)


def pool_types(x: np.dtype, selects: bool, terms: int, requested: np.dtype | None = None) -> Types:
    """The types for picking one of `terms` cells of x, or else for their mean."""
    types = selection_types(x) if selects else for_length(product_types(x, None, [], terms, True), terms)
    if requested is None:
        return types
    wide = FLOAT64 if not selects and _outgrows_float32(requested) else types.sum
    return Types(requested, wide, wide)


def may_wrap(x: np.dtype, gain: int) -> bool:
    """Whether int64 can overflow on integers of type x, under weights whose magnitudes add up to `gain`."""
    return magnitude(x) * gain >= 2**63


def magnitude(dtype: np.dtype) -> int:
    """The largest of any integer of this type."""
    return max(map(abs, integer_range(dtype)))


def filter_types(
    x: np.dtype, kernel: np.dtype, terms: int, requested: np.dtype | None, gain: int | None = None
) -> Types:
    """`gain` bounds the sum of an integer kernel's magnitudes, where its values are known."""
    if "c" in (x.kind, kernel.kind, requested is not None and requested.kind):
        if requested is not None and requested.kind != "c":
            raise TypeError(f"dtype={requested} would drop the imaginary part; ask for a complex type.")
        taps = FLOAT32 if kernel in INTEGERS else real_type(kernel)
        parts = _complex(filter_types(real_type(x), taps, terms, None if requested is None else real_type(requested)))
        return parts if requested is None else parts._replace(result=requested)
    small_image = x in INTEGERS and x.itemsize <= 2 and is_float(kernel)
    natural = floating(FLOAT32) if small_image else product_types(x, kernel, [], terms)
    if is_float(natural.sum):
        # Taps keep the sum's type: rounded to 16 bits, those of a blur would no longer add up to one.
        wide = FLOAT64 if requested is not None and _outgrows_float32(requested) else natural.sum
        return Types(natural.result if requested is None else requested, wide, wide)
    if requested is None:
        return natural
    gain = gain or terms * magnitude(kernel)
    exact = INT32 if magnitude(x) * gain < 2**31 else natural.sum
    return Types(requested, exact, exact, exact == INT64 and may_wrap(x, gain))


def _outgrows_float32(result: np.dtype) -> bool:
    return real_type(result) != FLOAT32 and result.itemsize >= 4


def _complex(parts: Types) -> Types:
    return Types(COMPLEX128 if parts.sum == FLOAT64 else COMPLEX64, parts.sum, parts.sum)


def _promote(dtypes: list[np.dtype]) -> np.dtype:
    """NumPy's promotion, with bfloat16 in the place that float16 has there."""
    promoted = np.result_type(*(FLOAT16 if is_bfloat16(dtype) else dtype for dtype in dtypes))
    if promoted == FLOAT16 and any(map(is_bfloat16, dtypes)):
        return FLOAT32 if FLOAT16 in dtypes else named("bfloat16")
    return promoted
