"""The stencil kernel's launch: a thread's registers follow from the layer alone, and a block's patch from the size."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from convjit.arrays.driver import Gpu
from convjit.backend.gpu import arguments
from convjit.backend.gpu.arguments import MOST_THREADS, Fields, along_channels, divisors
from convjit.backend.gpu.program import Launch, Program, estimate
from convjit.counts import ceil_div, round_up
from convjit.problem import Problem, View

_WIDEST_WINDOW = 256  # cells that one unrolled piece of a row may span


class _Thread(NamedTuple):
    """`run` adjacent pixels of `outputs` channels, over a filter row in unrolled pieces of `segment` taps."""

    run: int
    outputs: int
    segment: int
    resident: int  # full blocks whose registers fit a multiprocessor


class _Patch(NamedTuple):
    """A block's threads along each of four axes, and the inputs of a group that it stages at a time."""

    groups: int
    slots: int
    rows: int
    runs: int
    inputs: int


class _Planes(NamedTuple):
    """Channels in shared memory, and the fragments in which they move from or to global memory."""

    channels: int
    rows: int
    columns: int
    fragment_columns: int = 4
    fragment_channels: int = 1

    @property
    def pitch(self) -> int:
        return _odd_quads(self.columns)

    @property
    def plane(self) -> int:
        """With the kernel's shift of every fourth plane, 8 past a multiple of 32 keeps channels on different banks."""
        return round_up(self.rows * self.pitch - 8, 32) + 8

    @property
    def size(self) -> int:
        return round_up(self.channels, self.fragment_channels) * (self.plane + 1) // 4 * 4

    @property
    def items(self) -> int:
        return (
            ceil_div(self.channels, self.fragment_channels) * self.rows * ceil_div(self.columns, self.fragment_columns)
        )

    def fields(self, start: int) -> Fields:
        if self.fragment_columns == 1:
            walk = divisors(inner=max(ceil_div(self.channels, self.fragment_channels), 1), middle=self.columns)
        else:
            walk = divisors(inner=ceil_div(self.columns, self.fragment_columns), middle=self.rows)
        return {"start": start, "pitch": self.pitch, "plane": self.plane, "items": self.items, **walk}

    def traffic(self, view: View) -> int:
        """The bytes that come with these cells, where memory moves 64 at a time."""
        adjacent = self.columns
        if along_channels(view):
            adjacent = self.channels * (self.columns if self.channels >= view.shape[4] else 1)
        nbytes = adjacent * view.dtype.itemsize
        return self.channels * self.rows * self.columns // adjacent * (round_up(nbytes, 64) + 32 * (nbytes % 128 > 0))


def design(problem: Problem, gpu: Gpu, most_shared_bytes: int = 2**20) -> Program | str:
    if reason := arguments.declines_forward(problem):
        return reason
    thread, across = _thread(problem), problem.axes[2]
    if thread.run * across.stride + (thread.segment - 1) * across.dilation > _WIDEST_WINDOW:
        return f"a thread's pixels and taps would span more than {_WIDEST_WINDOW} columns"
    programs = (_program(problem, gpu, thread, patch) for patch in _patches(problem, thread))
    room = min(gpu.shared_bytes, most_shared_bytes)
    fitting = [program for program in programs if program.launches[0].shared_bytes <= room]
    return min(fitting, key=lambda program: program.microseconds, default="no halo fits in shared memory")


