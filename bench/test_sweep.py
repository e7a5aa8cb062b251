"""Random jobs of every kind against their best peer, to find cliffs. `--seed` and `--draws` choose them."""

from functools import partial

import numpy as np
import torch

import convjit
from bench.harness.arrays import aligned, random, to_first, to_last, to_oihw
from bench.harness.draws import draws
from bench.harness.entrants import TOLERANCES
from bench.harness.race import Contender, Expected, duel
from bench.harness.windows import Windows
from bench.peers import opencv, pytorch, windows


def pytest_generate_tests(metafunc):
    jobs = draws(metafunc.config.getoption("seed"), metafunc.config.getoption("draws"))
    metafunc.parametrize(("number", "job"), [*enumerate(jobs)], ids=map(str, range(len(jobs))))


def laid_out(last, x, w):
    """The operands, and how to read a result."""
    return ((x, w), np.asarray) if last else ((aligned(to_first(x)), aligned(to_oihw(w))), to_last)


def convolution(row, last, layout):
    x, w = row.data()
    operands, read = laid_out(last, x, w)
    ours = partial(getattr(convjit, f"conv{row.rank}d"), *operands, layout=layout, **row.options)
    tensors = (pytorch.tensor(array, last) for array in (to_first(x), to_oihw(w)))
    peers = {"torch": Contender(partial(pytorch.convolution(row), *tensors), partial(pytorch.read, rank=row.rank))}
    return Contender(ours, read), peers | opencv.convolutions(row, x, w, not last), row.expected(x, w)


def transpose(row, last, layout):
    _, w_shape, y_shape = row.shapes
    y, w = random(y_shape, row.dtype), random(w_shape, row.dtype, seed=1)
    operands, read = laid_out(last, y, w)
    ours = partial(getattr(convjit, f"conv_transpose{row.rank}d"), *operands, layout=layout, **row.options)
    function = torch.conv_transpose3d if row.rank == 3 else torch.conv_transpose2d
    options = None, row.stride, (0, row.padding) if row.rank == 1 else row.padding, 0, row.groups, row.dilation
    tensors = [pytorch.tensor(array, last) for array in (to_first(y), to_oihw(w))]
    peer = Contender(partial(function, *tensors, *options), partial(pytorch.read, rank=row.rank))
    expected = peer.read(function(tensors[0][:1].double(), tensors[1].double(), *options))
    return Contender(ours, read), {"torch": peer}, Expected(slice(1), expected)


def entrants(number, job):
    """The job's name, family and tolerance, and what `duel` takes. Layers take the two layouts in turn."""
    if isinstance(job, Windows):
        x = job.data()
        return (
            str(job),
            job.operation,
            job.tolerance,
            (Contender(job.ours(x)), windows.contenders(job, x), job.expected(x)),
        )
    layout = ("channels_first", "channels_last")[number % 2]
    make = {"convolution": convolution, "transpose": transpose}[job.family]
    return f"{job.name} {layout}", job.family, TOLERANCES[job.dtype], make(job, layout == "channels_last", layout)


def test_draw(record, number, job):
    name, family, tolerance, contenders = entrants(number, job)
    record(partial(duel, "sweep", *contenders, tolerance=tolerance), f"{number}: {name}", family=family)
