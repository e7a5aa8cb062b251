"""Transposes with long strides, kernels larger than their input, or few output channels, against PyTorch."""

import time
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

import convjit
from bench.harness.arrays import aligned, channels_first, random, to_first, to_last, to_oihw
from bench.harness.race import Contender, Expected, duel
from bench.harness.results import Figure
from bench.peers import pytorch


class Row(NamedTuple):
    batch: int
    size: tuple[int, ...]
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0
    groups: int = 1


ROWS = {
    "templates": Row(200, (1, 1), 50, 1, 28),
    "dcgan_first": Row(64, (1, 1), 100, 512, 4),
    "dcgan_last": Row(16, (32, 32), 64, 3, 4, stride=2, padding=1),
    "voxels_first": Row(8, (1, 1, 1), 200, 128, 4),
    "sprites": Row(50, (3, 3), 32, 4, 20),
    "fcn_32s": Row(1, (16, 16), 21, 21, 64, stride=32, padding=16),
    "fcn_8s": Row(1, (64, 64), 21, 21, 16, stride=8, padding=4),
    "bilinear_16": Row(1, (32, 32), 21, 21, 32, stride=16, padding=8, groups=21),
    "unpatch": Row(8, (14, 14), 768, 3, 16, stride=16),
    "unpatch_3d": Row(1, (4, 4, 4), 96, 2, 16, stride=16),
    "stride_32_3d": Row(1, (3, 3, 3), 4, 1, 64, stride=32, padding=16),
    "inverse_stft": Row(4, (200,), 1026, 1, 1024, stride=256),
    "tasnet": Row(4, (4000,), 512, 1, 16, stride=8),
}


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("name", ROWS)
def test_transpose(record, name, layout):
    row, rank = ROWS[name], len(ROWS[name].size)
    x = random((row.batch, *row.size, row.inputs))
    w = random((*(row.kernel,) * rank, row.outputs // row.groups, row.inputs), seed=1)
    options = {"stride": row.stride, "padding": row.padding, "groups": row.groups}
    function = partial(getattr(convjit, f"conv_transpose{rank}d"), **options)
    if layout == "channels_last":
        ours = Contender(partial(function, x, w))
    else:
        ours = Contender(partial(function, channels_first(x), aligned(to_oihw(w)), layout=layout), to_last)
    transpose = torch.conv_transpose3d if rank == 3 else torch.conv_transpose2d
    window = {"stride": (1, row.stride), "padding": (0, row.padding)} if rank == 1 else {}
    peers = {}
    for peer, channels_last in ("torch", False), ("torch-nhwc", True):
        operands = (pytorch.tensor(array, channels_last) for array in (to_first(x), to_oihw(w)))
        peers[peer] = Contender(partial(transpose, *operands, **options | window), partial(pytorch.read, rank=rank))
    exact = transpose(*(pytorch.tensor(a, False).double() for a in (to_first(x[:1]), to_oihw(w))), **options | window)
    expected = Expected(slice(1), pytorch.read(exact, rank))
    record(partial(duel, "odd transpose", ours, peers, expected), name, family=layout)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_new_size_at_stride_32(record, rank):
    w = random((3, 2, *(32,) * rank))

    def call(size):
        x = np.ones((1, 3, *(size,) * rank), np.float32)
        getattr(convjit, f"conv_transpose{rank}d")(x, w, stride=32, layout="channels_first")

    def measure():
        call(2)  # compiles
        start = time.perf_counter()
        call(3)
        milliseconds = 1000 * (time.perf_counter() - start)
        tracemalloc.start()
        call(4)
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return [
            Figure(f"a {rank}-D transpose at stride 32, on a new size", milliseconds, "ms", most=25),
            Figure(f"kept by its plan, {rank}-D", kept / 1e6, "MB", most=0.5),
        ]

    record(measure, f"{rank}-D")
