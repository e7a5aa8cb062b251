"""Calls through the real GPU libraries, over the stub. Run it as a program: it fails if one of them does."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import convjit
from convjit.arrays import driver, graphs
from tests.gpu import stub

X, W = (1, 8, 8, 3), (3, 3, 3, 4)


@contextmanager
def recording(stream):
    """A capture, whose memory must be kept exactly until its graph is destroyed."""
    api = driver.api()
    api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    yield
    _, graph = api.cuStreamEndCapture(stream)
    graphs.forget_ended()
    assert graphs._GRAPHS
    api.cuGraphDestroy(graph)
    graphs.forget_ended()
    assert not graphs._GRAPHS


def cupy_arrays(counter):
    import cupy

    x, w = cupy.empty(X, "f"), cupy.empty(W, "f")
    with cupy.cuda.Stream(non_blocking=True) as stream, recording(stream.ptr):
        result = convjit.conv2d(x, w)
    assert (type(result), result.shape, counter("launches")) == (cupy.ndarray, (1, 6, 6, 4), 1)

    foreign = SimpleNamespace(__cuda_array_interface__={**x.__cuda_array_interface__, "stream": stream.ptr})
    with ThreadPoolExecutor(1) as thread:
        assert type(thread.submit(convjit.conv2d, foreign, w).result()) is cupy.ndarray
    with cupy.cuda.Stream(non_blocking=True) as other, recording(other.ptr):
        assert type(convjit.conv2d(foreign, w)) is cupy.ndarray
    assert len(driver.identity()[0]) == 16


def numba_arrays(counter):
    from numba import cuda

    stream = cuda.stream()
    x, w = (cuda.device_array(shape, "f", stream=stream) for shape in (X, W))
    for backend in "cupy", "numba-cuda":
        convjit.conv2d(x, w, backend=backend)
        allocations, launches = counter("allocations"), counter("launches")
        part = convjit.conv2d(x, w, backend=backend)[0]
        assert (counter("allocations"), counter("launches"), part.stream) == (allocations, launches + 1, stream)
        with recording(int(stream)):
            assert type(convjit.conv2d(x, w, backend=backend)) is type(x)
        other = convjit.conv2d(x, w, backend=backend)
        assert other.device_ctypes_pointer.value != part.device_ctypes_pointer.value, "a view must keep its memory"
        del part, other


if __name__ == "__main__":
    library = stub.install()
    for check in cupy_arrays, numba_arrays:
        check(lambda name: ctypes.c_long.in_dll(library, name).value)
