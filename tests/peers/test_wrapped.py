"""Masks, units, labels and laziness are honoured or refused by name, on every operand."""

import pickle
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pint
import pytest
import torch
import xarray as xr
from astropy import units
from astropy.convolution import Gaussian2DKernel
from astropy.nddata import CCDData, NDData, NDDataArray, StdDevUncertainty
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked

import convjit
from convjit import ndimage, signal
from tests.checks import assert_same
from tests.lazy import nothing_computed
from tests.processes import run

ONES = np.ones(4)
MASK = np.array([True, False, False, False])
METRE = pint.UnitRegistry().m


class FileVariable:
    def __array__(self, *_, **__):
        return np.ma.array(ONES, mask=MASK)


CARRIERS = {
    "CCDData": (lambda: CCDData(ONES, mask=MASK, unit="adu"), "mask and unit"),
    "NDData": (lambda: NDData(ONES, mask=MASK), "mask"),
    "uncertain": (lambda: NDDataArray(ONES, uncertainty=StdDevUncertainty(ONES)), "uncertainty"),
    "Masked": (lambda: Masked(ONES.copy(), MASK), "mask"),
    "Quantity": (lambda: ONES * units.km, "unit"),
    "Column": (lambda: Column(ONES, unit="km"), "unit"),
    "MaskedColumn": (lambda: MaskedColumn(ONES, mask=MASK, unit="km"), "unit"),
    "pint": (lambda: ONES * METRE, "unit"),
    "pint in xarray": (lambda: xr.DataArray(ONES * METRE), "unit"),
    "list of quantities": (lambda: [1, 1, 1, 1 * units.km], "unit"),
    "list of masked cells": (lambda: list(np.ma.array(ONES, mask=MASK)), "mask"),
    "tensor": (lambda: torch.masked.masked_tensor(torch.ones(4), torch.tensor(MASK)), "mask"),
}
PLACES = {
    "x": lambda a: convjit.conv1d(a, [1.0]),
    "x of a filter": lambda a: convjit.filter1d(a, [1.0]),
    "x of a pool": lambda a: convjit.max_pool1d(a, 2),
    "x of pad": lambda a: convjit.pad(a, [(1, 1)]),
    "rows of x": lambda a: convjit.filter1d([a, a], [1.0]),
    "w": lambda a: convjit.conv1d(ONES, a),
    "w of a layer": convjit.Conv,
    "w beside a lazy x": lambda a: convjit.conv1d(da.ones(4), a),
    "w beside a gradient": lambda a: convjit.conv1d(torch.ones(4, requires_grad=True), a),
    "kernel": lambda a: convjit.filter1d(ONES, a),
    "kernels": lambda a: convjit.separable_filter(ONES, [a]),
    "dy": lambda a: convjit.conv_grad_weight(ONES, a, (1,)),
    "bias": lambda a: convjit.conv1d(np.ones((2, 1)), np.ones((1, 1, 4)), a),
    "residual": lambda a: convjit.conv1d(ONES, [1.0], residual=a),
    "padding_value": lambda a: convjit.pad(np.ones((2, 4)), [(1, 1)], padding_mode="constant", padding_value=a),
    "padding_value beside a gradient": lambda a: convjit.pad(
        torch.ones(2, 4, requires_grad=True), [(1, 1)], padding_mode="constant", padding_value=a
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("carrier", CARRIERS)
def test_what_would_be_lost_is_refused_by_name(carrier):
    make, lost = CARRIERS[carrier]
    for place, call in PLACES.items():
        with pytest.raises(TypeError, match=f"{lost} would be lost"):  # noqa: PT012
            call(make())
            pytest.fail(f"it was taken as {place}")


@pytest.mark.parametrize("out", [np.zeros(4) * units.km, Masked(np.zeros(4), MASK), np.ma.array(np.zeros(4))])
def test_out_is_refused_too_and_left_alone(out):
    with pytest.raises(TypeError, match=r"out is .* would be lost"):
        convjit.conv1d(ONES, [1.0], out=out)
    assert not np.asarray(out).any()


def test_a_mask_that_shows_only_when_the_cells_are_read():
    with pytest.raises(TypeError, match="mask would be lost"):
        convjit.conv1d(FileVariable(), [1.0])
    chunks = da.ones(8, chunks=4).map_blocks(lambda chunk: np.ma.array(chunk, mask=MASK), meta=ONES)
    with pytest.raises(TypeError, match="mask would be lost"):
        convjit.conv1d(chunks, [1.0, 1, 1], padding=1, padding_mode="wrap").compute()


def test_what_only_looks_like_a_mask_or_a_unit_is_read():
    table = pd.DataFrame({"mask": [1.0, 2], "unit": [3.0, 4]})
    assert convjit.max_pool2d(table, 2).tolist() == [[4]]
    assert convjit.conv1d(NDDataArray(ONES), Column(ONES)).tolist() == [4]
    np.testing.assert_allclose(convjit.filter2d(np.ones((3, 3)), Gaussian2DKernel(1)), 1)


def globe():
    cells = np.random.default_rng(0).integers(0, 99, (2, 6, 8)).astype(np.float32)
    coordinates = {"time": [3, 4], "lat": np.arange(6), "lon": np.arange(8), "area": (("lat", "lon"), cells[0]), "z": 2}
    return xr.DataArray(cells, coordinates, ("time", "lat", "lon"), "rain", {"units": "mm"})


@pytest.mark.parametrize("lazy", [False, True])
def test_a_data_array_comes_back_as_one(lazy):
    x, kernel = globe(), np.arange(6).reshape(2, 3)
    with nothing_computed():
        result = convjit.filter2d(x.chunk(lat=4) if lazy else x, kernel, axes=("lon", "lat"))
    assert isinstance(result.data, da.Array) == lazy
    xr.testing.assert_identical(result.compute(), x.copy(data=convjit.filter2d(x.data, kernel, axes=(2, 1))))


def test_a_resized_axis_loses_its_coordinates():
    x = globe()
    result = convjit.min_pool2d(x, (1, 2), layout="channels_first")
    assert (result.dims, set(result.coords), set(result.xindexes)) == (x.dims, {"time", "lat", "z"}, {"time", "lat"})
    assert type(convjit.conv_grad_weight(x, x, (1, 8, 8))) is np.ndarray


def test_other_labelled_operands():
    x, w = globe()[0], np.ones((1, 1))
    with nothing_computed():
        result = convjit.conv2d(x, xr.DataArray(w), residual=x.T.chunk())
        assert isinstance(convjit.Conv(w)(x.variable.chunk()).data, da.Array)
    assert_same(result.values, 2 * x.values)
    out = xr.zeros_like(x)
    assert convjit.conv2d(x, w, out=out) is out
    assert out.equals(x)


NAMED_KERNEL = xr.DataArray(np.array([[1.0, 0, 2], [0, 3, 4]]), dims=("lat", "lon"))
TAKE_A_KERNEL = {
    "filter2d": convjit.filter2d,
    "with axes": lambda x, kernel: convjit.filter2d(x, kernel, axes=(0, 1)),
    "conv2d": convjit.conv2d,
    "Conv": lambda x, kernel: pickle.loads(pickle.dumps(convjit.Conv(kernel)))(x),
    "conv_transpose2d": convjit.conv_transpose2d,
    "ndimage.convolve": ndimage.convolve,
    "footprint": lambda x, kernel: ndimage.maximum_filter(x, footprint=kernel),
    "signal.convolve": signal.convolve,
    "correlate2d": signal.correlate2d,
}


@pytest.mark.parametrize("function", TAKE_A_KERNEL.values(), ids=TAKE_A_KERNEL)
def test_a_kernel_lies_along_the_dimensions_that_it_names(function):
    x = globe()[0]
    expected = function(x.values, NAMED_KERNEL.values)
    for kernel in NAMED_KERNEL, NAMED_KERNEL.T, NAMED_KERNEL.rename(lat="other"):
        np.testing.assert_allclose(function(x, kernel), expected, 1e-6)
    with pytest.raises(ValueError, match=r"'lon' of \w+ would lie along 'lat'"):
        function(x, NAMED_KERNEL.T.rename(lat="other"))


def test_one_conv_serves_both_orders_of_the_dimensions():
    x, layer = globe()[0], convjit.Conv(NAMED_KERNEL)
    xr.testing.assert_identical(layer(x), layer(x.T).T)
    assert_same(layer(x.values), layer(x).values)


def test_a_named_kernel_chooses_the_axes():
    x, down, across = globe(), NAMED_KERNEL[:, 2], NAMED_KERNEL[1]
    expected = convjit.filter2d(x.values, np.outer(down, across), axes=(1, 2))
    assert_same(convjit.filter2d(x, across * down).values, expected)
    assert_same(convjit.filter2d(x, down * across, axes=("lon", "lat")).values, expected)
    assert_same(convjit.separable_filter(x, [across, down]).values, expected)
    assert_same(ndimage.correlate(x, across * down, mode="mirror").values, expected)
    for call in partial(convjit.filter1d, axes="lon"), ndimage.correlate1d, lambda x, h: signal.upfirdn(h, x):
        with pytest.raises(ValueError, match="would lie along 'lon'"):
            call(x, down)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_named_weights_and_gradients(layout):
    x, w = globe(), NAMED_KERNEL.expand_dims(out=3, time=2)
    if layout == "channels_last":
        x, w = x.transpose(..., "time"), w.transpose(..., "time", "out")
    swapped = w.transpose(*({"lat": "lon", "lon": "lat"}.get(dim, dim) for dim in w.dims))
    y = convjit.conv2d(x, swapped, layout=layout)
    assert_same(y.values, convjit.conv2d(x.values, w.values, layout=layout))
    expected = convjit.conv_grad_weight(x.values, y.values, w.shape, layout=layout)
    assert_same(convjit.conv_grad_weight(x, y.T, w.shape, layout=layout), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: convjit.filter1d(x, [1], axes="height"), ValueError, "height"),
        (lambda x: convjit.conv2d(x[0], [[1]], residual=x[0].rename(lat="lon", lon="y")), ValueError, "along 'lat'"),
        (lambda x: convjit.filter2d(x, x[0].to_dataset()), TypeError, "kernel is a Dataset"),
        (
            lambda x: convjit.conv1d(x[0], x[0].T.rename(lon="i").expand_dims("k")),
            ValueError,
            "'lat' of w would lie along 'lon'",
        ),
        (lambda x: convjit.filter1d(x.to_dataset(), [1], axes="lon"), TypeError, "Dataset.map"),
        (lambda x: convjit.filter1d([x, x], [1]), TypeError, "computed whole"),
        (lambda x: convjit.filter1d([x.data, x.data], [1]), TypeError, "computed whole"),
        (lambda x: convjit.conv_transpose2d(x[0], [[1]]), TypeError, "does not take Dask"),
    ],
)
def test_nothing_lazy_is_computed_whole(call, error, message):
    with nothing_computed(), pytest.raises(error, match=message):
        call(globe().chunk())


