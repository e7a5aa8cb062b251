"""What only a real GPU can show."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convjit
from convjit import dispatch
from convjit.arrays import driver
from convjit.backend.cupy import TENSOR_ENGINES, trial, verdicts
from convjit.backend.gpu import program
from tests.gpu import hardware
from tests.gpu.transfer import to_host
from tests.gpu.variants import TENSOR_LAYERS
from tests.targets import Target

pytestmark = pytest.mark.skipif(not hardware.has_gpu(), reason="needs an NVIDIA GPU")
X, W = (np.random.default_rng(0).integers(-4, 5, shape).astype("f") for shape in ((4, 20, 20, 48), (3, 3, 48, 64)))
OPTIONS = {"padding": "SAME", "padding_mode": "reflect"}


@pytest.fixture(params=hardware.backends())
def backend(request):
    return request.param


@pytest.fixture
def expected():
    return convjit.conv2d(X, W, **OPTIONS, backend="numpy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch with CUDA")
    return torch


def test_host_arrays_come_back_as_host_arrays_from_any_thread(backend, expected):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: convjit.conv2d(X, W, **OPTIONS, backend=backend), range(8)):
            assert type(result) is np.ndarray
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)], ids=min)
def test_an_array_with_only_a_protocol_is_read_in_place(backend, expected, torch, protocol):
    tensor = torch.from_numpy(X).cuda().permute(0, 2, 1, 3).contiguous().permute(0, 2, 1, 3)
    foreign = type(
        "Foreign", (), {name: staticmethod(v) if callable(v := getattr(tensor, name)) else v for name in protocol}
    )
    with ThreadPoolExecutor(1) as thread:  # which has no context yet
        result = thread.submit(convjit.conv2d, foreign(), W, **OPTIONS, backend=backend).result()
    np.testing.assert_array_equal(to_host(result), expected)


def test_dask_chunks_stay_on_the_gpu(expected):
    cupy, da = pytest.importorskip("cupy"), pytest.importorskip("dask.array")
    lazy = convjit.conv2d(da.from_array(cupy.asarray(X), (2, 7, 11, -1), asarray=False), W, **OPTIONS)
    result = lazy.compute()
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(result.get(), expected)


def test_a_call_joins_a_busy_stream_without_waiting(backend, expected, torch):
    x, w = torch.from_numpy(X).cuda(), torch.from_numpy(W).cuda()
    convjit.conv2d(x, w, **OPTIONS, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        convjit.conv2d(x * 2, w, **OPTIONS, backend=backend)  # fills this stream's memory pool
        torch.cuda._sleep(10**9)
        start = time.perf_counter()
        result = convjit.conv2d(x * 2, w, **OPTIONS, backend=backend)
        assert not stream.query(), f"the call waited for {time.perf_counter() - start:.2f} s"
        np.testing.assert_array_equal(result.cpu(), 2 * expected)


def test_a_graph_replays_warm_calls(backend, expected, torch):
    x, w = torch.from_numpy(X).cuda(), torch.from_numpy(W).cuda()
    layer = convjit.Conv(w, **OPTIONS, backend=backend)

    def both():
        return convjit.conv2d(x, w, **OPTIONS, backend=backend) + layer(x)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = both()
    x *= 3
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), 6 * expected)


@pytest.mark.skipif("cupy" not in hardware.backends(), reason="needs CuPy")
@pytest.mark.parametrize("name", [None, *(pytest.param(name, id=f"tensor_cores-{name}") for name in TENSOR_ENGINES)])
def test_a_cupy_graph_of_first_calls_writes_no_other_array(name, expected, tmp_path, monkeypatch):
    """With an empty cache, so that a tensor-core kernel has its trial during the capture."""
    import cupy

    monkeypatch.setenv("CONVJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_KNOWN", {})
    with Target("cupy", name).active(), cupy.cuda.Stream(non_blocking=True) as stream:
        x, w = cupy.asarray(X), cupy.asarray(W)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        result = convjit.conv2d(convjit.pad(x, 0), w, **OPTIONS)
        graph = stream.end_capture()
        dispatch.forget_plans()
        bystanders = [cupy.full(nbytes, 5, "uint8") for nbytes in (X.nbytes, W.nbytes, 2 * W.nbytes)]
        x *= 2
        graph.launch(stream)
        np.testing.assert_array_equal(result.get(), 2 * expected)
        assert all((array == 5).all() for array in bystanders)


@pytest.mark.skipif("cupy" not in hardware.backends(), reason="needs CuPy")
@pytest.mark.parametrize("name", TENSOR_ENGINES)
@pytest.mark.parametrize("number", range(len(TENSOR_LAYERS)))
def test_tensor_cores_pass_their_trial(name, number):
    engine, layer = TENSOR_ENGINES[name], TENSOR_LAYERS[number]
    if isinstance(made := program.design(engine.design, layer), str):
        pytest.skip(made)
    assert driver.call_on(0, trial.fault, engine, layer, made) is None


def test_the_call_after_running_out_of_memory_works(backend, expected, torch):
    x = torch.from_numpy(X).cuda()
    with pytest.raises(torch.OutOfMemoryError):
        convjit.pad(x, 100_000, backend=backend)
    np.testing.assert_array_equal(convjit.conv2d(x, W, **OPTIONS, backend=backend).cpu(), expected)


@pytest.mark.parametrize("shape", [(1, 2**31 + 4099, 1), (70_000, 3_900, 8)], ids=["one axis", "a large batch"])
def test_more_than_two_billion_cells(backend, torch, shape):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.empty(shape, dtype=torch.uint8, device="cuda").random_()
    result = convjit.max_pool1d(x, 2, stride=1, backend=backend)
    assert torch.equal(result, torch.maximum(x[:, :-1], x[:, 1:]))
    del x, result
    torch.cuda.empty_cache()
