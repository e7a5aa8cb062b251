"""What a call asks of the driver: streams, waits, devices, memory and graphs. These always run on the emulator."""

import sys
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import convjit
from convjit import dispatch
from convjit.api import kinds
from convjit.arrays import driver, libraries, pool
from convjit.arrays.libraries import foreign_reader
from convjit.backend import cupy, numba_cuda
from convjit.backend.cupy import runtime
from convjit.backend.gpu import arguments
from tests.gpu import hardware
from tests.gpu.emulator import DRIVER, fake_cupy
from tests.gpu.emulator.fake_driver import ENUMS
from tests.gpu.transfer import to_host
from tests.gpu.watching import STREAM, Foreign, OnItsOwnStream, W, X, upload, warm
from tests.processes import run


def test_a_warm_call_only_launches_on_the_callers_stream(log):
    x, w = upload(X), upload(W)
    result, asked = warm(log, lambda: convjit.conv2d(x, w))
    assert asked == [("pack", STREAM), ("wgmma", STREAM)]
    assert type(result) is type(x)
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(X, W, backend="numpy"))


def test_a_first_call_never_waits_for_the_callers_stream(log):
    convjit.conv2d(upload(X), W, padding="SAME", padding_mode="reflect")
    assert ("synchronize", STREAM) not in log


def test_a_repeated_call_skips_the_dispatcher_but_none_of_its_checks(log):
    x, w, layer = upload(X), upload(W), convjit.Conv(W, np.arange(64), padding=1)
    out = convjit.conv2d(x, w)
    calls = partial(convjit.conv2d, x, w), partial(convjit.conv2d, x, w, out=out), partial(layer, x)
    expected = [to_host(call()) for call in (*calls, *calls)]
    with patch.object(dispatch, "execute", side_effect=AssertionError):
        for call, result in zip(calls, expected, strict=False):
            np.testing.assert_array_equal(to_host(call()), result)
    with pytest.raises(ValueError, match="out overlaps x"):
        convjit.conv2d(x, w, out=replace(out, data=x.data + 64))
    with pytest.raises(ValueError, match="x is not aligned"):
        convjit.conv2d(replace(x, data=x.data + 2), w)
    with pytest.raises(ValueError, match="w is on GPU 1"):
        convjit.conv2d(x, upload(W, 1))
    with pytest.raises(TypeError, match="stride"):
        convjit.conv2d(x, w, stride=1.5)
    assert convjit.conv2d(replace(x, shape=(1, 11, 12, 48)), w).shape == (1, 9, 10, 64)


def test_a_host_array_can_be_put_beside_a_gpu_one(log):
    moved = kinds.beside(W[..., ::2], upload(X))
    assert type(moved) is fake_cupy.ndarray
    np.testing.assert_array_equal(to_host(moved), W[..., ::2])


def test_a_tiny_call_is_one_launch(log):
    x, w = upload(X[:1, :5, :5, :3]), upload(W[:, :, :3, :7])
    assert warm(log, lambda: convjit.conv2d(x, w))[1] == [("general", STREAM)]


def test_conv_uploads_and_packs_once_for_all_sizes(log):
    layer, larger = convjit.Conv(upload(W), np.ones(64)), upload(X.repeat(2, axis=1))
    x = upload(X)
    assert warm(log, lambda: layer(x))[1] == [("wgmma", STREAM)]
    compiled = runtime.load.cache_info().misses
    result = to_host(layer(larger))
    assert ("pack", STREAM) not in log
    assert runtime.load.cache_info().misses == compiled
    np.testing.assert_array_equal(result, convjit.conv2d(X.repeat(2, axis=1), W, np.ones(64), backend="numpy"))


def test_an_operand_on_another_stream_is_ordered_before_and_after(log):
    x, w = upload(X), OnItsOwnStream(W, 9)
    _, asked = warm(log, lambda: convjit.conv2d(x, w))
    assert asked == [
        ("record", 9),
        ("wait", STREAM),
        ("pack", STREAM),
        ("wgmma", STREAM),
        ("record", STREAM),
        ("wait", 9),
    ]


def test_a_foreign_array_is_kept_until_its_call_has_run(log):
    w = upload(W)

    def call():
        convjit.conv2d(x := Foreign(X, STREAM), w)
        return weakref.ref(x)

    with patch.object(driver, "_HELD", deque()):
        with patch.object(DRIVER, "busy", True):
            first, _ = call(), call()
            assert first() is not None
        call()
        assert first() is None
    assert ("synchronize", STREAM) not in log


def test_a_foreign_array_from_another_stream_is_read_in_a_new_thread(log):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(convjit.conv2d, Foreign(X, stream=9), W).result()
    assert ("record", 9) in log
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(X, W, backend="numpy"))


def test_a_broken_reader_of_foreign_arrays_is_reported_and_spoils_nothing_else(log):
    with patch.dict(sys.modules, {"cuda.core.utils": None}), patch.object(libraries, "foreign_reader", foreign_reader):
        assert "cuda-core[cu13]" in convjit.backends()["cupy"].detail
        with pytest.raises(convjit.BackendUnavailableError, match=r"only DLPack.*cuda-core\[cu13\]"):
            convjit.conv2d(Foreign(X, STREAM), W)
        assert convjit.conv2d(upload(X), W).shape == (2, 10, 10, 64)


def test_a_warm_call_on_host_arrays_allocates_nothing(log):
    _, asked = warm(log, lambda: convjit.conv2d(X, W, backend="cuda"))
    assert not {event[0] for event in asked} & {"allocate", "free"}


