"""The two GPU back ends against cuDNN and cupyx, with the data on the device."""

from functools import partial
from importlib import import_module
from statistics import median

import numpy as np
import pytest

from bench.gpu import timing
from bench.gpu.rows import AVAILABLE, FASTEST, VARIANTS, download, enlarged, race_default, race_variant, upload
from bench.harness import pooling, steps, training
from bench.harness.arrays import channels_first, random, to_last
from bench.harness.entrants import TOLERANCES, calls
from bench.harness.race import Contender, duel, wall_clock
from bench.harness.results import Figure
from bench.harness.workloads import named, standard


def needs(backend):
    return pytest.mark.skipif(not AVAILABLE[backend], reason=AVAILABLE[backend].detail)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("cupy", "numba-cuda")])
def test_cudnn(record, any_row, backend):
    race_default(record, any_row, backend)


@needs("cupy")
@pytest.mark.parametrize("row", standard("dense", "border", "depthwise", "rank"), ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(record, row, variant):
    race_variant(record, row, variant)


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
    record(
        partial(steps.race_step, steps.MODELS[model], timing.DEVICE, timing.waiting_clock, batch),
        model,
        backend=FASTEST,
    )
