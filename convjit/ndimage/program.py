"""A design as a short list of our own calls, whose results stay in floating point until the last."""

from collections.abc import Callable, Iterator, Sequence
from math import copysign, fsum
from numbers import Complex
from typing import Any, NamedTuple

import numpy as np

from convjit.api.memo import remembered
from convjit.dispatch import options_key
from convjit.ndimage.designs import Design, Line
from convjit.problem import OPERATIONS, Operation, Reduction
from convjit.problem.dtypes import FLOAT32, FLOAT64, is_float, real_type

_MOST_AXES = 3
_MOST_NUDGED = 64
_POOLS = {Reduction.AVERAGE: "uniform_filter", Reduction.MAXIMUM: "maximum_filter", Reduction.MINIMUM: "minimum_filter"}
_ONE_CELL = Line(0, (0, 0), "replicate", np.ones(1))


class Instruction(NamedTuple):
    operation: Operation
    kernel: np.ndarray | None
    options: dict[str, Any]
    takes_kernel: bool = False  # it uses the caller's kernel, and has none of its own
    adds: bool = False  # its residual is the sum of the earlier terms
    options_key: bytes | None = None


class Program(NamedTuple):
    terms: Sequence[Sequence[Instruction]]  # each starts from the input
    kernel_index: tuple[Any, ...] | None
    input_type: np.dtype  # the caller's, or a stand-in if the kernels lack that; likewise the result's
    result_type: np.dtype
    takes_masks: bool
    joins_apart: bool  # the arrays' own arithmetic takes the root of the terms' squares, since they are complex
    only_instruction: Instruction | None  # if that is all there is to do, which decides the speed of small calls


@remembered
def compile_design(
    make: Callable[..., Design], ndim: int, given: np.dtype, wanted: np.dtype, cval: Any, *arguments: Any
) -> Program:
    """The program for `make(ndim, *arguments)`, from an input of type `given` to a result of type `wanted`."""
    x, result = _stand_in(given), _stand_in(wanted)
    _check_cval(cval, x)
    design = make(ndim, *arguments)
    selects = design.reduction.selects
    if selects and "c" in (x.kind, result.kind):
        raise TypeError("Complex type not supported: complex numbers have no minimum or maximum.")
    if result.kind == "b" and not (selects and x.kind == "b"):
        result = np.dtype("int8")
    pads = any(line.mode == "constant" and line.size > 1 for term in design.terms for line in term)
    cval = cval if pads else 0
    between = _floating(x, result)
    widens = not _holds(x, cval) and not (x.kind in "fc" and x.itemsize >= between.itemsize)
    if selects and not widens:
        between = x
    elif selects and result.kind == "b":
        result = np.dtype("int8")
    terms = [list(_instructions(design, lines, cval, between)) for lines in design.terms]
    takes_masks = selects or (len(terms) == len(terms[0]) == 1 and not design.differentiates)
    if _is_cross(design):
        terms = [[_cross([line for [line] in design.terms], cval, between)]]
    if widens:
        terms = [[_copy(x, between), *term] for term in terms]
    joins_apart = design.magnitude and x.kind == "c"
    if not joins_apart:
        _join(terms, design.magnitude)
    terms[-1][-1].options["dtype"] = None if result.kind == "b" else result.name
    terms = [
        [instruction._replace(options_key=options_key(instruction.options)) for instruction in term] for term in terms
    ]
    is_one_instruction = len(terms) == len(terms[0]) == 1 and not joins_apart and not design.kernel_index
    only_instruction = terms[0][0] if is_one_instruction and ndim and (x, result) == (given, wanted) else None
    return Program(terms, design.kernel_index, x, result, takes_masks, joins_apart, only_instruction)


def _stand_in(dtype: np.dtype) -> np.dtype:
    """SciPy sums every type in float64, so that serves for those that we lack."""
    if dtype.kind not in "biufc" and not is_float(dtype):
        raise RuntimeError(f"data type not supported: input and output must have numeric dtype, not {dtype}.")
    if dtype.kind == "c":
        return np.dtype("complex64" if dtype.itemsize == 8 else "complex128")
    return FLOAT64 if dtype.itemsize >= 8 and dtype.kind != "i" else dtype.newbyteorder("=")


def _floating(x: np.dtype, result: np.dtype) -> np.dtype:
    """The type of what lies between two instructions."""
    narrow = all(dtype.itemsize <= 2 or dtype in (FLOAT32, np.complex64) for dtype in (x, result))
    real = FLOAT32 if narrow else FLOAT64
    return np.promote_types(real, np.complex64) if x.kind == "c" else real


def _check_cval(cval: Any, x: np.dtype) -> None:
    if not isinstance(cval, Complex):
        raise TypeError(f"cval must be a number, not {cval!r}.")
    if isinstance(cval, complex) and x.kind != "c":
        raise ValueError("Cannot provide a complex-valued cval when the input is real.")