def test_the_pool_is_bounded_keeps_streams_apart_and_gives_way(log):
    small = pool.Pool(most_spares=3, most_bytes=1000)
    pointer = small.take(100, STREAM).pointer
    assert small.take(100, 9).pointer != pointer
    assert small.take(100, STREAM).pointer == pointer
    small.take(950, STREAM)
    assert [event for event in log if event[0] == "free"] == [("free", 100)] * 2
    pool.SHARED.take(300, STREAM)
    with patch.object(DRIVER, "room", 0), pytest.raises(MemoryError):
        pool.allocate(1)
    assert log[-1] == ("free", 300)


def test_the_stand_in_has_the_drivers_own_names_and_numbers():
    real = pytest.importorskip("cuda.bindings.driver")
    for name, members in ENUMS.items():
        assert [*members] == [getattr(getattr(real, name), member.name) for member in members]
    assert all(hasattr(real, name) for name in dir(DRIVER) if name.startswith("cu"))


def test_a_plan_that_leaves_the_cache_frees_its_tables(log):
    x, w = upload(X), upload(W)
    convjit.conv2d(x, w, padding=0)  # fills CuPy's pool
    before = set(DRIVER.allocations)
    convjit.conv2d(x, w)
    assert len(set(DRIVER.allocations) - before) == 1
    dispatch.forget_plans()
    assert set(DRIVER.allocations) <= before


def test_work_runs_on_the_device_of_x_and_leaves_the_current_one(log):
    x, w = upload(X, 1), upload(W, 1)
    convjit.conv2d(upload(X), upload(W))
    assert convjit.conv2d(x, w).data.device_id == 1
    assert driver.current_device() == 0
    with pytest.raises(ValueError, match="w is on GPU 0, but x is on GPU 1"):
        convjit.conv2d(x, upload(W))
    with pytest.raises(ValueError, match="out is on the host, but the result is on GPU 1"):
        convjit.conv2d(x, w, out=np.empty((2, 10, 10, 64), "f"))


def test_running_out_of_memory_is_an_error_that_the_next_call_survives(log):
    with patch.object(DRIVER, "room", X.nbytes), pytest.raises(MemoryError, match="GPU has no room"):
        convjit.conv2d(X, W, backend="cuda")
    np.testing.assert_array_equal(convjit.conv2d(X, W, backend="cuda"), convjit.conv2d(X, W, backend="numpy"))


def test_a_host_back_end_takes_gpu_arrays_and_a_host_x_takes_gpu_weights(log):
    expected, memory = convjit.conv2d(X, W, backend="numpy"), upload(np.full((2, 10, 10, 128), 5, "f"))
    out = fake_cupy.ndarray(expected.shape, memory.dtype, memory.data, (*memory.strides[:3], 8))
    assert convjit.conv2d(upload(X), W, out=out, backend="numpy") is out
    np.testing.assert_array_equal(to_host(memory)[..., ::2], expected)
    assert (to_host(memory)[..., 1::2] == 5).all()
    np.testing.assert_array_equal(convjit.conv2d(X, upload(W), backend="numpy"), expected)


def test_overlap_and_misalignment_on_the_gpu_are_refused(log):
    x = upload(np.ones(8, "f"))
    with pytest.raises(ValueError, match="out overlaps x"):
        convjit.conv1d(x, [1, 1], padding="SAME", out=x)
    with pytest.raises(ValueError, match="x is not aligned"):
        convjit.conv1d(fake_cupy.ndarray((4,), x.dtype, x.data + 2, (4,)), [1, 1])


def test_offsets_and_positions_past_32_bits(log):
    """Three rows that lie 2 GiB apart, each one cell repeated 2**33 times."""
    memory = fake_cupy.cuda.alloc(2**32 + 1)
    for row in range(3):
        driver.copy_to_device(
            memory.ptr + row * 2**31, (cell := np.array([row + 1], np.uint8)).ctypes.data, cell.size, 0
        )
    x = fake_cupy.ndarray((3, 2**33), np.dtype("uint8"), memory, (2**31, 0))
    result = convjit.conv2d(x, np.ones((3, 2), np.uint8), stride=(1, 2**26), padding=[0, (1, 1)])
    assert to_host(result).tolist() == [[6, *[12] * 127, 6]]


@pytest.mark.parametrize("value", [1, 2, 3, 7, 56, 641, 2**16 + 1, 2**30 - 1])
def test_a_divisor_divides_up_to_the_limit(value):
    divisor = arguments.divisor(value)
    assert divisor["magic"] < 2**32
    for number in 0, value - 1, value, 2**31 - 1, 2**31 // value * value - 1:
        assert number * divisor["magic"] >> divisor["shift"] == number // value


@pytest.mark.skipif(hardware.has_gpu(), reason="there is a GPU")
@pytest.mark.parametrize(("backend", "extra"), [("cuda", "cuda"), ("cupy", "cuda"), ("numba-cuda", "numba-cuda")])
def test_without_a_gpu_the_error_has_the_install_command(backend, extra):
    with pytest.raises(convjit.BackendUnavailableError, match=rf'pip install "\.\[{extra}13\]"` in convjit'):
        convjit.conv2d(X, W, backend=backend)


def test_a_broken_back_end_leaves_cuda_the_other(log):
    with patch.object(numba_cuda, "_check_packages"), patch.object(cupy, "_check_packages", side_effect=OSError("no")):
        assert "back end: numba-cuda" in convjit.explain(X, W, backend="cuda")
        with pytest.raises(convjit.BackendUnavailableError, match=r"missing or broken \(no\)"):
            convjit.conv2d(X, W, backend="cupy")


def test_importing_convjit_imports_no_gpu_library():
    imported = run("-c", "import convjit, sys; print(*sys.modules)").split()
    assert "convjit" in imported
    assert {"cupy", "numba.cuda", "cuda.bindings"}.isdisjoint(imported)
