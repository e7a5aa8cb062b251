"""Convolution on the CPU, against the best of PyTorch, OpenCV, ONNX Runtime and OpenVINO."""

import warnings
from functools import partial

import pytest
import torch

import convjit
from bench.harness import fairness, limits
from bench.harness.arrays import aligned, channels_first, random, to_first, to_last, to_oihw
from bench.harness.entrants import TOLERANCES, calls, kernel_name
from bench.harness.process import fresh_process
from bench.harness.race import Contender, Expected, Match, duel, race
from bench.harness.workloads import Workload, standard
from bench.peers import opencv, pytorch, runtimes

PRECISIONS = "highest", "fast"
AVX2_ALONE = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO's too
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CLX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}

# Channel counts and lengths that fit no tile. Signals go channels first, as PyTorch has them.
ODD_SHAPES = [
    Workload("dilated_8192", "", 1, (8192,), 32, 32, (11,), dilation=5),
    Workload("dilated_by_128", "", 1, (16384,), 64, 64, (3,), dilation=128),
    Workload("pointwise_48_20", "", 1, (240, 320), 48, 20, (1, 1)),
    Workload("pointwise_3_16", "", 1, (240, 320), 3, 16, (1, 1)),
    Workload("classifier", "", 1, (1, 1), 2048, 1000, (1, 1)),
    Workload("depthwise_12", "", 1, (112, 112), 12, 12, (3, 3), groups=12),
    Workload("depthwise_12_5x5", "", 8, (56, 56), 12, 12, (5, 5), groups=12),
    Workload("groups_of_8", "", 1, (28, 28), 128, 128, (3, 3), groups=16),
]

# Each is the forward convolution whose adjoint is raced.
TRANSPOSED = [
    Workload("unet_up", "", 1, (128, 128), 64, 128, (2, 2), stride=2, padding=0),
    Workload("dcgan_up", "", 16, (32, 32), 128, 256, (4, 4), stride=2, padding=1),
    Workload("dcgan_out", "", 16, (64, 64), 3, 64, (4, 4), stride=2, padding=1),
    Workload("decoder_3x3", "", 2, (113, 113), 48, 96, (3, 3), stride=2, padding=1),
    Workload("vocoder_up", "", 1, (8000,), 128, 256, (16,), stride=8, padding=4),
    Workload("unet3d_up", "", 1, (32, 48, 48), 32, 64, (2, 2, 2), stride=2, padding=0),
]


def race_both_calls(contest, row, x, w, ours, eager, barred=None):
    """`conv2d(x, w)` races the peers that take weights at each call, and `Conv(w)(x)` the compiled graphs too."""
    peers = eager | runtimes.convolutions(row, x, w, barred)
    matches = {f"{contest} conv2d": Match("conv2d", eager), f"{contest} Conv": Match("Conv", peers)}
    matches |= {f"{contest} {name} Conv": Match(name, peers) for name in PRECISIONS if name in ours}
    return race(ours | peers, matches, row.expected(x, w), TOLERANCES[row.dtype])


def eager_peers(row, x, w):
    return pytorch.convolutions(row, x, w) | opencv.convolutions(row, x, w)


def test_default(record, any_row):
    row, (x, w) = any_row, any_row.data()
    ours = calls(row, x, w) | {name: calls(row, x, w, precision=name)["Conv"] for name in PRECISIONS}
    measure = partial(race_both_calls, "cpu", row, x, w, ours, eager_peers(row, x, w))
    kernels = " / ".join(kernel_name(row, x, w, precision=name) for name in ("high", *PRECISIONS))
    record(measure, row, kernel=kernels, limits=limits.cpu(row))


@pytest.mark.parametrize("row", [row for row in standard() if row.has_channels], ids=str)
def test_channels_first(record, row):
    x, w = row.data()
    operands = channels_first(x), aligned(to_oihw(w))
    ours = calls(row, *operands, to_last, layout="channels_first")
    eager = {"torch": pytorch.convolutions(row, x, w)["torch"]} | opencv.convolutions(row, x, w, planar=True)
    measure = partial(race_both_calls, "channels-first", row, x, w, ours, eager, barred="nhwc")
    record(measure, row, kernel=kernel_name(row, *operands, layout="channels_first"))


@pytest.mark.parametrize("row", ODD_SHAPES, ids=str)
def test_odd_shape(record, row):
    x, w = row.data()
    first = channels_first(x), aligned(to_oihw(w)), to_last
    ours = calls(row, *first, layout="channels_first") if row.rank == 1 else calls(row, x, w)
    peers = eager_peers(row, x, w)
    peers = {"torch": peers["torch"]} if row.rank == 1 else peers
    record(partial(duel, "odd shape", ours["conv2d"], peers, row.expected(x, w)), row)


@pytest.fixture(scope="module")
def avx2_process():
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU has no AVX-512 to do without")
    with fresh_process(**AVX2_ALONE) as process:
        yield process


def race_held_to_avx2(row):
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    warnings.filterwarnings("error", ".* is left out")  # nobody would see this process's warnings
    fairness.keep_freed_memory()
    x, w = row.data()
    # ONNX Runtime has no switch for its instruction set.
    return race_both_calls("avx2", row, x, w, calls(row, x, w), eager_peers(row, x, w), barred="onnxruntime")


@pytest.mark.parametrize("row", standard()[::2], ids=str)
def test_avx2(record, avx2_process, row):
    record(lambda: avx2_process.submit(race_held_to_avx2, row).result(), row)


@pytest.mark.parametrize("row", TRANSPOSED, ids=str)
def test_transpose(record, row):
    _, w_shape, y_shape = row.shapes
    y, w = random(y_shape), random(w_shape, seed=1)
    ours = partial(getattr(convjit, f"conv_transpose{row.rank}d"), w=w, **row.options)
    transpose = torch.conv_transpose3d if row.rank == 3 else torch.conv_transpose2d
    padding = (0, row.padding) if row.rank == 1 else row.padding
    peers = {}
    for name, channels_last in pytorch.layouts(row).items():
        operands = (pytorch.tensor(array, channels_last) for array in (to_first(y), to_oihw(w)))
        run = partial(transpose, *operands, None, row.stride, padding)
        peers[name] = Contender(run, partial(pytorch.read, rank=row.rank))
    expected = Expected(slice(1), ours(y[:1].astype("float64"), backend="numpy"))
    record(partial(duel, "transpose", Contender(partial(ours, y)), peers, expected), row)