def _holds(dtype: np.dtype, value: complex) -> bool:
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype).item() == value


def _instructions(design: Design, lines: Sequence[Line], cval: complex, dtype: np.dtype) -> Iterator[Instruction]:
    if not lines:
        yield _copy(dtype, dtype) if design.reduction.selects else _filter([_ONE_CELL], 0, dtype)
    # SciPy pads each axis's result with cval afresh. One padding gives the same if the kernels keep a constant.
    keeps_cval = not cval or not design.differentiates
    size = _MOST_AXES if keeps_cval else 1
    for group in (lines[first : first + size] for first in range(0, len(lines), size)):
        options = _options(group, cval, dtype) | _sparse(design.zero_taps)
        given = design.kernel_index is not None
        if design.reduction is not Reduction.MULTIPLY:
            window = {"window": tuple(line.size for line in group)}
            yield Instruction(OPERATIONS[_POOLS[design.reduction]], None, options | window, given)
        elif given:
            yield Instruction(OPERATIONS[f"filter{len(group)}d"], None, options | {"flip": design.flip}, given)
        else:
            yield _filter(group, cval, dtype)


def _options(lines: Sequence[Line], cval: complex, dtype: np.dtype) -> dict[str, Any]:
    modes = tuple("zeros" if line.mode == "constant" and not cval else line.mode for line in lines)
    return {
        "axes": tuple(line.axis for line in lines),
        "padding": tuple(line.padding for line in lines),
        "padding_mode": modes,
        "padding_value": cval if "constant" in modes else 0,
        "dtype": None if dtype.kind == "b" else dtype.name,
        "skip_zeros": False,
    }


def _sparse(zero_taps: int | None) -> dict[str, Any]:
    return {"skip_zeros": zero_taps != 0, "zero_taps": zero_taps or 0}


def _filter(lines: Sequence[Any], cval: complex, dtype: np.dtype) -> Instruction:
    factors = [_in_float32(line.taps) if real_type(dtype) == FLOAT32 else line.taps for line in lines]
    taps, options = np.concatenate(factors), _options(lines, cval, dtype)
    if len(lines) == 1:
        return Instruction(OPERATIONS["filter1d"], taps, options)
    return Instruction(OPERATIONS["separable_filter"], taps, options | {"lengths": tuple(line.size for line in lines)})


def _in_float32(taps: np.ndarray) -> np.ndarray:
    """Rounded up or down so that they keep their sum, and a blur conserves flux. Equal taps stay equal."""
    values, where, counts = np.unique(taps, return_inverse=True, return_counts=True)
    rounded = values.astype(FLOAT32)
    lost = fsum(taps) - fsum(rounded[where])
    for index in np.argsort(-abs(values))[:_MOST_NUDGED]:
        nudged = np.nextafter(rounded[index], FLOAT32.type(copysign(np.inf, lost)))
        change = float(nudged - rounded[index]) * counts[index]
        if values[index] and abs(lost - change) < abs(lost):
            rounded[index], lost = nudged, lost - change
    return rounded[where]


def _copy(x: np.dtype, dtype: np.dtype) -> Instruction:
    """Integers are picked and not multiplied, which keeps every digit of an int64."""
    if x.kind == "c":
        return _filter([_ONE_CELL], 0, dtype)
    return Instruction(OPERATIONS["maximum_filter"], None, _options([_ONE_CELL], 0, dtype) | {"window": (1,)})


def _is_cross(design: Design) -> bool:
    """Whether the terms are three taps each, along different axes, as a Laplacian's are."""
    axes = {term[0].axis for term in design.terms if len(term) == 1 and term[0].size == 3}
    return 1 < len(axes) == len(design.terms) <= _MOST_AXES and not design.magnitude


def _cross(lines: Sequence[Line], cval: complex, dtype: np.dtype) -> Instruction:
    """The sum of such terms as one sparse kernel."""
    kernel = np.zeros((3,) * len(lines))
    for place, line in enumerate(lines):
        np.moveaxis(kernel, place, -1)[(1,) * (len(lines) - 1)] += line.taps
    return Instruction(
        OPERATIONS[f"filter{len(lines)}d"],
        kernel,
        _options(lines, cval, dtype) | _sparse(kernel.size - int(np.count_nonzero(kernel))),
    )


def _join(terms: list[list[Instruction]], magnitude: bool) -> None:
    """Have each term add itself, or its square, to those before it."""
    for number, term in enumerate(terms):
        if number or magnitude:
            root = "sqrt" if magnitude and term is terms[-1] else None
            options = term[-1].options | {"squares": magnitude, "activation": root}
            term[-1] = Instruction(OPERATIONS["derivative"], term[-1].kernel, options, adds=number > 0)
