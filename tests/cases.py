"""Valid problems for every operation, made from choices, so that Hypothesis and the fuzzer share one generator."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import convjit
from tests.kernels import POOLS, TRANSPOSES, expected_of
from tests.memory import ORDERS, guarded_bytes, place

LINEAR = ("conv", *TRANSPOSES, "conv_grad_weight")
PRODUCTS = (*LINEAR, "filter", "separable_filter")
OPERATIONS = (*PRODUCTS, *POOLS)
FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "bool")
MODES = ("zeros", "constant", "reflect", "symmetric", "replicate", "circular")
PADDINGS = ("VALID", "SAME", "SAME_UPPER", "SAME_LOWER", "FULL", "CAUSAL")
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    order: str = "C"


@dataclass(frozen=True)
class Case:
    """A call. Its repr, pasted into a test, replays it."""

    name: str
    operands: dict[str, Operand]  # by argument name; a separable filter's are its kernels, after x
    options: dict

    def function(self, **arguments):
        return getattr(convjit, self.name)(**self.spelled(arguments))

    def spelled(self, arguments):
        """As the function takes them."""
        if self.name != "separable_filter":
            return arguments
        kernels = {name: arguments[name] for name in self.operands if name != "x"}
        return {name: value for name, value in arguments.items() if name not in kernels} | {
            "kernels": [*kernels.values()]
        }

    def arguments(self, values=None, allocate=guarded_bytes):
        """The options, and the operands filled by `values(rng, shape, dtype)`."""
        rng, values = np.random.default_rng(0), values or random_values
        return self.options | {
            name: place(
                np.broadcast_to(np.asarray(values(rng, shape, np.dtype(dtype))).astype(dtype), shape), order, allocate
            )
            for name, (shape, dtype, order) in self.operands.items()
        }

    def with_options(self, **options):
        return replace(self, options=self.options | options)


def random_values(rng, shape, dtype):
    """Normal floats, or integers over the type's whole range, as far as float16 can hold them."""
    if dtype.kind not in "biu":
        return rng.standard_normal(shape)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(max(low, -65000), min(high, 65000), shape, endpoint=True)


@dataclass(frozen=True)
class Space:
    """What there is to choose from. Repeats make a choice likelier, and Hypothesis shrinks towards the first."""

    ranks: tuple = (1, 2, 2, 2, 3)
    batches: tuple = (1, 1, 2, 3, None)
    extents: tuple = (1, 2, 3, 4, 5, 6, 7, 9)
    widths: tuple = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33)  # of the last axis
    kernels: tuple = (1, 2, 3, 3, 3, 4, 5)
    strides: tuple = (1, 1, 1, 2, 2, 3)
    dilations: tuple = (1, 1, 1, 2, 3)
    channels: tuple = (  # groups, and the inputs and outputs of each
        *((1, 1, 1), (1, 3, 2), (1, 3, 17), (1, 7, 33), (1, 16, 16), (1, 17, 5), (1, 33, 31), (2, 16, 9), (1, 19, 65)),
        *((3, 1, 1), (16, 1, 1), (17, 1, 1), (35, 1, 1), (5, 1, 2), (6, 2, 2), (5, 4, 4), (3, 3, 5)),
    )
    dtypes: tuple = ("float32",) * 8 + FLOATS * 2 + INTEGERS
    mixed_types: bool = True
    activations: tuple = (None,) * 10 + ACTIVATIONS
    epilogue: bool = True  # may have a bias and a residual
    precisions: tuple = ("high", "high", "highest", "fast")
    paddings: tuple = (*PADDINGS, 0, 1, 2, (0, 3), (2, 1), (-1, 2), (1, -2), (-1, -1), (7, 6))
    modes: tuple = MODES
    orders: tuple = ("C",) * 6 + ORDERS


