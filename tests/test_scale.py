"""Sizes at which an index, a grid or a table could overflow."""

import tracemalloc

import numpy as np
import pytest

import convjit
from tests.cases import OPERATIONS, layer, pairings, reaching, samples
from tests.checks import CPU, QUICK, assert_matches_reference, assert_same, check
from tests.targets import REFERENCE


def spread_out(values, folder, name):
    """A copy of `values` in a sparse file, with over 2^32 elements between the ends of its outermost long axis."""
    axis = next((axis for axis, extent in enumerate(values.shape) if extent > 1), 0)
    strides = list(values.copy().strides)
    strides[axis] = (2**32 // max(values.shape[axis] - 1, 1) + 1) * values.itemsize
    file = np.memmap(folder / name, np.uint8, "w+", shape=strides[axis] * values.shape[axis])
    (folder / name).unlink()
    array = np.ndarray(values.shape, values.dtype, file, 0, strides)
    array[...] = values
    return array


@pytest.mark.parametrize(("target", "operation"), pairings(CPU, OPERATIONS), ids=str)
def test_offsets_beyond_32_bits_in_memory_mapped_files(target, operation, tmp_path):
    for case in samples(target, operation, 3, dtypes=("float32",), mixed_types=False, orders=("C",)):
        arguments = case.arguments()
        far = {name: spread_out(arguments[name], tmp_path, name) for name in case.operands}
        if operation != "pad":
            far["out"] = spread_out(np.ones_like(REFERENCE.run(case.function, **arguments)), tmp_path, "out")
        with target.active():
            assert_matches_reference(case.function(**arguments | far), case, arguments)


@pytest.mark.parametrize("shape", [(2**31 + 1, 1), (2**16 + 1, 2**15, 1), (2**12 + 1, 2**13, 64)], ids=str)
def test_an_input_of_more_than_2_to_the_31_elements(shape):
    x, rank = np.zeros(shape, np.uint8), len(shape) - 1  # untouched pages take no memory
    x[(0,) * rank], x[(-1,) * rank] = 3, 5
    w = np.ones((2,) * rank + (shape[-1], 1), np.uint8)
    options = {"stride": [size - 1 if rank > 1 else 4096 for size in shape[:-1]], "padding": [(1, 0)] * rank}
    y = convjit.Conv(w, **options, padding_mode="circular")(x)
    assert (y.flat[0], y.flat[-1]) == ((3 + 5) * shape[-1], 5 * shape[-1])


def test_a_result_of_more_than_2_to_the_31_elements():
    row = np.arange(2**15, dtype=np.uint8)
    y = convjit.pad(np.broadcast_to(row, (2**16, 2**15)), 1, padding_mode="circular")
    assert y.size > 2**31
    assert_same(y[[0, 2**15, -2, -1]], np.tile(np.pad(row, 1, "wrap"), (4, 1)))


@pytest.mark.parametrize(("target", "operation"), pairings(QUICK, ("conv", "conv_grad_weight")), ids=str)
def test_a_batch_of_more_than_65535(target, operation):
    shapes = (1, 16, 2), (2, 1, 1), (1, 1, 1)
    cases = [layer((3,), (3,), *channels, operation, batch=66000, padding=1) for channels in shapes]
    for case in reaching(target, cases):
        check(target, case)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_options_far_larger_than_the_input(target, mode):
    x, w = np.float32([1, 2, 3, 4, 5]), np.float32([1, 10, 100])
    for options in {"padding": 10**5, "stride": 33333}, {"padding": "SAME", "dilation": 10**5 + 1}, {"stride": 2**26}:
        options["padding_mode"] = mode
        assert_same(target.run(convjit.conv1d, x, w, **options), REFERENCE.run(convjit.conv1d, x, w, **options))


def test_the_gradient_of_a_wide_replicated_border():
    check(CPU[0], layer((4, 4), (3, 3), 1, 1, 1, "conv_grad_input", "float64", padding=300, padding_mode="replicate"))


@pytest.mark.parametrize("channels", [1, 16, 32])
@pytest.mark.parametrize(
    ("size", "options"),
    [((8, 8), {"stride": 2**26}), ((3000, 40), {"stride": 999}), ((8, 8, 8), {"dilation": 60, "padding": "SAME"})],
    ids=str,
)
def test_scratch_does_not_grow_with_stride_or_dilation(channels, size, options):
    x = np.ones((*size, channels), np.float32)
    for groups in {1, channels}:
        w = np.ones((*[3] * len(size), channels // groups, channels), np.float32)
        conv, taps = convjit.Conv(w, groups=groups, **options), 1 if "dilation" in options else 9
        assert (conv(x) == taps * channels // groups).all()
        tracemalloc.start()
        conv(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20


@pytest.mark.parametrize("weight", [1, np.inf])
def test_a_dilated_window_that_lies_mostly_on_zero_padding(weight):
    case = layer((9, 13), (3, 3), 1, 20, 24, dilation=12, padding="SAME", precision="highest")
    arguments = case.arguments()
    arguments["w"][0, 0, 3, 5] *= weight
    assert_matches_reference(case.function(**arguments), case, arguments)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("padding", [0, 5, "SAME"])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_transpose_with_a_long_stride(channels, padding, layout):
    case = layer((203,), (40,), 1, channels, 20, "conv_transpose", stride=16, padding=padding, layout=layout)
    arguments = case.arguments() | {"bias": np.arange(channels, dtype=np.float32) + 1} if padding else case.arguments()
    assert_matches_reference(case.function(**arguments), case, arguments)
