"""Sizes boxes for the cache, and shares them out as jobs: some consecutive boxes, and one band of channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod

from convjit.backend.cpu import tuning
from convjit.backend.cpu.runtime.threads import useful_threads
from convjit.backend.cpu.tiling.blocks import Band, Block, bands_of
from convjit.backend.cpu.tiling.boxes import Cut, Cuts
from convjit.counts import ceil_div
from convjit.problem import Problem


@dataclass(frozen=True)
class Tiling:
    cuts: Cuts
    boxes: int
    stacks: int  # of consecutive boxes; a job is one stack and one band
    bands: Sequence[Band]

    @property
    def boxes_per_job(self) -> int:
        return ceil_div(self.boxes, self.stacks)

    @property
    def pixels_per_job(self) -> int:
        return self.boxes_per_job * prod(cut.extent for cut in self.cuts)

    @property
    def inputs_per_job(self) -> int:
        return max(band.channels.inputs for band in self.bands)

    @property
    def outputs_per_job(self) -> int:
        return max(band.channels.outputs for band in self.bands)


def fit_box(cuts: Sequence[Cut], pixels: float, halo_cells: float, widest: float, flat: bool = False) -> Cuts:
    """Boxes of about `pixels` outputs and at most `widest` across, with at most `halo_cells` where that can be."""
    z, y, x = cuts
    x = x.limited(min(widest, pixels / (y.unit * z.unit)))
    across = pixels / x.extent
    z = z.limited(1 if flat or z.window == 1 else across**0.5)
    y = y.limited(across / z.extent)
    fitted = [z.limited(across / y.extent), y, x]
    while prod(cut.halo for cut in fitted) > halo_cells:
        divisible = [axis for axis in range(3) if fitted[axis].extent > fitted[axis].unit]
        if not divisible:
            break
        axis = max(divisible, key=lambda axis: fitted[axis].extent / fitted[axis].unit)
        fitted[axis] = fitted[axis].limited(fitted[axis].extent / 2)
    return Cuts(*fitted)


def limit_by_halos(cuts: Cuts, pixels: float, halo_cells: float) -> float:
    """At most `pixels`, and no more boxes than have `halo_cells` between them: small maps are mostly halo."""
    boxes = max(halo_cells // prod(cut.halo for cut in cuts), 1)
    return min(pixels, boxes * prod(cut.extent for cut in cuts))


def is_distant(problem: Problem, cached_bytes: int = tuning.DISTANT_BYTES) -> bool:
    """Whether a pass's cells come from beyond the caches, and so repay prefetching."""
    return sum(prod(view.shape) * view.dtype.itemsize for view in (problem.x, problem.y)) > cached_bytes


def bands_of_planes(problem: Problem, cycles: float) -> int:
    """Threads take whole planes of a result that has many small ones, though each must then stage all the input."""
    threads, y = useful_threads(cycles), problem.y
    are_small = abs(y.strides[3]) < abs(y.strides[4]) < threads * tuning.SHARED_PLANE_BYTES and problem.batch % threads
    are_many = problem.group_outputs >= threads * tuning.OUTPUTS_PER_RESTAGED_INPUT * problem.group_inputs
    return threads if are_small and are_many else 1


def streaming_jobs(cycles: float) -> int:
    """For a pass that reuses nothing, and so can be cut anywhere."""
    threads = useful_threads(cycles)
    return threads * ceil(cycles / threads / tuning.STREAMED_JOB_CYCLES)


def plan_jobs(
    batch: int, cuts: Cuts, blocks: Sequence[Block], cycles: float, pixels: float, least_pixels: float, bands: int = 1
) -> Tiling:
    """Jobs of at most about `pixels` outputs, made smaller, down to `least_pixels`, until threads get equal shares."""
    threads, least_jobs = useful_threads(cycles), ceil(cycles / tuning.MOST_CYCLES_PER_JOB)
    total = batch * prod(cut.subgrids * cut.units * cut.unit for cut in cuts)
    banded = bands_of(blocks, bands)

    def balanced(stacks: int) -> bool:
        jobs = stacks * len(banded)
        return jobs % threads == 0 or jobs >= tuning.JOBS_THAT_BALANCE * threads

    def count_boxes() -> int:
        return batch * prod(cut.subgrids * cut.strips for cut in cuts)

    stacks = max(round(total / max(pixels, prod(cut.extent for cut in cuts))), ceil_div(least_jobs, len(banded)), 1)
    while not balanced(stacks) and (
        stacks > tuning.STACKS_WORTH_SPLITTING * threads or total / (stacks + 1) >= least_pixels
    ):
        stacks += 1
    # Reuse of weights rules out smaller jobs, so split the channels, and only failing that, give it up.
    while not balanced(stacks) and bands < len(blocks):
        bands += 1
        banded = bands_of(blocks, bands)
    while not balanced(stacks):
        stacks += 1
    # Unequal stacks of a few boxes would undo the balance.
    for name in "zyx":
        while (boxes := count_boxes()) < stacks or (
            boxes < tuning.BOXES_THAT_BALANCE * threads and not balanced(boxes)
        ):
            cut = getattr(cuts, name)
            if cut.strips == cut.units:
                break
            strips = min(max(cut.strips + 1, cut.strips * stacks // boxes), cut.units)
            cuts = cuts._replace(**{name: cut._replace(strips=strips)})
    if boxes < 2 * stacks:
        stacks = boxes
    if stacks * len(banded) < least_jobs:
        banded = bands_of(blocks, min(ceil_div(least_jobs, stacks), len(blocks)))
    return Tiling(cuts, boxes, stacks, banded)
