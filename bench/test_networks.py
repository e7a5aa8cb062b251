"""Whole networks: `freeze` and `convert` against PyTorch, ONNX Runtime and OpenVINO."""

import io
import time
import timeit
import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch

import convjit.torch
from bench.harness.process import call_afresh, peak_rise
from bench.harness.race import Contender, Expected, Match, race
from bench.harness.results import Figure
from bench.networks import NETWORKS
from bench.peers import THREADS, runtimes

torch.set_num_threads(THREADS)

TOLERANCE = 2e-4  # rounding errors grow through a hundred layers


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", NETWORKS)
def test_network(record, name, batch):
    record(partial(_race, name, batch), f"{name}, batch {batch}")


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
@pytest.mark.parametrize("name", NETWORKS)
def test_narrow_network(record, name, mode, batch):
    record(partial(_race_in_bfloat16, name, mode, batch), f"{name}, batch {batch}, {mode}")


def test_time_to_freeze(record, tmp_path):
    def measure():
        cold, resized = call_afresh(_seconds_to_freeze, CONVJIT_CACHE_DIR=str(tmp_path))
        warm, _ = call_afresh(_seconds_to_freeze, CONVJIT_CACHE_DIR=str(tmp_path))
        return [
            Figure("`freeze` of ResNet-50, empty cache", cold, "s", most=15),
            Figure("`freeze` of ResNet-50, warm cache", warm, "s"),
            Figure("first call of a frozen ResNet-50 at another size, empty cache", resized, "s"),
        ]

    record(measure)


@pytest.mark.parametrize("name", ["resnet50", "hifigan"])
def test_peak_memory(record, name):
    def measure():
        # With a fixed threshold, malloc returns large blocks at once, and so cannot hide them from the next call.
        ours, theirs = (call_afresh(_peak_megabytes, name, frozen, MALLOC_MMAP_THRESHOLD_="65536") for frozen in (1, 0))
        return [
            Figure(f"peak memory at batch 8, PyTorch ({name})", theirs, "MB"),
            Figure(f"peak memory at batch 8, `freeze` ({name})", ours, "MB", most=theirs),
        ]

    record(measure)


@torch.no_grad()
def _race(name, batch):
    model, x = NETWORKS[name].model(), NETWORKS[name].input(batch)
    expected = Expected(slice(1), deepcopy(model).double()(x[:1].double()).numpy())
    layouts = _layouts(model, x)
    runs = _runs(layouts)
    exported = _export(model, x)
    runs |= {engine: start(exported, x.numpy()) for engine, start in runtimes.RUNTIMES.items()}
    matches = {
        "freeze engines": Match("freeze", [*layouts, *runtimes.RUNTIMES]),
        "freeze torch": Match("freeze", layouts),
        "convert torch": Match("convert", layouts),
    }
    return race({entrant: Contender(run) for entrant, run in runs.items()}, matches, expected, TOLERANCE)


@torch.no_grad()
def _race_in_bfloat16(name, mode, batch):
    """Our error may be twice PyTorch's own, which in a deep network is several percent."""
    model, x = NETWORKS[name].model(), NETWORKS[name].input(batch)
    exact = model(x[:1])
    if mode == "bfloat16":
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", enabled=mode == "autocast"):
        tolerance = 2 * float((model(x[:1]) - exact).norm() / exact.norm())
        layouts = _layouts(model, x)
        contenders = {entrant: Contender(run, lambda y: y.float().numpy()) for entrant, run in _runs(layouts).items()}
        matches = {f"{ours} bfloat16": Match(ours, layouts) for ours in ("freeze", "convert")}
        return race(contenders, matches, Expected(slice(1), exact.numpy()), tolerance)


def _layouts(model, x):
    layouts = {"torch": (model, x)}
    if x.ndim > 3:
        innermost = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        layouts["torch-nhwc"] = deepcopy(model).to(memory_format=innermost), x.contiguous(memory_format=innermost)
    return layouts


def _runs(layouts):
    model, x = layouts["torch"]
    own_model, own_x = min(layouts.values(), key=lambda pair: _seconds_converted(pair[0], pair[1][:2]))
    return {
        "freeze": partial(convjit.torch.freeze(model, x), x),
        "convert": partial(convjit.torch.convert(own_model), own_x),
        **{layout: partial(*pair) for layout, pair in layouts.items()},
    }


def _seconds_converted(model, x):
    """To give `convert` its best layout, as PyTorch has."""
    return min(timeit.repeat(partial(convjit.torch.convert(model), x), number=1, repeat=3))


def _export(model, x):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # that sizes become constants, which is what the engines need
        torch.onnx.export(model, (x,), file, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False)
    return file.getvalue()


def _seconds_to_freeze():
    model, x = NETWORKS["resnet50"].model(), NETWORKS["resnet50"].input(1)
    start = time.perf_counter()
    frozen = convjit.torch.freeze(model, x)
    middle = time.perf_counter()
    frozen(x[..., :192, :192].contiguous())
    return middle - start, time.perf_counter() - middle


@torch.no_grad()
def _peak_megabytes(name, frozen):
    """What the first call at batch 8 adds to a model that is ready for batch 1, with the planning that it takes."""
    model, x = NETWORKS[name].model(), NETWORKS[name].input(8)
    run = convjit.torch.freeze(model, x[:1]) if frozen else model
    run(x[:1])
    return peak_rise(partial(run, x))
