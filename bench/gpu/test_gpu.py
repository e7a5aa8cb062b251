"""The two GPU back ends against cuDNN and cupyx, with the data on the device."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from statistics import median

import numpy as np
import pytest
import torch

import convjit
from bench.gpu import timing
from bench.harness import pooling, training
from bench.harness.entrants import TOLERANCES, calls, kernel_name
from bench.harness.race import Contender, Match, duel, race, wall_clock
from bench.harness.results import Figure
from bench.harness.workloads import channels_first, named, random, standard, to_last
from bench.peers import pytorch

AVAILABLE = convjit.backends()
FASTEST = "cupy" if AVAILABLE["cupy"] else "numba-cuda"  # what a tensor on the GPU gets
VARIANTS = {  # the precision, and the type if not the row's
    "highest": ("highest", None),
    "fast": ("fast", None),
    "float16": ("high", "float16"),
    "bfloat16": ("high", "bfloat16"),
}
# cuDNN's Winograd and FFT algorithms are less exact than direct sums, and still count.
GPU_TOLERANCES = TOLERANCES | {"float32": 1e-4}


def needs(backend):
    return pytest.mark.skipif(not AVAILABLE[backend], reason=AVAILABLE[backend].detail)


def enlarged(row):
    return replace(row, batch=row.gpu_batch)


def upload(array, backend, dtype=None):
    """A CuPy array for "cupy". PyTorch holds the rest, since it has every type and is here anyway."""
    if backend == "cupy" and dtype is None:
        return import_module("cupy").asarray(array)
    return torch.from_numpy(array).to(timing.DEVICE, dtype and getattr(torch, dtype))


def download(array):
    return array.cpu().double().numpy() if isinstance(array, torch.Tensor) else array.get()


def race_row(record, row, backend, contest, precision="high", dtype=None):
    x, w = row.data()
    operands, options = [upload(a, backend, dtype) for a in (x, w)], {"backend": backend, "precision": precision}
    ours = calls(row, *operands, download, **options)
    peers = pytorch.convolutions(row, x, w, device=timing.DEVICE, dtype=getattr(torch, dtype or row.dtype))
    if AVAILABLE["cupy"] and dtype is None:
        peers |= import_module("bench.peers.cupy_filters").convolutions(row, x, w)
    matches = {f"{contest} {call}": Match(call, peers) for call in ours}
    tolerance = GPU_TOLERANCES.get(precision) or GPU_TOLERANCES[dtype or row.dtype]
    clock = timing.waiting_clock if row.family == "small" else timing.device_clock
    facts = {"backend": backend, "kernel": kernel_name(row, *operands, **options)}
    if contest == backend:
        facts["limits"] = timing.limits(row)
    with timing.cudnn(tf32=precision == "fast"):
        record(partial(race, ours | peers, matches, row.expected(x, w), tolerance, clock), row, **facts)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("cupy", "numba-cuda")])
def test_cudnn(record, any_row, backend):
    race_row(record, enlarged(any_row), backend, backend)


@needs("cupy")
@pytest.mark.parametrize("row", standard("dense", "border", "depthwise", "rank"), ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(record, row, variant):
    race_row(record, enlarged(row), "cupy", f"cupy {variant}", *VARIANTS[variant])


@needs("cupy")
@needs("numba-cuda")
@pytest.mark.parametrize("row", [row for row in standard() if row.family != "small"], ids=str)
def test_numba_against_cupy(record, row):
    row = enlarged(row)
    x, w = row.data()
    ours, theirs = (
        calls(row, upload(x, name), w, download, backend=name, precision="highest")["Conv"]
        for name in ("numba-cuda", "cupy")
    )
    method = {"tolerance": TOLERANCES[row.dtype], "clock": timing.device_clock}
    measure = partial(duel, "numba-cuda direct", ours, {"cupy": theirs}, row.expected(x, w), **method)
    record(measure, row, backend="numba-cuda")


@needs("cupy")
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("row", [row for row in pooling.ROWS if row.name.startswith("large")], ids=str)
def test_copy_speed(record, row, layout):
    row = enlarged(row)
    x = random(row.shapes[0])
    data, read = (x, np.asarray) if layout == "channels_last" else (channels_first(x), to_last)
    ours = pooling.function(row, upload(data, "cupy"), layout=layout, backend="cupy")
    copy = Contender(timing.copier(x.nbytes + ours().nbytes), read=None)
    contender = Contender(ours, lambda y: read(download(y[:1])))
    measure = partial(duel, "cupy copy", contender, {"copy": copy}, pooling.expected(row, x), clock=timing.device_clock)
    record(measure, f"{row.family} {row.name}", family=layout, backend="cupy")


@needs("cupy")
def test_host_cost(record):
    """The kernel is so short that the host never waits for it."""
    cupy, (tiny, large) = import_module("cupy"), named("tiny_5x5", "style_res")

    def warm_calls(row):
        ours = calls(row, *(upload(array, "cupy") for array in row.data()), backend="cupy")
        for contender in ours.values():
            contender.run()
        return ours

    def measure():
        with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
            result = layer.run()
        return [
            Figure("GPU memory of a warm `Conv` call beyond its result", pool.total_bytes() - result.nbytes, "B", 0),
            *(
                Figure(f"host time of a warm `{name}` call", median(wall_clock(call.run)) * 1e6, "us", most=12)
                for name, call in warm_calls(tiny).items()
            ),
        ]

    layer = warm_calls(large)["Conv"]
    record(measure, backend="cupy")


@pytest.mark.parametrize("row", training.ROWS, ids=str)
def test_backward(record, row):
    record(partial(training.race_layer, enlarged(row), timing.DEVICE, timing.device_clock), row, backend=FASTEST)


@pytest.mark.parametrize(("model", "batch"), [("resnet18", 64), ("style", 8)])
def test_step(record, model, batch):
    record(partial(training.race_step, model, timing.DEVICE, timing.waiting_clock, batch), model, backend=FASTEST)
