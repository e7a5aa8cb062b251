"""The "cpu" back end. `docs/architecture.md` shows how its parts fit together."""

from math import prod

import numba

from convjit import lowering
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import (
    chain,
    depthwise,
    depthwise_transpose,
    direct,
    fft,
    formula,
    gradient,
    inner,
    lengthwise,
    matvec,
    microbatch,
    moments,
    omit,
    pad,
    planar,
    resample,
    scatter,
    selection,
    separable,
    shallow,
    stencil,
    winograd,
)
from convjit.backend.cpu.runtime import compiler, machine, threads
from convjit.backend.cpu.runtime.link import Linked
from convjit.backend.cpu.simplify import simplify
from convjit.backend.cpu.tiling import reach
from convjit.backend.cpu.transfer.phases import phase_cycles
from convjit.errors import BackendUnavailableError
from convjit.lowering.images import count_images, interleave
from convjit.lowering.unfolding import can_unfold, unfold
from convjit.lowering.windows import Shares, separate
from convjit.problem import Direction, Problem, Selection, temporaries
from convjit.problem.host_passes import Aim, Chain, Formula, Moments, Resample

# These take a transpose in one pass.
TRANSPOSE_KERNELS = [scatter.KERNEL, depthwise_transpose.KERNEL]
_KERNELS = [
    direct.KERNEL,
    *winograd.KERNELS,
    depthwise.KERNEL,
    inner.KERNEL,
    shallow.KERNEL,
    matvec.KERNEL,
    planar.KERNEL,
    stencil.KERNEL,
    separable.KERNEL,
    lengthwise.KERNEL,
    *fft.KERNELS,
    *TRANSPOSE_KERNELS,
    pad.KERNEL,
    *gradient.KERNELS,
]
KERNELS = [*map(omit.counting_every_cell, _KERNELS), omit.KERNEL]

PLANNERS = {
    Aim: microbatch.plan,
    Chain: chain.plan,
    Formula: formula.plan,
    Moments: moments.plan,
    Resample: resample.plan,
    Selection: selection.plan,
}


def lower(problem: Problem, spare: int) -> list[Problem]:
    parts = lowering.lower(problem, spare, _takes_whole, Shares(tuning.WINDOW_SHARES, tuning.MOST_SHARE_TAPS))
    spare = min(spare, -1 - len(temporaries(parts)))
    return [simplify(each) for part in parts for each in _rearranged(part, spare)]


def _rearranged(problem: Problem, spare: int) -> list[Problem]:
    """With copies that bring its cells into a better order, where those pay."""
    if prefers_unfolding(problem):
        return unfold(problem, spare)
    return interleave(problem, spare) if prefers_interleaving(problem) else [problem]


def _takes_whole(problem: Problem) -> bool:
    if problem.direction is Direction.INPUT_GRADIENT:
        return prefers_one_pass(problem)
    whole = simplify(problem)
    return (separable.takes_whole(whole) and not prefers_thinning(whole)) or prefers_interleaving(problem)


def prefers_thinning(problem: Problem) -> bool:
    """Whether a volume of short rows is cheaper with a pass along one axis first, which takes each plane as one row."""
    if min(axis.kernel for axis in problem.axes[:2]) == 1 or not separable.has_short_rows(problem):
        return False
    passes = separate(problem, -1, lambda part: part is not problem)
    return _repays_temporaries(problem, passes, sum(_least_cycles(simplify(part)) for part in passes))


def prefers_interleaving(problem: Problem) -> bool:
    """Whether small images are cheaper to pool or filter as the channels of one."""
    if not separable.has_short_rows(problem) or count_images(problem) < tuning.FEWEST_INTERLEAVED_IMAGES:
        return False
    there, together, back = passes = interleave(problem, -1)
    cycles = pad.transposing_cycles(there) + _least_cycles(simplify(together)) + pad.transposing_cycles(back)
    return _takes_whole(together) and _repays_temporaries(problem, passes, cycles)


def _repays_temporaries(problem: Problem, passes: list[Problem], cycles: float) -> bool:
    nbytes = sum(spec.nbytes for spec in temporaries(passes))
    handing_over = nbytes * tuning.HANDED_BYTE_CYCLES if cycles > 2 * tuning.CYCLES_PER_THREAD else 0
    share = _with_starts(cycles + handing_over, len(passes) - 1) / _least_cycles(simplify(problem))
    return share < tuning.MOST_REARRANGED_SHARE and nbytes <= tuning.MOST_REARRANGED_BYTES


def prefers_unfolding(problem: Problem) -> bool:
    """Whether copying the windows is cheaper than packing the weights."""
    if problem.reuses_weights or problem.pixels > tuning.MOST_UNPACKED_PIXELS or not can_unfold(problem):
        return False
    if problem.taps > tuning.MOST_UNFOLDED_TAPS or inner.weight_bytes(problem) < tuning.LEAST_UNFOLDED_BYTES:
        return False
    *copies, product = unfold(problem, -1)
    if inner.declines(product) or not inner.can_read_weights(product):
        return False
    cells = prod(product.x.shape)
    spilled = max(cells * product.x.dtype.itemsize - tuning.L1_ROOM, 0)
    cycles = cells * tuning.UNFOLDED_CELL_CYCLES + spilled * tuning.UNFOLDED_BYTE_CYCLES + inner.cost(simplify(product))
    return _with_starts(cycles, len(copies)) < _least_cycles(simplify(problem))


def _with_starts(cycles: float, further_passes: int) -> float:
    """A pass takes longer to start where there is work enough for several threads."""
    return cycles + further_passes * tuning.PASS_CYCLES[cycles > 2 * tuning.CYCLES_PER_THREAD]


def _least_cycles(problem: Problem) -> float:
    return min(kernel.cost(problem) for kernel in KERNELS if not kernel.declines(problem))


def prefers_one_pass(problem: Problem) -> bool:
    """Whether a transpose is cheaper in one pass than as a forward pass for each phase."""
    whole = simplify(problem)
    if reach.declines(whole):
        return False
    if lowering.transposes.count_phases(problem) > tuning.MOST_PHASES:
        return True
    one_pass = min(kernel.cost(whole) for kernel in TRANSPOSE_KERNELS if not kernel.declines(whole))
    passes = [*map(simplify, lowering.lower(problem, -1, lambda _: False))]
    cycles = _with_starts(sum(map(_least_cycles, passes)), len(passes) - 1) + phase_cycles(problem, passes)
    return one_pass * tuning.ONE_PASS_SLOWDOWN < cycles


link = Linked


def describe() -> str:
    if numba.config.DISABLE_JIT:
        raise BackendUnavailableError("The 'cpu' back end needs Numba's JIT: unset NUMBA_DISABLE_JIT, or use 'numpy'.")
    return f"{compiler.CPU_NAME}, {machine.ISA}, {threads.MOST_THREADS} threads"