SMALL = Space()
TINY = replace(
    SMALL,
    batches=(1, 2, None),
    extents=(1, 2, 3),
    widths=(1, 2, 3, 5, 9),
    kernels=(1, 2, 3, 3),
    channels=((1, 1, 1), (1, 3, 2), (1, 16, 3), (1, 2, 16), (3, 1, 1), (2, 1, 2), (2, 2, 3)),
    paddings=(*PADDINGS, 1, (2, 1), (-1, 2)),
)
_PLAIN = replace(
    SMALL,
    ranks=(2,),
    batches=(1, 2, None),
    kernels=(1, 2, 3, 3, 5),
    strides=(1, 1, 2),
    dilations=(1, 1, 2),
    dtypes=("float32", "float32", "float32", "float64", "uint8"),
    mixed_types=False,
    activations=(None, "relu"),
    orders=("C", "C", "crop"),
)
# Problems that span many tiles and jobs, and are worth several threads.
LARGE = {
    "deep": replace(
        _PLAIN,
        extents=(14, 23),
        widths=(14, 29),
        channels=((1, 64, 96), (1, 290, 50), (1, 40, 270), (2, 48, 40), (260, 1, 1), (32, 4, 4)),
    ),
    "wide": replace(_PLAIN, extents=(67, 130), widths=(300, 1031), channels=((1, 1, 1), (3, 1, 1), (1, 3, 4))),
    "long": replace(
        _PLAIN,
        ranks=(1,),
        widths=(9001, 20000),
        kernels=(3, 8, 31),
        dilations=(1, 1, 9),
        channels=((1, 1, 1), (2, 1, 1), (1, 16, 16)),
    ),
    "solid": replace(
        _PLAIN,
        ranks=(3,),
        extents=(11, 18),
        widths=(35,),
        kernels=(1, 2, 3),
        channels=((1, 1, 1), (1, 16, 20), (9, 1, 1)),
    ),
    "broad": replace(
        _PLAIN, extents=(40,), widths=(70,), kernels=(7, 12, 21), channels=((1, 1, 1), (1, 3, 2), (5, 1, 1))
    ),
}


def make_case(pick, operation, space):
    """A case of `operation`, where `pick` chooses one member of a sequence."""
    rank = pick(space.ranks)
    size, kernel, options = _window(pick, operation, space, rank)
    outputs = _output_size(size, kernel, options)
    (groups, group_inputs, group_outputs), batch = pick(space.channels), pick(space.batches)
    inputs, dtype = groups * group_inputs, pick(space.dtypes)
    bare = batch is None and inputs * group_outputs == 1 and rank < 3
    last = pick((True, False))
    if "constant" in options["padding_mode"]:
        levels = 2 if dtype == "bool" else 5
        options["padding_value"] = pick((1, 3 % levels, [channel % levels for channel in range(inputs)]))

    def shape(spatial, channels):
        inner = spatial if bare else (*spatial, channels) if last else (channels, *spatial)
        return inner if batch is None else (batch, *inner)

    def operand(shape, main=False):
        mixed = space.mixed_types and not main and pick((False, False, False, True))
        return Operand(shape, pick(space.dtypes) if mixed else dtype, pick(space.orders))

    x_shape, y_shape = shape(size, inputs), shape(outputs, groups * group_outputs)
    name = f"{operation}{rank}d" if hasattr(convjit, f"{operation}{rank}d") else operation
    if operation in PRODUCTS:
        options["precision"] = pick(space.precisions)
    if operation.endswith("filter"):
        first = (batch is not None) + (not last and not bare)
        options |= {"axes": tuple(range(first, first + rank)), "flip": pick((False, True))}
        if space.mixed_types:
            options["dtype"] = pick((None, None, None, "uint8", "int16", "float32", "float64"))
        shapes = {"kernel": kernel} if operation == "filter" else {f"k{n}": (k,) for n, k in enumerate(kernel)}
        taps = pick(("float32", dtype)) if space.mixed_types else dtype
        kernels = {key: Operand(shape, taps, pick(space.orders)) for key, shape in shapes.items()}
        return Case(name, {"x": operand(x_shape, main=True), **kernels}, options)
    options["layout"] = "channels_last" if last else "channels_first"
    if operation not in LINEAR:
        return Case(name, {"x": operand(x_shape, main=True)}, options)

    options["groups"] = groups
    w_shape = (
        (*kernel, group_inputs, groups * group_outputs) if last else (groups * group_outputs, group_inputs, *kernel)
    )
    w_shape = kernel if bare else w_shape
    if operation == "conv_grad_input":
        return Case(name, {"dy": operand(y_shape, main=True), "w": operand(w_shape)}, options | {"x_shape": x_shape})
    if operation == "conv_grad_weight":
        return Case(name, {"x": operand(x_shape, main=True), "dy": operand(y_shape)}, options | {"w_shape": w_shape})
    forward = operation == "conv"
    operands = {"x": operand(x_shape if forward else y_shape, main=True), "w": operand(w_shape)}
    options["activation"] = pick(space.activations)
    if space.epilogue and pick((False, True)):
        operands["bias"] = operand((groups * (group_outputs if forward else group_inputs),))
    if space.epilogue and forward and pick((False, False, True)):
        operands["residual"] = operand(y_shape)
    return Case(name, operands, options if forward else options | {"output_size": size})


