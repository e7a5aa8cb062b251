"""The known-answer check: a compiled tensor-core kernel against plain sums, on the card in hand."""

import re
from dataclasses import replace
from math import prod, sqrt
from typing import Any

import numpy as np

from convjit.arrays import device, driver
from convjit.backend.cupy import runtime
from convjit.backend.cupy.tiles import PIECE_BYTES, Engine, Tile, Tiling
from convjit.backend.gpu import general
from convjit.backend.gpu.arguments import along_channels
from convjit.backend.gpu.program import Program
from convjit.backend.gpu.queueing import Linked, Pass
from convjit.counts import ceil_div, round_up
from convjit.geometry import UNIT_AXIS, Axis
from convjit.problem import BIAS, FIRST, OUT, RESIDUAL, SECOND, Problem, Spec, View
from convjit.problem.activations import Leaky
from convjit.problem.dtypes import is_float

TERMS = 2048  # of each sum, at least
LEAST_CHUNKS = 5  # more than shared memory holds
WAVES = 2  # of tiles, on every multiprocessor

_LARGEST = 7  # of the whole numbers, whose products every format holds exactly
_SHIFT = 16  # cells from one image to the next: they overlap, and so take little memory

# The errors of NVRTC and the driver that the same code would give again on the same card.
_LASTING_ERRORS = re.compile(
    r"NVRTC_ERROR_(COMPILATION|INVALID_OPTION)|CUDA_ERROR_(ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS"
    r"|INVALID_(ADDRESS_SPACE|IMAGE|PC|VALUE)|NO_BINARY_FOR_GPU|LAUNCH_(FAILED|OUT_OF_RESOURCES)|HARDWARE_STACK_ERROR)"
)


def fault(engine: Engine, problem: Problem, program: Program) -> str | None:
    """What is wrong with the code of `program`, which `engine` made for `problem`. It waits for no other stream.

    An error that may pass, such as a lack of memory, says nothing about the code, and is raised.
    """
    gpu = driver.current_gpu()
    tile = engine.choose_tile(problem, gpu)
    assert isinstance(tile, Tile)
    trial = problem_like(problem, tile, gpu.multiprocessors)
    tried, direct = engine.lay_out(Tiling(trial, tile, gpu)), general.design(trial, gpu)
    assert isinstance(tried, Program)
    assert isinstance(direct, Program)
    pairs = zip(tried.launches, program.launches, strict=True)
    tried = tried._replace(launches=tuple(launch._replace(constants=own.constants) for launch, own in pairs))

    # Sums are this large, so that neither an activation nor rounding to integers hides them.
    spread = 2 if is_float(trial.y.dtype) else 32
    x, *others = _inputs(trial, tile.split, spread)
    others = [None if values is None else device.resident(values) for values in others]
    aligned, shifted = device.resident(x), device.resident(np.concatenate([x[:1], x]))
    unaligned = shifted._replace(pointer=shifted.pointer + x.itemsize)  # which the same code stages in another way
    expected = _run(Pass(trial, direct, runtime.bind), [aligned, *others], trial.y)
    on_trial = Pass(trial, tried, runtime.bind, program.index_type(problem))
    for cells, circumstance in (aligned, ""), (unaligned, " for an unaligned x"):
        try:
            result = _run(on_trial, [cells, *others], trial.y)
        except RuntimeError as error:
            if not _LASTING_ERRORS.search(str(error)):
                raise
            return f"it did not run{circumstance} ({str(error).splitlines()[0]})"
        if wrong := _count_wrong(result, expected, trial.y.dtype, spread):
            return f"{wrong:,} of {expected.size:,} results were wrong{circumstance}"
    return None


def _count_wrong(result: np.ndarray, expected: np.ndarray, dtype: np.dtype, spread: float) -> int:
    # Split products differ a little from plain sums, which may tip a result's own rounding.
    relative = 2.0**-7 if dtype.itemsize == 2 else 1e-5
    rtol, atol = (relative, 2e-5 * spread) if is_float(dtype) else (0, 1)
    return int(np.count_nonzero(~np.isclose(result, expected, rtol, atol, equal_nan=True)))


def problem_like(problem: Problem, tile: Tile, multiprocessors: int) -> Problem:
    """A problem of fixed size that the same code can take, with borders and with tiles that hang over every end."""
    deep, down, across = problem.axes
    axes = (
        _axis_like(deep, 2, "replicate") if deep.kernel > 1 else UNIT_AXIS,
        _axis_like(down, 13, "zeros"),
        _axis_like(across, 21, "circular"),
    )
    chunk = tile.pieces * PIECE_BYTES // tile.stored.itemsize
    inputs, outputs = round_up(max(TERMS // problem.taps, LEAST_CHUNKS * chunk), chunk), tile.outputs + 8
    image = [axis.outputs for axis in axes]
    batch = ceil_div(WAVES * multiprocessors * tile.resident * tile.pixels, 2 * prod(image)) + 1

    def view(slot: int, like: View, shape: tuple[int, ...]) -> View:
        order = (0, 1, 2, 3, 4) if along_channels(like) else (0, 4, 1, 2, 3)
        cells = View.of(slot, Spec.dense(shape, like.dtype, order), range(5))
        return cells if slot == OUT else cells._replace(strides=(_SHIFT * like.dtype.itemsize, *cells.strides[1:]))

    def dense(slot: int, like: View | None, *shape: int) -> View | None:
        return like and View.of(slot, Spec.dense(shape, like.dtype), range(len(shape)))

    return replace(
        problem,
        x=view(FIRST, problem.x, (batch, *(axis.size for axis in axes), inputs)),
        w=dense(SECOND, problem.w, *(axis.kernel for axis in axes), 1, inputs, outputs),
        bias=dense(BIAS, problem.bias, outputs),
        residual=problem.residual and view(RESIDUAL, problem.residual, (batch, *image, outputs)),
        y=view(OUT, problem.y, (batch, *image, outputs)),
        axes=axes,
        groups=1,
        padding_value=(0,),
        # A steep slope would magnify rounding errors, and the verdict is for all slopes.
        activation=Leaky((0.5, -0.25, 1)) if isinstance(problem.activation, Leaky) else problem.activation,
    )


def _axis_like(axis: Axis, outputs: int, mode: str) -> Axis:
    stride, dilation = min(axis.stride, 2), min(axis.dilation, 2)
    reach = (axis.kernel - 1) * dilation
    return Axis(outputs * stride, axis.kernel, stride, dilation, reach // 2, reach - reach // 2, mode, outputs)


def _inputs(trial: Problem, split: bool, spread: float) -> list[Any]:
    """Whole numbers, which give one exact answer. For split products they have fractions too, to fill the low parts."""
    random = np.random.default_rng(0)
    x_scale = 2.0 ** round(np.log2(3 * spread / _LARGEST**2 / sqrt(trial.taps * trial.group_inputs)))

    def values(view: View, scale: float) -> np.ndarray:
        numbers = random.uniform(-_LARGEST * (view.dtype.kind != "u"), _LARGEST, view.end // view.dtype.itemsize)
        return ((numbers if split else numbers.round()) * scale).astype(view.dtype)

    scales = (trial.x, x_scale), (trial.w, 1), (trial.bias, 1 / 4), (trial.residual, 1 / 4)
    return [view and values(view, scale) for view, scale in scales]


def _run(planned: Pass, inputs: list, y: View) -> np.ndarray:
    out = device.resident(np.full(y.end // y.dtype.itemsize, 111, y.dtype))  # so that a result left unwritten shows
    Linked([planned], [])([*inputs, out], None)
    return device.download(out).astype(np.float32)
