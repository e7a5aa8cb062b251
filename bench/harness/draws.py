"""Jobs drawn at random, over ranges wide enough to find what no list of shapes would."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod

from bench.harness.windows import POOLS, Windows
from bench.harness.workloads import Workload

_CELLS = 3e3, 4e6  # of an input
_MOST_FLOP = 4e9
_MOST_BYTES = 100 << 20


def draws(seed: int, count: int) -> list[Windows | Workload]:
    """A `Workload` of family "transpose" stands for its adjoint."""
    rng = random.Random(seed)

    def jobs() -> Iterator[Windows | Workload]:
        while True:
            operation = rng.choice(
                [*POOLS, "avg_pool", "separable", "filter", *["convolution"] * 4, *["transpose"] * 2]
            )
            draw = draw_layer if operation in ("convolution", "transpose") else _windows
            while not (job := draw(rng, operation)):
                pass
            yield job

    return list(islice(jobs(), count))


def _number(rng: random.Random, low: float, high: float) -> int:
    """Evenly on a logarithmic scale, and every third time a power of two."""
    exponent = rng.uniform(math.log2(low), math.log2(max(high, low)))
    return max(2 ** round(exponent) if rng.random() < 1 / 3 else round(2**exponent), 1)


def _size(rng: random.Random, rank: int, planes: int) -> tuple[int, ...]:
    side = max(_number(rng, *_CELLS) / planes, 1) ** (1 / rank)
    return tuple(_number(rng, side / 1.5, side * 1.5) for _ in range(rank))


def _windows(rng: random.Random, operation: str) -> Windows | None:
    rank, batch = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, _number(rng, 2, 32)])
    channels = rng.choice([1, 1, 3, _number(rng, 2, 512 if operation in POOLS else 8)])
    size = _size(rng, rank, batch * channels)
    taps = _number(rng, 2, rng.choice([7, min(min(size) / 2, 16000)]))
    job = Windows(
        operation,
        size,
        (taps,) * rank if rng.random() < 0.8 else tuple(_number(rng, 1, 2 * taps) for _ in size),
        dtype=rng.choice(["float32", "float32", "float32", "float64", "uint8", "uint16"]),
        batch=batch,
        channels=channels,
        stride=rng.choice([1, 1, 1, 2, _number(rng, 2, taps), taps if operation in POOLS else 1]),
        dilation=rng.choice([1] * 7 + [_number(rng, 2, 8)]),
        mode=rng.choice([None, "zeros", "reflect"]),
        layout=rng.choice(["channels_last", "channels_first"]),
    )
    if operation in POOLS and rng.random() < 0.15:
        job = replace(job, kernel=size, stride=1, dilation=1, mode=None)
    # No peer has a dilated pool with padding, and a long one of any kind would take them minutes.
    has_peer = job.dilation == 1 or operation not in POOLS or (not job.mode and job.terms < 1e8)
    fits = all(span <= extent for span, extent in zip(job.spans, size, strict=True)) and prod(job.kernel) > 1
    return job if has_peer and fits and (operation != "filter" or rank < 3 or job.terms < _MOST_FLOP) else None


def draw_layer(rng: random.Random, family: str) -> Workload | None:
    rank, batch = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, _number(rng, 2, 64)])
    inputs, outputs = (rng.choice([3, *[_number(rng, 1, 1024)] * 4]) for _ in range(2))
    groups = rng.choice([1, 1, 1, 1, inputs, _number(rng, 2, 32)])
    inputs, outputs = (
        (inputs, inputs) if groups == inputs else (max(each // groups, 1) * groups for each in (inputs, outputs))
    )
    taps = rng.choice([1, 3, 3, 3, 5, _number(rng, 2, (64, 15, 7)[rank - 1])])
    stride = rng.choice([2, 2, 1, taps] if family == "transpose" else [1, 1, 1, 1, 2, _number(rng, 2, 8)])
    dilation, size = rng.choice([1] * 5 + [_number(rng, 2, 16)]), _size(rng, rank, batch * max(inputs, outputs))
    span = (taps - 1) * dilation + 1
    if min(size) < span:
        return None
    mode = "zeros" if family == "transpose" else rng.choice(["zeros", "zeros", "zeros", "reflect", "circular"])
    padding, dtype = rng.choice([0, span // 2, span // 2]), rng.choice(["float32"] * 7 + ["float64"])
    shapes = (("x".join(map(str, each))) for each in ((batch, *size), (taps,) * rank))
    name = "{} to {} in {} groups on {}, kernel {} stride {} dilation {} padding {} {} {}".format(
        inputs, outputs, groups, *shapes, stride, dilation, padding, mode, dtype
    )
    row = Workload(
        name, family, batch, size, inputs, outputs, (taps,) * rank, stride, dilation, groups, padding, mode, dtype
    )
    return row if row.flop < _MOST_FLOP and row.nbytes < _MOST_BYTES else None
