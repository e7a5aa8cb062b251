"""Narrow types against PyTorch's, and against our own direct float32 kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import convjit
from bench.harness.arrays import aligned, channels_first, random, to_last, to_oihw
from bench.harness.entrants import TOLERANCES, calls, kernel_name
from bench.harness.race import Contender, Match, duel, race
from bench.harness.workloads import named
from bench.peers import pytorch, quantized

TYPES = {  # of x and w
    "float16": (np.float16, np.float16),
    "bfloat16": (bfloat16, bfloat16),
    "int8": (np.int8, np.int8),
    "uint8_int8": (np.uint8, np.int8),
}
LAYOUTS = "channels_last", "channels_first"


@pytest.fixture
def layer(any_row):
    if any_row.family not in ("dense", "border") or any_row.rank != 2:
        pytest.skip("the targets are for dense and border layers in 2-D")
    return any_row


def laid_out(layout, x, w):
    """The operands, and what reads the result."""
    return (x, w, np.asarray) if layout == "channels_last" else (channels_first(x), aligned(to_oihw(w)), to_last)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16(record, layer, layout):
    x, w = (aligned(array.astype(bfloat16)) for array in layer.data())
    *operands, read = laid_out(layout, x, w)
    ours = calls(layer, *operands, read, layout=layout)
    ours["fast"] = calls(layer, *operands, read, layout=layout, precision="fast")["Conv"]
    peers = pytorch.convolutions(layer, x.astype(np.float32), w.astype(np.float32), dtype=torch.bfloat16)
    peers = peers if layout == "channels_last" else {"torch": peers["torch"]}
    matches = {f"bfloat16 {layout} {name}": Match(name, peers) for name in ours}
    measure = partial(race, ours | peers, matches, layer.expected(x, w), TOLERANCES["bfloat16"])
    kernels = (kernel_name(layer, *operands, layout=layout, precision=name) for name in ("high", "fast"))
    record(measure, layer, kernel=" / ".join(kernels))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")  # quantised tensors are deprecated
@pytest.mark.parametrize("layout", LAYOUTS)
def test_8_bit(record, layer, layout):
    x, w = random(layer.shapes[0], np.uint8), random(layer.shapes[1], np.int8, seed=1)
    (cells, weights, read), expected = laid_out(layout, x, w), layer.expected(x, w)
    biased = convjit.Conv(weights, np.zeros(layer.cout, np.int32), **layer.options, layout=layout)
    ours = {
        "Conv": calls(layer, cells, weights, read, layout=layout)["Conv"],
        "bias": Contender(partial(biased, cells), read),
    }
    peers = {"torch": quantized.convolution(layer, x, w, layout == "channels_last", np.abs(expected.values).max())}
    matches = {f"8-bit {layout} {name}": Match(name, peers) for name in ours}
    measure = partial(race, ours | peers, matches, expected, tolerance=0)
    record(measure, layer, kernel=kernel_name(layer, cells, weights, layout=layout))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("row", named("resnet_28", "resnet_stem", "mobilenet", "gray_7"), ids=str)
def test_narrow(record, row, name):
    # Small whole numbers are the same in every type.
    x, w = random(row.shapes[0], np.uint8) % 8, random(row.shapes[1], np.int8, seed=1) % 7 - 3

    def typed(*dtypes):
        return [aligned(array.astype(dtype)) for array, dtype in zip((x, w), dtypes, strict=True)]

    narrow = typed(*TYPES[name])
    direct = {"float32": calls(row, *typed(np.float32, np.float32), precision="highest")["Conv"]}
    ours = calls(row, *narrow)["Conv"]
    measure = partial(duel, "types", ours, direct, row.expected(x, w), tolerance=TOLERANCES.get(name, 0))
    record(measure, row, family=name, kernel=kernel_name(row, *narrow))
