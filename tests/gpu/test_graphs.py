"""Recording calls in CUDA graphs, on the emulator."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest

import convjit
from convjit import dispatch
from convjit.arrays import driver, graphs
from tests.gpu.emulator import DRIVER, fake_cupy
from tests.gpu.transfer import to_host
from tests.gpu.watching import STREAM, Foreign, OnItsOwnStream, W, X, upload

SAME = {"padding": "SAME", "padding_mode": "reflect"}

# Each needs memory that its caller never sees.
CALLS = {
    "packed weights": lambda x, w, **options: convjit.conv2d(x, w, **options),
    "partial sums": lambda x, w, **options: convjit.conv_grad_weight(x, x, (3, 3, 48, 48), **SAME, **options),
    "a temporary": lambda x, w, **options: convjit.conv_grad_input(x, w, x.shape, **SAME, **options),
    "a dropped result": lambda x, w, **options: convjit.pad(convjit.pad(x, 1, **options), 1, **options),
    "a dropped layer": lambda x, w, **options: convjit.Conv(W, **options)(x),
}


@contextmanager
def recording():
    """Yields a list, which then gets the graph."""
    DRIVER.begin_capture(STREAM)
    yield (recorded := [])
    recorded.append(DRIVER.end_capture(STREAM))


def overwrite(array, values):
    driver.copy_to_device(array.data.ptr, values.ctypes.data, values.nbytes, STREAM)


@pytest.mark.parametrize("first_call", [False, True], ids=["warm", "first call"])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_is_right_and_writes_no_other_array(log, name, first_call):
    dtype = "float16" if name == "a temporary" else "float32"
    cells, weights = X.astype(dtype), W[..., :48].astype(dtype)
    x, w = upload(cells), upload(weights)
    if not first_call:
        CALLS[name](x, w)
    with recording() as recorded:
        result = CALLS[name](x, w)
    dispatch.forget_plans()
    gc.collect()
    sizes = [event[1] for event in log if event[0] == "allocate"]
    bystanders = [upload(np.full(nbytes, 5, np.uint8)) for nbytes in sizes * 2]
    overwrite(x, 2 * cells)
    recorded[0].launch()
    assert all((to_host(array) == 5).all() for array in bystanders)
    np.testing.assert_array_equal(to_host(result), CALLS[name](2 * cells, weights, backend="numpy"))


def test_a_graph_keeps_a_layers_packed_weights(log):
    x, layer = upload(X), convjit.Conv(W)
    layer(x)
    log.clear()
    with recording() as recorded:
        result = layer(x)
    assert ("pack", STREAM) not in log
    del layer
    assert not [event for event in log if event[0] == "free"]
    recorded[0].launch()
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(X, W, backend="numpy"))


def test_a_graph_reuses_its_memory_and_lets_it_go_at_its_end(log):
    x, w = upload(X), upload(W)
    convjit.conv2d(x, w)
    graphs.forget_ended()
    before = set(DRIVER.allocations)
    with recording() as recorded:
        for _ in range(5):
            convjit.conv2d(x, w)
    graphs.forget_ended()
    assert len(set(DRIVER.allocations) - before) == 2  # one result and one scratch
    recorded.clear()
    graphs.forget_ended()
    assert set(DRIVER.allocations) <= before


def test_freeing_and_other_streams_calls_leave_a_capture_whole(log):
    convjit.conv2d(X, W, backend="cuda")
    x = upload(X)
    convjit.pad(x, 1)
    with recording():
        dispatch.forget_plans()
        convjit.pad(X, 2, backend="cuda")
    assert "free" in [event[0] for event in log]


@pytest.mark.parametrize("kind", [OnItsOwnStream, Foreign])
def test_an_operand_of_an_idle_stream_is_not_drawn_into_the_capture(log, kind):
    x, w = upload(X), kind(W, 9)
    with recording() as recorded:
        result = convjit.conv2d(x, w)
    recorded[0].launch()
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(X, W, backend="numpy"))


def test_what_needs_the_host_is_refused_and_leaves_the_capture_whole(log):
    x, w = upload(X), upload(W)
    with recording() as recorded:
        with pytest.raises(ValueError, match="copy from the host"):
            convjit.conv2d(x, W)
        for call in lambda: convjit.Conv(w), lambda: convjit.conv2d(x, w, backend="numpy"):
            with pytest.raises(ValueError, match="reads GPU memory on the host"):
                call()
    assert not recorded[0].work


def test_the_stand_ins_refuse_an_allocation_during_a_capture(log):
    DRIVER.begin_capture(STREAM)
    with pytest.raises(RuntimeError, match="CAPTURE_UNSUPPORTED"):
        fake_cupy.cuda.alloc(12345)
    with pytest.raises(AssertionError, match="spoilt"):
        DRIVER.end_capture(STREAM)
