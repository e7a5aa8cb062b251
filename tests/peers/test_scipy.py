"""`convjit.ndimage` and `convjit.signal` give SciPy's values and types for random arguments, and holes astropy's."""

import inspect
import random
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import astropy.convolution
import astropy.units
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
import xarray as xr

import convjit
from convjit import dispatch, ndimage, signal
from tests.lazy import nothing_computed
from tests.targets import TARGETS

MODES = ("reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap")
EXTENSIONS = ("constant", "symmetric", "reflect", "edge", "wrap", "smooth", "line", "antisymmetric", "antireflect")
ALL_TYPES = ("float32", "float64", "uint8", "int16", "uint16", "int32", "int64", "uint64", "complex64", "complex128")
FUNCTIONS = [(module, name) for module in (ndimage, signal) for name in module.__all__]
each_function = pytest.mark.parametrize(
    ("module", "name"), FUNCTIONS, ids=[f"{module.__name__[8:]}.{name}" for module, name in FUNCTIONS]
)


@contextmanager
def on_the_reference():
    """It compiles nothing, so it can afford many cases."""
    dispatch.forget_plans()
    with patch.object(dispatch, "backend_name", lambda *_: "numpy"):
        yield
    dispatch.forget_plans()


def cells(rng, shape, dtype):
    numbers = np.random.default_rng(rng.randrange(2**32))
    if np.dtype(dtype).kind in "biu":
        return numbers.integers(0, 4, shape).astype(dtype)
    real, imaginary = numbers.standard_normal((2, *shape))
    return np.array(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def ndimage_arguments(rng, name, dtypes):
    parameters, selects = inspect.signature(getattr(ndimage, name)).parameters, name.startswith(("min", "max"))
    dtypes = [dtype for dtype in dtypes if not (selects and "complex" in dtype)]
    ndim = rng.choice((1, 2, 2, 3, 4))
    x = cells(rng, [rng.randint(3, 7) for _ in range(ndim)], rng.choice(dtypes))
    x *= rng.choice((1, 50))
    drawn = {"mode": rng.choice(MODES), "cval": rng.choice((0, 2, -1.5))}
    has_kernel = name in ("correlate", "convolve") or ("footprint" in parameters and rng.random() < 0.5)
    count = ndim
    if "axis" in parameters:
        drawn["axis"] = rng.randrange(-ndim, ndim)
    elif rng.random() < 0.5 or (has_kernel and ndim > 3):
        count = rng.randint(1, min(ndim, 3))
        drawn["axes"] = tuple(axis - ndim * rng.randint(0, 1) for axis in rng.sample(range(ndim), count))

    def each(draw, count=count):
        return draw() if name.endswith("1d") or rng.random() < 0.4 else [draw() for _ in range(count)]

    sizes = [rng.randint(1, 5) for _ in range(1 if name.endswith("1d") else count)]
    origins = [rng.randint(-(size // 2), (size - 1) // 2) for size in sizes]
    if "weights" in parameters:
        drawn["weights"] = cells(rng, sizes, rng.choice(dtypes))
    elif has_kernel:
        drawn["footprint"] = cells(rng, sizes, "uint8") > 1
        drawn["footprint"].flat[0] = True
        drawn["cval"] = abs(int(drawn["cval"]))  # here alone, SciPy wraps it into an integer input's type
    elif "size" in parameters:
        drawn["size"] = sizes[0] if name.endswith("1d") else sizes
    if "origin" in parameters and (not has_kernel or "axes" not in drawn):
        drawn["origin"] = origins[0] if name.endswith("1d") else origins
    if not has_kernel:
        drawn["mode"] = each(lambda: rng.choice(MODES))
    if "sigma" in parameters:
        drawn["sigma"] = each(lambda: rng.choice((0.4, 1, 1.7)), ndim if "magnitude" in name else count)
        drawn |= rng.choice(({}, {"truncate": 2.5}, {"radius": 3}))
    if "order" in parameters:
        drawn["order"] = each(lambda: rng.choice((0, 0, 1, 2, 3)))
    if x.dtype.kind != "c" and drawn.get("weights", x).dtype.kind != "c":
        drawn["output"] = rng.choice((None, None, *(dtype for dtype in dtypes if "complex" not in dtype)))
    return x, drawn


def signal_arguments(rng, name, dtypes):
    ndim = 2 if name.endswith("2d") else rng.choice((1, 1, 2, 3))
    shapes = [[rng.choice((1, 2, 3, 4, 7)) for _ in range(ndim)] for _ in range(2)]
    drawn = {"mode": rng.choice(("full", "same", "valid"))}
    if name == "upfirdn":
        drawn = {
            "up": rng.choice((1, 1, 2, 3, 6, 40)),
            "down": rng.choice((1, 2, 3, 4, 37)),
            "axis": rng.randrange(ndim),
        }
        shapes[0][drawn["axis"]] = rng.randint(12, 60)
        drawn |= {"mode": rng.choice(EXTENSIONS), "cval": rng.choice((0, 1.5))}
        h = cells(rng, [rng.randint(1, 11 * drawn["up"])], rng.choice(dtypes))
        return cells(rng, shapes[0], rng.choice(dtypes)), drawn | {"h": h}
    if drawn["mode"] == "valid":
        shapes = rng.sample([np.maximum(*shapes), np.minimum(*shapes)], 2)
    if name.endswith("2d"):
        drawn |= {"boundary": rng.choice(("fill", "fill", "wrap", "symm")), "fillvalue": rng.choice((0, 2))}
    elif name in ("convolve", "correlate"):
        drawn["method"] = rng.choice(("auto", "fft"))
    elif rng.random() < 0.7:
        drawn["axes"] = rng.sample(range(ndim), rng.randint(1, ndim))
        for axis in set(range(ndim)) - set(drawn["axes"]):
            shapes[0][axis], shapes[1][axis] = rng.choice(((3, 3), (3, 3), (1, 4), (4, 1)))
    first, second = (cells(rng, shape, rng.choice([dtype for dtype in dtypes if dtype != "uint8"])) for shape in shapes)
    return first, drawn | {"in2": second}


def draws(module, name, count, dtypes=ALL_TYPES):
    """An array, and the other arguments of the function."""
    for seed in range(int(count)):
        yield (ndimage_arguments if module is ndimage else signal_arguments)(
            random.Random(f"{name} {seed}"), name, dtypes
        )


def call(module, name, x, arguments):
    return getattr(module, name)(x=x, **arguments) if name == "upfirdn" else getattr(module, name)(x, **arguments)


def assert_as_scipy(result, module, name, x, arguments):
    """An integer result of `ndimage` is SciPy's floating one, rounded and saturated."""
    expected = call(scipy.ndimage if module is ndimage else scipy.signal, name, x, arguments)
    message = f"{x.dtype} {x.shape} {arguments}"
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), message
    given = [x, expected, *(value for value in arguments.values() if isinstance(value, np.ndarray))]
    short = any(array.dtype.itemsize <= 4 or array.dtype == "complex64" for array in given)
    slack = 0
    if module is ndimage and expected.dtype.kind in "iu":
        limits, slack = np.iinfo(expected.dtype), 0.5
        expected = call(scipy.ndimage, name, x, arguments | {"output": float}).clip(limits.min, limits.max)
    scale = max(abs(expected).max(), abs(x).max(), 2) * (30 if "magnitude" in name and x.dtype.kind == "c" else 1)
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=slack + scale * (1e-5 if short else 1e-12), err_msg=message
    )


@each_function
def test_the_signature_is_scipys(module, name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(each, name)).parameters.values()
            if p.name != "kwargs"
        ]
        for each in (module, scipy.ndimage if module is ndimage else scipy.signal)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.filterwarnings("ignore:invalid value")
@each_function
def test_random_arguments(module, name, effort):
    with on_the_reference():
        for x, arguments in draws(module, name, 60 * effort):
            assert_as_scipy(call(module, name, x, arguments), module, name, x, arguments)


@pytest.mark.filterwarnings("ignore:invalid value")
@each_function
def test_random_arguments_on_the_cpu(module, name, effort):
    for x, arguments in draws(module, name, 3 * effort, ALL_TYPES if effort > 1 else ("float32", "uint16")):
        assert_as_scipy(call(module, name, x, arguments), module, name, x, arguments)


KINDS = {
    "dask": (lambda x: da.from_array(x, 3), da.Array),
    "xarray": (lambda x: xr.DataArray(x).chunk(4), xr.DataArray),
    "tensor": (torch.tensor, torch.Tensor),
    "list": (np.ndarray.tolist, np.ndarray),
}


@pytest.mark.parametrize("kind", KINDS)
@each_function
def test_other_kinds_of_array(module, name, kind, effort):
    convert, result_kind = KINDS[kind]
    with on_the_reference():
        for x, arguments in draws(module, name, 4 * effort, ("float64", "float64", "int64", "complex128")):
            with nothing_computed():
                result = call(module, name, convert(x), arguments)
            assert isinstance(result, result_kind)
            assert_as_scipy(
                result.numpy(force=True) if kind == "tensor" else np.asarray(result), module, name, x, arguments
            )


IMAGE = np.random.default_rng(0).random((5, 6), np.float32)
CALLS = {
    "box": lambda nd, _, x: nd.uniform_filter(x, 2, mode="constant", cval=1),
    "footprint": lambda nd, _, x: nd.minimum_filter(x, footprint=[[0, 1], [1, 1]], mode="wrap"),
    "magnitude": lambda nd, _, x: nd.gaussian_gradient_magnitude(x, 0.3),
    "output": lambda nd, _, x: nd.laplace(x, output=nd.sobel(x)),
    "swapped": lambda _, sg, x: sg.convolve(x, np.tile(IMAGE, (1, 2)), "valid"),
    "resampled": lambda _, sg, x: sg.upfirdn(IMAGE[0, :3], x, 3, 2, axis=1),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("target", [target for target in TARGETS if target.kind and not target.kernel], ids=str)
def test_on_a_gpu(target, name):
    with target.active(), patch.object(dispatch, "backend_name", lambda *_: target.backend):
        result = target.call(lambda x: CALLS[name](ndimage, signal, x), IMAGE)
    np.testing.assert_allclose(result, CALLS[name](scipy.ndimage, scipy.signal, IMAGE), atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["box", "magnitude", "swapped", "resampled"])
def test_jax_arrays(name):
    with on_the_reference():
        result = CALLS[name](ndimage, signal, jnp.asarray(IMAGE))
    assert isinstance(result, jnp.ndarray)
    np.testing.assert_allclose(result, CALLS[name](scipy.ndimage, scipy.signal, IMAGE), atol=1e-5, strict=True)


def test_named_axes_and_a_mask():
    x = xr.DataArray(IMAGE, dims=("lat", "lon"), coords={"lon": np.arange(6)})
    xr.testing.assert_identical(ndimage.sobel(x, "lon"), x.copy(data=ndimage.sobel(IMAGE, 1)))
    xr.testing.assert_identical(
        ndimage.uniform_filter(x, axes=["lat"]), x.copy(data=ndimage.uniform_filter1d(IMAGE, 3, 0))
    )
    holed = np.ma.masked_less([[1.0, -9, -9, -9, 4]], 0)
    assert ndimage.maximum_filter(holed, 3).tolist() == [[1, 1, None, 4, 4]]
    assert ndimage.gaussian_filter(holed, 1, radius=1).round(9).tolist() == [[1, 1, None, 4, 4]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **options: ndimage.convolve(x, np.arange(6.0).reshape(2, 3), origin=(0, 1), **options),
        lambda x, **options: ndimage.maximum_filter(x, footprint=[[1, 1, 0], [0, 0, 1]], **options),
        lambda x, **options: ndimage.gaussian_laplace(x, (0.5, 1), **options),
    ],
    ids=["kernel", "footprint", "sigma"],
)
def test_names_mean_the_same_however_the_dimensions_lie(call):
    x, axes = xr.DataArray(IMAGE.astype(float), dims=("lat", "lon")), ("lat", "lon")
    output = np.empty(x.T.shape)
    with on_the_reference():
        expected = x.copy(data=call(x.data)).T
        xr.testing.assert_allclose(call(x.T, axes=axes), expected)
        xr.testing.assert_allclose(call(x.T.chunk(), axes=axes).compute(scheduler="sync"), expected)
        call(x.T, axes=axes, output=output)
    np.testing.assert_allclose(output, expected)


def test_gradients():
    x = torch.tensor(IMAGE, dtype=torch.float64, requires_grad=True)
    with on_the_reference():
        assert torch.autograd.gradcheck(lambda x: signal.convolve(ndimage.gaussian_filter(x, 0.5), x[:2, :2]), x)
        for box_filter in ndimage.uniform_filter, ndimage.minimum_filter, ndimage.maximum_filter:
            distinct = torch.arange(20.0, dtype=torch.float64).sin().reshape(4, 5).requires_grad_()
            assert torch.autograd.gradcheck(partial(box_filter, size=(2, 3)), distinct)
    for call in partial(ndimage.gaussian_laplace, sigma=1), lambda x: convjit.avg_pool2d(x, 2, nan_policy="omit"):
        with pytest.raises(TypeError, match="has no gradient"):
            call(x)


@pytest.mark.parametrize("dtype", ["float32", ">f4", "bool", "uint64"])
def test_output_may_be_the_input(dtype):
    x = (IMAGE * 3).astype(int).astype(dtype)
    expected = scipy.ndimage.minimum_filter(x, 2)
    assert ndimage.minimum_filter(x, 2, output=x) is x
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_inputs_with_no_axis_or_no_cell(shape):
    x = np.full(shape, 2.0)
    for name, arguments in ("gaussian_filter", [1]), ("maximum_filter", [3]), ("laplace", []):
        result, expected = (getattr(module, name)(x, *arguments) for module in (ndimage, scipy.ndimage))
        np.testing.assert_array_equal(result, expected, strict=True)


def test_the_ends_of_the_integer_types():
    assert signal.convolve(np.uint64([2**62 + 5]), np.uint64([3])).tolist() == [3 * 2**62 + 15]
    assert signal.convolve(np.uint64([2**63]), [1.0]).tolist() == [2**63]
    assert signal.convolve(np.int8([100, -100]), np.int8([2])).tolist() == [127, -128]
    assert ndimage.sobel(np.uint8([0, 0, 200, 0]), mode="wrap").tolist() == [0, 200, 0, 0]


def test_an_empty_block_of_a_stream():
    np.testing.assert_array_equal(signal.upfirdn([1, 2, 3], [], 2), scipy.signal.upfirdn([1, 2, 3], [], 2), strict=True)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_inside_torch_compile():
    def smooth(x):
        return signal.convolve(ndimage.gaussian_filter(x + 1, 1.0), x[:2, :2], "same")

    x = torch.tensor(IMAGE)
    torch.testing.assert_close(torch.compile(smooth, backend="eager")(x), smooth(x))


def test_a_nan_spreads_no_further_in_upfirdn():
    x, h = np.r_[np.ones(40), np.nan, np.ones(40)], np.arange(1.0, 61)
    np.testing.assert_allclose(signal.upfirdn(h, x, 20, 19), scipy.signal.upfirdn(h, x, 20, 19))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ndimage.convolve(np.ones((2,) * 4), np.ones((2,) * 4)), ValueError, "at most three"),
        (lambda: signal.convolve(np.ones((2,) * 4), np.ones((2,) * 4)), ValueError, "at most three"),
        (lambda: ndimage.uniform_filter(IMAGE, mode="symmetric"), RuntimeError, "'reflect', 'constant'"),
        (lambda: ndimage.uniform_filter(IMAGE, (3, 3, 3)), RuntimeError, "length equal to input rank"),
        (lambda: ndimage.uniform_filter(IMAGE, 3, origin=2), ValueError, "takes -1 to 1"),
        (lambda: ndimage.sobel(IMAGE, output=np.empty(3)), RuntimeError, "output shape"),
        (lambda: ndimage.sobel(np.ones(3), output=range(3)), TypeError, "an array or a type"),
        (lambda: ndimage.sobel(np.ones(3), output=[0, 0, 0]), TypeError, "an array or a type"),
        (lambda: ndimage.sobel(IMAGE, "lat"), TypeError, "DataArray"),
        (lambda: ndimage.uniform_filter(IMAGE, None), TypeError, "size must be a real number"),
        (lambda: ndimage.gaussian_filter(IMAGE, (1, np.nan)), ValueError, "sigma must be finite"),
        (lambda: ndimage.gaussian_filter1d(IMAGE, 0), ZeroDivisionError, "sigma must not be 0"),
        (lambda: ndimage.gaussian_laplace(IMAGE, 1, truncate="4"), TypeError, "truncate must be a real number"),
        (lambda: ndimage.sobel(da.ones(3), output=np.empty(3)), TypeError, "result.store"),
        (lambda: ndimage.sobel(np.ma.array(IMAGE)), TypeError, "mask would be lost"),
        (lambda: signal.convolve(np.ma.array(IMAGE), IMAGE), TypeError, "mask would be lost"),
        (lambda: ndimage.gaussian_filter(IMAGE * astropy.units.m, 1), TypeError, "unit would be lost"),
        (lambda: ndimage.gaussian_filter(IMAGE, 1 * astropy.units.m), TypeError, "unit would be lost"),
    ],
)
def test_what_cannot_be_done_says_so(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("ignore:nan_treatment")
@pytest.mark.parametrize(("boundary", "mode"), [("fill", "constant"), ("extend", "replicate"), ("wrap", "circular")])
def test_holes_are_filled_as_astropy_fills_them(boundary, mode, effort):
    for seed in range(int(8 * effort)):
        rng = np.random.default_rng(seed)
        x, kernel = rng.random(rng.integers(12, 40, 2)), rng.random(2 * rng.integers(1, 5, 2) + 1)
        holes = rng.random(x.shape) < 0.3
        holes[2:11, 2:11] = True
        x = np.ma.array(x, mask=holes) if seed % 2 else np.where(holes, np.nan, x)
        fill = rng.choice([0, 2.5, np.nan]) if boundary == "fill" else 0
        expected = astropy.convolution.convolve(x, kernel, boundary, fill, normalize_kernel=False)
        result = convjit.filter2d(x, kernel, flip=True, padding_mode=mode, padding_value=fill, nan_policy="omit")
        np.testing.assert_allclose(np.ma.filled(result, np.nan), expected, rtol=1e-12)