def _thread(problem: Problem) -> _Thread:
    _, down, across = problem.axes
    words, wanted = problem.sum_dtype.itemsize // 4, problem.group_outputs
    outputs = wanted if wanted <= 4 // words else min((8 // words, 4 // words), key=lambda n: round_up(wanted, n))
    if outputs * words > 2 or across.stride > 1 or words > 1:
        run = 4 if across.stride > 2 or (outputs == 1 and across.stride * words > 1 and across.kernel < 5) else 8
    else:
        run = 16 if outputs == 1 or across.kernel >= 5 else 8
    if problem.y.shape[2] == 1 and down.kernel == 1 and outputs == 1 and run > 4:
        run = 12  # lanes then lie along the row, where an odd number of quads keeps them on different banks
    unrolled = min(32 // words, 768 // (run * outputs * words))
    segment = across.kernel if across.kernel <= unrolled else max(min(unrolled, 16) // 4 * 4, 4)
    window = min(run * across.stride + (segment - 1) * across.dilation, run * segment * 4)
    registers = (run * outputs + window) * words
    return _Thread(
        run, outputs, segment, 4 if registers <= 24 else 3 if registers <= 40 else 2 if registers <= 88 else 1
    )


def _patches(problem: Problem, thread: _Thread) -> Iterator[_Patch]:
    _, _, all_rows, all_columns, _ = problem.y.shape
    all_slots = ceil_div(problem.group_outputs, thread.outputs)
    whole_groups = all_slots * thread.outputs == problem.group_outputs and all_slots <= 8 and problem.group_inputs <= 16
    group_counts = _evened(problem.groups, (1, 4, 8, 16, 32, 128), multiple=8) if whole_groups else {1}
    for groups, threads in product(group_counts, (MOST_THREADS, MOST_THREADS // 2, MOST_THREADS // 8)):
        slots = all_slots if groups > 1 else min(_evened(all_slots, (8,)))
        pixel_threads = threads // (groups * slots)
        for rows in _evened(all_rows, [min(rows, pixel_threads) for rows in (2, 4, 8, 16, 32, 64)], multiple=8):
            if pixel_threads >= rows:
                runs = min(_evened(ceil_div(all_columns, thread.run), (pixel_threads // rows,)))
                for inputs in _evened(problem.group_inputs, (16,) if groups > 1 else (1, 4, 8), multiple=4):
                    yield _Patch(groups, slots, rows, runs, inputs)


def _evened(total: int, limits: "tuple[int, ...] | list[int]", multiple: int = 1) -> set[int]:
    """For each limit, the least size that covers `total` in as few tiles as the limit does."""
    sizes = ((limit, ceil_div(total, ceil_div(total, limit))) for limit in limits if limit)
    return {min(round_up(size, multiple), limit, total) for limit, size in sizes}


def _program(problem: Problem, gpu: Gpu, thread: _Thread, patch: _Patch) -> Program:
    (deep, down, across), cell = problem.axes, problem.sum_dtype.itemsize
    x_fragment, y_fragment = _fragment(problem.x), _fragment(problem.y)
    lead = -across.before % x_fragment[0]
    columns, filters = patch.runs * thread.run, patch.groups * patch.slots * thread.outputs
    halo_rows, halo_columns = (patch.rows - 1) * down.stride + down.span, (columns - 1) * across.stride + across.span
    halo = _Planes(patch.groups * patch.inputs, halo_rows, lead + halo_columns, *x_fragment)
    between = _Planes(patch.groups * bool(problem.factors), halo_rows, columns)
    result = _Planes(filters, patch.rows, columns, *y_fragment)

    weight_pitch = round_up(across.kernel * thread.outputs, 4)
    slot_pitch = _odd_quads(patch.inputs * down.kernel * weight_pitch)
    weights = patch.groups * patch.slots * slot_pitch if problem.w or problem.factors else 0
    if problem.factors:
        weights = weight_pitch + down.kernel
    tiles = {
        "output_tiles": ceil_div(problem.group_outputs, patch.slots * thread.outputs),
        "group_tiles": ceil_div(problem.groups, patch.groups),
        "column_tiles": ceil_div(across.outputs, columns),
        "row_tiles": ceil_div(down.outputs, patch.rows),
        "depths": deep.outputs,
    }
    tiling = {
        **divisors(**tiles, near_groups=patch.groups if patch.groups >= 8 else 1),
        **divisors(rows=patch.rows, runs=patch.runs, slots=patch.slots),
        **divisors(inputs=patch.inputs, filters=filters * patch.inputs),
        **divisors(halo_fragments=ceil_div(halo.channels, halo.fragment_channels), halo_rows=halo_rows),
        **{"groups": patch.groups, "weights_start": halo.size + between.size, "slot_pitch": slot_pitch},
        **{"halo": halo.fields(0), "between": between.fields(halo.size), "result": result.fields(0)},
    }
    stages_once = deep.kernel * problem.group_inputs == 1
    spare_bytes = 64 if stages_once or thread.run * thread.outputs * cell <= 64 else 32  # sums are live while staging
    constants = {
        **arguments.constants(problem, problem.taps * problem.group_inputs),
        **{"RUN": thread.run, "OUTPUTS": thread.outputs, "SEGMENT": thread.segment, "RESIDENT": thread.resident},
        **{"FILTER_ROWS": down.kernel, "FILTER_COLUMNS": across.kernel, "WEIGHT_PITCH": weight_pitch},
        **{"COLUMN_STRIDE": across.stride, "COLUMN_DILATION": across.dilation, "LEAD": lead},
        **{
            "X_COLUMNS": x_fragment[0],
            "X_CHANNELS": x_fragment[1],
            "Y_COLUMNS": y_fragment[0],
            "Y_CHANNELS": y_fragment[1],
        },
        "STAGES_ONCE": stages_once,
        "TAPS_INNER": problem.w is not None and _taps_inner(problem.w),
        "LOADS_IN_FLIGHT": min(max(spare_bytes // (prod(x_fragment) * max(problem.x.dtype.itemsize, 4)), 1), 4),
    }
    threads = prod(patch[:4])
    shared = max(halo.size + between.size + weights, result.size) * cell
    launch = Launch("stencil", constants, tiling, problem.batch * prod(tiles.values()), threads, shared)

    stagings, taps = deep.kernel * ceil_div(problem.group_inputs, patch.inputs), down.kernel * across.kernel
    row_terms = across.kernel * halo_rows / patch.rows + 2 * down.kernel if problem.factors else taps
    sums = deep.kernel * problem.group_inputs * (row_terms * thread.outputs + down.kernel) * thread.run * cell / 4
    staged_weights = 0 if problem.w is None else taps * filters * patch.inputs
    microseconds = estimate(
        gpu,
        launch,
        instructions=threads * (250 + 1.15 * sums)
        + stagings * (50 * halo.items + 40 * staged_weights)
        + 50 * result.items,
        traffic=stagings * halo.traffic(problem.x) + result.traffic(problem.y),
        waits=stagings * (ceil_div(halo.items, 4 * threads) + ceil_div(staged_weights, 4 * threads) / 2) + 0.5,
        resident_threads=thread.resident * MOST_THREADS,
    )
    return Program((launch,), microseconds)


def _fragment(view: View) -> tuple[int, int]:
    """The columns and channels that a thread moves at a time: cells that are likely to be adjacent in memory."""
    channels = view.shape[4]
    if not along_channels(view):
        return 4, 1
    return (4, channels) if channels < 4 else (1, 1 if channels % 4 else 4)


def _taps_inner(w: View) -> bool:
    taps, others = ([abs(w.strides[axis]) for axis in axes if w.shape[axis] > 1] for axes in ((1, 2), (3, 4, 5)))
    return min(taps, default=2**63) < min(others, default=2**63)


def _odd_quads(cells: int) -> int:
    """Room for `cells`, such that the same quad of eight adjacent rows lies on different banks."""
    return 4 * (ceil_div(cells, 4) | 1)