SECOND_DEVICE = """
import jax, numpy as np, pytest, convjit
x = jax.device_put(np.ones(6, np.float32), jax.devices()[1])
assert convjit.conv1d(x, [1, 1]).device == x.device
halves = jax.sharding.NamedSharding(jax.make_mesh((2,), ("half",)), jax.sharding.PartitionSpec("half"))
for function in convjit.conv1d, convjit.ndimage.convolve1d:
    for operands in (jax.device_put(x, halves), x), (x, jax.device_put(x, halves)):
        with pytest.raises(TypeError, match="sharded"):
            function(*operands)
"""


def test_a_jax_result_stays_on_the_one_device_of_x():
    run("-c", SECOND_DEVICE, JAX_NUM_CPU_DEVICES=2)


def test_a_prepared_step_takes_labelled_arrays():
    x = xr.DataArray(np.arange(72.0).reshape(8, 9), dims=("lat", "lon"))
    step, out = convjit.prepare(convjit.filter1d, x, [1.0, 2], axes="lon"), x * 0
    assert step(x, out) is out
    np.testing.assert_array_equal(out.data, convjit.filter1d(x.data, [1.0, 2], axes=1))
    with pytest.raises(ValueError, match=r"prepared for \('lat', 'lon'\)"):
        step(x.rename(lat="lon", lon="lat"), out)
