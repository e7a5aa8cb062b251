"""Dask arrays give the in-memory result, however they are chunked, from a small and frugal graph."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
import pytest
from dask.core import flatten
from numpy.lib.mixins import NDArrayOperatorsMixin

import convjit
from convjit import dispatch
from convjit.backend.cpu.runtime import threads
from convjit.dask.chunks import split
from convjit.geometry import make_axis, source_index
from tests.cases import MODES, SMALL, make_case
from tests.checks import assert_matches_reference, assert_same
from tests.lazy import nothing_computed
from tests.processes import run

IMAGE = np.random.default_rng(0).integers(0, 100, (24, 30)).astype(np.float32)
KERNEL = np.arange(1, 10, dtype=np.float32).reshape(3, 3)


@pytest.fixture(autouse=True)
def _synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


def random_chunks(rng, size, most_cuts=2):
    """Uneven chunks, which may be empty."""
    cuts = sorted(rng.choices(range(size + 1), k=rng.randint(0, most_cuts)))
    return tuple(stop - start for start, stop in pairwise([0, *cuts, size]))


def computed(lazy):
    """The result, after checking each block against what the lazy array says of it."""
    blocks = dask.get(dict(lazy.dask), list(flatten(lazy.__dask_keys__())))
    for index, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
        assert block.shape == tuple(sizes[number] for sizes, number in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return lazy.compute()


@pytest.mark.parametrize("operation", ["conv", "filter", "separable_filter", "max_pool", "min_pool", "avg_pool", "pad"])
def test_any_call_with_any_chunks(operation, effort):
    space = replace(SMALL, channels=((1, 1, 1), (1, 3, 2), (4, 1, 1), (3, 1, 2), (3, 2, 3)))
    for seed in range(int(50 * effort)):
        rng = random.Random(seed)
        case = make_case(rng.choice, operation, space)
        arguments = case.arguments()
        lazy = {
            name: da.from_array(arguments[name], [random_chunks(rng, size) for size in operand.shape])
            for name, operand in case.operands.items()
            if name == "x" or rng.random() < 0.5
        }
        assert_matches_reference(computed(case.function(**arguments | lazy, backend="numpy")), case, arguments)


@pytest.mark.parametrize("mode", [*MODES, "ignore"])
def test_blocks_read_the_cells_that_the_whole_axis_does(mode, effort):
    def reads(axis):
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        return source_index(axis, starts[:, None] + np.arange(axis.kernel) * axis.dilation)

    rng = random.Random(0)
    for _ in range(int(1000 * effort)):
        size, ceil_mode, window = rng.randint(1, 20), rng.random() < 0.5, [rng.randint(1, 5) for _ in range(3)]
        axis = make_axis(size, *window, (rng.randint(-12, 25), rng.randint(-12, 25)), mode, ceil_mode)
        if axis.outputs < 1:
            continue
        chunks = random_chunks(rng, size, most_cuts=8)
        cells, found = np.split(np.arange(size), np.cumsum(chunks)), []
        for block in split(axis, chunks):
            tile = np.concatenate([cells[piece.chunk][piece.start : piece.stop] for piece in block.slices])
            local = reads(make_axis(len(tile), *window, block.padding, mode, ceil_mode))
            assert len(local) == len(block.outputs), (axis, chunks)
            found.append(np.where(local < 0, local, tile[local.clip(0)]))
        assert np.array_equal(np.concatenate(found), reads(axis)), (axis, chunks)


@pytest.mark.parametrize("mode", MODES)
def test_chunks_smaller_than_the_halo(mode, target):
    call = partial(convjit.conv2d, w=KERNEL, padding="SAME", dilation=3, padding_mode=mode)
    x = IMAGE[:5, :7]
    with target.active():
        assert_same(call(da.from_array(x, (1, 2)), backend=target.backend).compute(), call(x, backend="numpy"))


def test_a_layer_with_a_lazy_residual_under_threads():
    rng = np.random.default_rng(0)
    x, w, bias = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((3, 12, 14, 4), (3, 3, 4, 4), 4))
    layer = convjit.Conv(w, bias, padding="SAME", padding_mode=("replicate", "circular"), activation="relu")
    lazy = layer(da.from_array(x, (2, 5, 6, 3)), residual=da.from_array(x, (1, 12, 4, 1)))
    assert_same(layer(lazy).compute(scheduler="threads"), layer(layer(x, residual=x)))


def test_each_chunk_of_channels_gets_its_own_slopes():
    x, w = -IMAGE.reshape(6, 20, 6), np.ones((1, 1, 2, 9), np.float32)
    call = partial(convjit.conv2d, w=w, groups=3, activation=("prelu", range(9)), backend="numpy")
    assert_same(call(da.from_array(x, (4, 20, 2))).compute(), call(x))


def test_a_masked_x_beside_a_lazy_kernel():
    x = np.ma.masked_less([1.0, -9, -9, 4], 0)
    assert convjit.filter1d(x, da.ones(2), padding="VALID", backend="numpy").compute().tolist() == [2, None, 8]


def test_lists_and_a_lone_lazy_operand():
    expected = convjit.conv1d([1.0, 2, 3], [1, 10], 5)
    assert_same(convjit.conv1d(da.from_array([1.0, 2, 3], 2), [1, 10], 5).compute(), expected)
    assert_same(convjit.conv1d([1.0, 2, 3], da.from_array([1, 10], 1), 5).compute(), expected)


def test_empty_batch():
    result = convjit.conv2d(da.zeros((0, 8, 8, 2), chunks=4), np.ones((3, 3, 2, 5)))
    assert result.shape == computed(result).shape == (0, 6, 6, 5)


def test_later_changes_to_the_arguments_do_not_reach_the_result():
    kernel, stride = KERNEL.copy(), [1, 2]
    lazy = convjit.filter2d(da.from_array(IMAGE, 8), kernel, stride=stride)
    kernel[:], stride[0] = 0, 3
    assert_same(lazy.compute(), convjit.filter2d(IMAGE, KERNEL, stride=(1, 2)))


def test_equal_calls_share_their_tasks_and_others_do_not():
    x = da.from_array(IMAGE, 8)
    results = [
        convjit.filter2d(x, KERNEL),
        convjit.filter2d(x, KERNEL + 1),
        convjit.filter2d(x, KERNEL, flip=True),
        convjit.filter2d(x + 1, KERNEL),
        convjit.max_pool2d(x, 2),
        convjit.avg_pool2d(x, 2),
    ]
    assert len({result.name for result in results}) == len(results)
    assert convjit.filter2d(x, KERNEL.copy()).name == results[0].name


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({"padding": "SAME"}, ((8, 8, 8), (5, 20, 5))),
        ({"padding": "SAME_LOWER"}, ((8, 8, 8), (5, 20, 5))),
        ({"padding": "VALID"}, ((8, 8, 5), (5, 20, 2))),
        ({"padding": "SAME", "stride": 2}, ((4, 4, 4), (3, 10, 2))),
    ],
)
def test_the_result_is_chunked_like_x(options, chunks):
    assert convjit.conv2d(da.from_array(IMAGE, (8, (5, 20, 5))), np.ones((4, 4)), **options).chunks == chunks


def test_channels_stay_apart_between_groups():
    x = da.zeros((8, 8, 12), chunks=(8, 8, 4))
    assert convjit.conv2d(x, np.ones((1, 1, 2, 18)), groups=6).chunks[2] == (6, 6, 6)
    assert convjit.conv2d(x, np.ones((1, 1, 12, 18))).chunks[2] == (18,)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
@pytest.mark.parametrize("shape", [(10**12,), (10**6, 10**6)])
def test_the_graph_grows_with_the_chunks_alone(shape, mode):
    x = da.zeros(shape, chunks=shape[0] // 10, dtype=np.float32)
    with nothing_computed():
        result = convjit.Conv(np.ones((3,) * x.ndim), padding="SAME", padding_mode=mode)(x)
    assert len(result.dask.layers[result.name]) <= 3**x.ndim * x.npartitions


@pytest.mark.parametrize("mode", MODES)
def test_a_task_holds_one_chunk_and_its_halo(mode):
    x = da.from_array(IMAGE, 6).map_blocks(np.copy)
    result = convjit.filter2d(x, KERNEL, padding_mode=mode)
    graph = dict(result.dask)
    for key in flatten(result.__dask_keys__()):
        inputs = dask.get(graph, list(graph[key].dependencies))
        held = sum((array if array.base is None else array.base).size for array in flatten(list(inputs)))
        assert held <= 8 * 8 + KERNEL.size


@pytest.mark.parametrize("mode", MODES)
def test_one_task_cuts_all_the_thin_halos_of_a_chunk(mode):
    image = np.random.default_rng(0).integers(100, size=(900, 800)).astype(float)
    x, kernel = da.from_array(image, (300, 400)), np.arange(15).reshape(3, 5)
    result = convjit.filter2d(x, kernel, padding_mode=mode)
    assert len(result.dask.layers[result.name]) == 2 * x.npartitions
    assert (result.compute() == convjit.filter2d(image, kernel, padding_mode=mode)).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_single_chunk_is_read_in_place_on_one_thread(mode, monkeypatch):
    x, calls = da.from_array(IMAGE, -1).persist(), []

    def execute(operation, operands, options, real=dispatch.execute):
        calls.append((operands[0] is x.dask[x.name, 0, 0], threads.available()))
        return real(operation, operands, options)

    before = threads.available()
    monkeypatch.setattr(dispatch, "execute", execute)
    convjit.filter2d(x, KERNEL, padding_mode=mode).compute()
    assert calls == [(True, 1)]
    assert threads.available() == before


class ForeignArray(NDArrayOperatorsMixin):
    """Like CuPy's arrays, it speaks NumPy's protocols, lacks `np.block` and refuses to become a NumPy array."""

    def __init__(self, cells):
        self.cells = cells
        self.shape, self.dtype, self.ndim, self.size = cells.shape, cells.dtype, cells.ndim, cells.size

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, _types, arguments, options):
        if function is not np.empty_like:
            return NotImplemented
        return ForeignArray(function(self.cells, *arguments[1:], **options))

    def __getitem__(self, index):
        return ForeignArray(self.cells[index])

    def copy(self):
        return ForeignArray(self.cells.copy())

    def __setitem__(self, index, value):
        self.cells[index] = value.cells


def test_chunks_of_another_kind_stay_of_that_kind(monkeypatch):
    def execute(operation, operands, options, real=dispatch.execute):
        return ForeignArray(real(operation, (operands[0].cells, *operands[1:]), options))

    expected = convjit.filter2d(IMAGE, KERNEL, padding_mode="circular")
    monkeypatch.setattr(dispatch, "execute", execute)
    result = convjit.filter2d(da.from_array(ForeignArray(IMAGE), 8, asarray=False), KERNEL, padding_mode="circular")
    assert isinstance(result._meta, ForeignArray)
    rows = dask.get(dict(result.dask), result.__dask_keys__())
    assert_same(np.block([[block.cells for block in row] for row in rows]), expected)


@pytest.mark.parametrize(
    "options",
    [{"padding": "SANE"}, {"padding_mode": "mirror"}, {"dilation": 50}, {"backend": "gpu0"}, {"residual": KERNEL}],
    ids=str,
)
def test_bad_options_fail_at_once_with_the_usual_message(options):
    with pytest.raises(ValueError, match=r"\w") as eager:
        convjit.conv2d(IMAGE, KERNEL, **options)
    with nothing_computed(), pytest.raises(ValueError, match=r"\w") as lazy:
        convjit.conv2d(da.from_array(IMAGE, 8), KERNEL, **options)
    assert str(lazy.value) == str(eager.value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: convjit.conv2d(x, KERNEL, out=np.empty((22, 28), np.float32)), TypeError, "result.store"),
        (lambda x: convjit.conv2d(IMAGE, KERNEL, out=x[2:, 2:]), TypeError, "result.store"),
        (lambda x: convjit.conv2d(x[x[:, 0] > 50], KERNEL), ValueError, "compute_chunk_sizes"),
        (lambda x: convjit.conv2d(da.ma.masked_less(x, 5), KERNEL), TypeError, "masked"),
        (lambda x: convjit.filter1d(da.ma.masked_less(x, 5), [1, -1]), ValueError, "sums to zero"),
        (lambda x: convjit.max_pool2d(x * 1j, 2), TypeError, "complex"),
        (lambda x: convjit.conv_transpose2d(x, KERNEL), TypeError, "conv_transpose2d does not take Dask"),
        (lambda x: convjit.conv_grad_input(x, KERNEL, (26, 32)), TypeError, "conv_grad_input does not take Dask"),
        (lambda x: convjit.conv_grad_weight(x, x[2:, 2:], (3, 3)), TypeError, "conv_grad_weight does not take Dask"),
    ],
)
def test_what_cannot_be_lazy_is_refused_at_once(call, error, message):
    with nothing_computed(), pytest.raises(error, match=message):
        call(da.from_array(IMAGE, 8))


PLANNED = """
import dask.array as da, numpy as np, convjit
x, w = np.arange(60.0).reshape(6, 10), np.arange(9.0).reshape(3, 3)
def call(x):
    blurred = convjit.filter2d(x[1:] + 1, w, backend="numpy")
    return convjit.conv2d(blurred, w, padding="SAME", residual=x[:-1], backend="numpy")[1:] * 2
assert da.array_expr_enabled() and np.array_equal(call(da.from_array(x, 4)).compute(), call(x))
assert convjit.filter1d(da.ones((3, 0)), [1]).compute().shape == (3, 0)
"""


def test_with_query_planning():
    run("-c", PLANNED, DASK_ARRAY__QUERY_PLANNING=True)