def _window(pick, operation, space, rank):
    """The input's size, the kernel's, and the options that place one on the other."""
    pooling, axes = operation.endswith("pool"), []
    for number in range(rank):
        size = pick(space.widths if number == rank - 1 else space.extents)
        kernel, stride, dilation = map(pick, (space.kernels, space.strides, space.dilations))
        padding, mode = pick(space.paddings), pick((None,) * 4 * pooling + space.modes)
        if operation == "pad":
            kernel, stride, dilation = 1, 1, 1
            padding = (1, 4) if isinstance(padding, str) else padding
        if isinstance(padding, int) and operation == "pad":
            padding = (padding, padding)
        if padding == "CAUSAL" and mode in ("reflect", "symmetric", "circular"):
            mode = "replicate"
        sides = (0, 0) if padding == "VALID" else (padding, padding) if isinstance(padding, int) else padding
        if not isinstance(sides, str):
            size = max(size, (kernel - 1) * dilation + 1 - sum(sides))
        axes.append((size, kernel, stride, dilation, padding, mode))
    size, kernel, stride, dilation, padding, mode = zip(*axes, strict=True)
    options = {"padding": padding, "padding_mode": mode}
    if operation != "pad":
        options |= {"stride": stride, "dilation": dilation}
    if pooling:
        options |= {"window": kernel, "ceil_mode": pick((False, True))}
    return size, kernel, options


def _output_size(size, kernel, options):
    window = {name: options[name] for name in ("padding", "stride", "dilation") if name in options}
    return convjit.output_shape((*size, 1), (*kernel, 1, 1), **window)[:-1]


def layer(size, kernel, groups, inputs, outputs, operation="conv", dtype="float32", batch=1, **options):
    """A case of one of the LINEAR operations. `inputs` and `outputs` are those of each group."""
    x, w = (batch, *size, groups * inputs), (*kernel, inputs, groups * outputs)
    if options.get("layout") == "channels_first":
        x, w = (batch, groups * inputs, *size), (groups * outputs, inputs, *kernel)
    options["groups"] = groups
    y = convjit.output_shape(x, w, **options)
    name, shapes, extra = {
        "conv": (f"conv{len(size)}d", {"x": x, "w": w}, {}),
        "conv_transpose": (f"conv_transpose{len(size)}d", {"x": y, "w": w}, {"output_size": size}),
        "conv_grad_input": (operation, {"dy": y, "w": w}, {"x_shape": x}),
        "conv_grad_weight": (operation, {"x": x, "dy": y}, {"w_shape": w}),
    }[operation]
    return Case(name, {key: Operand(shape, dtype) for key, shape in shapes.items()}, options | extra)


def accepted(target, case):
    """Whether the case reaches the target's kernel, however many of a filter's taps are zero."""
    levels = (0, 1) if case.name.startswith("filter") else (0,)
    return target.kernel is None or all(
        target.accepts(case.function, **case.arguments(lambda *_, v=v: v)) for v in levels
    )


def reaching(target, cases, precisions=("high", "fast")):
    """Those of the cases that reach the target's kernel, each at the first of the precisions that does."""
    variants = ((case.with_options(precision=precision) for precision in precisions) for case in cases)
    found = [case for row in variants for case in islice(filter(partial(accepted, target), row), 1)]
    assert found, f"none of the cases reaches {target}"
    return found


def _fit(target, count, space, limits):
    """The number of cases and the space that a target can afford."""
    count, space = (count / 8, TINY) if target.tiny else (count, space)
    return math.ceil(count), replace(space, **limits)


def search(target, operation, count, space=SMALL, tries=80, **limits):
    """Up to `count` seeded cases that reach the target's kernel."""
    count, space = _fit(target, count, space, limits)
    pick = random.Random(f"{target} {operation}").choice
    cases = (make_case(pick, operation, space) for _ in range(tries * count))
    return list(islice((case for case in cases if accepted(target, case)), count))


def samples(target, operation, count, **limits):
    """`count` such cases, for tests with so few that Hypothesis, which starts with the simplest, would learn little."""
    cases = search(target, operation, count, tries=1000, **limits)
    assert cases, f"no {operation} reaches {target}"
    return cases


def pairings(targets, operations, **limits):
    """Each target with each of the operations that its kernel must take, for `pytest.mark.parametrize`."""
    space = replace(SMALL, **limits)

    def must_take(target, operation):
        if target.kernel is None:
            return True
        kernel = expected_of(target)
        precisions, dtypes = set(space.precisions) & set(kernel.precisions), set(space.dtypes) - set(kernel.declines)
        return operation in kernel.takes and precisions and dtypes

    return [pair for pair in product(targets, operations) if must_take(*pair)]


def for_cases(target, operation, count, space=SMALL, **limits):
    """A decorator that has Hypothesis run a check at once, on `count` cases that reach the target's kernel."""
    count, space = _fit(target, count, space, limits)

    @st.composite
    def cases(draw):
        return make_case(lambda choices: draw(st.sampled_from(choices)), operation, space)

    strategy = cases().filter(lambda case: accepted(target, case))
    return lambda check: settings(max_examples=count + 1)(given(strategy)(check))()
