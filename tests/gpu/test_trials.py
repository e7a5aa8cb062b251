"""The known-answer check of the tensor-core kernels, on the emulator and made small."""

import ctypes
from copy import copy
from unittest.mock import patch

import numpy as np
import pytest

import convjit
from convjit import dispatch
from convjit.backend import cupy
from convjit.backend.cupy import runtime, trial, verdicts
from convjit.backend.gpu import arguments, program, queueing
from tests.gpu.emulator import DRIVER, native
from tests.gpu.emulator.fake_driver import H100
from tests.gpu.transfer import to_host
from tests.gpu.variants import TENSOR_LAYERS, conv
from tests.gpu.watching import STREAM, W, X, upload

pytestmark = pytest.mark.usefixtures("_new_card")
FULL_SIZE = {name: getattr(trial, name) for name in ("TERMS", "LEAST_CHUNKS", "WAVES")}
CELLS, WEIGHTS = X[..., :32].copy(), W[:, :, :32, :16].copy()


@pytest.fixture
def _new_card(log, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CONVJIT_TENSOR_CORES", raising=False)
    monkeypatch.setattr(verdicts, "_KNOWN", {})
    with patch.multiple(trial, TERMS=1, LEAST_CHUNKS=2, WAVES=0):
        yield


def next_process():
    verdicts._KNOWN.clear()
    dispatch.forget_plans()


def launched(log, stream=STREAM):
    """The kernels that ran on the caller's stream, or with None, on any other."""
    return [name for name, on in log if name in ("dense", "wgmma") and (on == STREAM) == (stream == STREAM)]


def check_a_call(log):
    log.clear()
    result = convjit.conv2d(upload(CELLS), upload(WEIGHTS))
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(CELLS, WEIGHTS, backend="numpy"))


@pytest.fixture
def plant():
    """Makes the emulated tensor cores go wrong in one of machine.cpp's ways."""
    fault = ctypes.c_int.in_dll(native.machine(), "planted_fault")
    yield lambda name: setattr(fault, "value", 1 + ("a lost term", "a lost bit").index(name))
    fault.value = 0


def test_code_is_tried_before_its_first_result_and_once_for_each_card_and_driver(log):
    assert "  wgmma: chosen" in convjit.explain(CELLS, WEIGHTS, backend="cuda")
    assert not log
    check_a_call(log)
    assert [on == STREAM for name, on in log if name == "wgmma"] == [False, False, True]
    assert ("synchronize", STREAM) not in log[: log.index(("wgmma", STREAM))]
    next_process()
    check_a_call(log)
    assert (launched(log), launched(log, None)) == (["wgmma"], [])
    for change in {"version": 13010}, {"gpu": DRIVER.gpu._replace(name="another")}:
        next_process()
        with patch.multiple(DRIVER, **change), patch.object(trial, "fault", return_value=None) as fault:
            check_a_call(log)
        assert fault.call_count == 1


@pytest.mark.parametrize("fault", ["a lost term", "a lost bit"])
def test_a_planted_fault_keeps_the_tensor_cores_from_every_result(log, plant, fault):
    plant(fault)
    with pytest.warns(RuntimeWarning, match="failed its check on the emulated H100"):
        check_a_call(log)
    next_process()
    with pytest.warns(RuntimeWarning, match="results were wrong"):
        lines = convjit.explain(CELLS, WEIGHTS, backend="cuda")
    assert "  wgmma: declines, since it failed its check on this GPU: " in lines
    assert "mma: chosen" not in lines
    check_a_call(log)
    assert (launched(log), launched(log, None)) == (["dense"], [])


def failing_to_load(name, error):
    load = runtime.load

    def refuse(kernel, *variant):
        if kernel == name:
            raise copy(error)  # whose traceback then keeps no plan alive
        return load(kernel, *variant)

    return patch.object(runtime, "load", refuse)


def test_code_that_does_not_load_has_failed(log):
    error = RuntimeError("CUDA_ERROR_INVALID_IMAGE")
    with failing_to_load("wgmma", error), pytest.warns(RuntimeWarning, match=r"did not run \(CUDA_ERROR"):
        check_a_call(log)
    next_process()
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert "wgmma: declines" in convjit.explain(CELLS, WEIGHTS, backend="cuda")


@pytest.mark.parametrize("error", [MemoryError("no room"), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")], ids=repr)
def test_an_error_that_may_pass_is_no_verdict(log, error):
    with failing_to_load("wgmma", error), pytest.warns(RuntimeWarning, match=f"could not be checked .*{error}"):
        check_a_call(log)
    assert launched(log) == ["dense"]
    dispatch.forget_plans()
    check_a_call(log)
    assert (launched(log), launched(log, None)) == (["wgmma"], ["wgmma"] * 2)


def test_code_that_fails_only_for_an_unaligned_x_has_failed(log):
    bind = runtime.bind

    def bind_with_a_fault(launch, *rest):
        queue = bind(launch, *rest)
        return lambda pointers, stream: (
            None if launch.kernel == "wgmma" and pointers[0] % 16 else queue(pointers, stream)
        )

    with patch.object(runtime, "bind", bind_with_a_fault), pytest.warns(RuntimeWarning, match="for an unaligned x"):
        check_a_call(log)
    assert launched(log) == ["dense"]


def test_a_trial_during_a_capture_stays_out_of_the_graph(log):
    x, w = upload(CELLS), upload(WEIGHTS)
    DRIVER.begin_capture(STREAM)
    result = convjit.conv2d(x, w)
    graph = DRIVER.end_capture(STREAM)
    assert (launched(log), launched(log, None), len(graph.work)) == (["wgmma"], ["wgmma"] * 2, 2)
    graph.launch()
    np.testing.assert_array_equal(to_host(result), convjit.conv2d(CELLS, WEIGHTS, backend="numpy"))


def test_the_environment_turns_the_tensor_cores_off(log, monkeypatch):
    monkeypatch.setenv("CONVJIT_TENSOR_CORES", "0")
    assert "  wgmma: declines, since CONVJIT_TENSOR_CORES=0 turns it off" in convjit.explain(X, W, backend="cuda")
    check_a_call(log)
    assert (launched(log), launched(log, None)) == (["dense"], [])


SOUND = {
    "planar, with an epilogue": conv(16, 16, planar=True, epilogue=True),
    "a steep slope": conv(16, 16, 1, activation=("leaky_relu", 1e6)),
    "strided float16": conv(3, 16, dtype="float16", stride=2),
    "TF32, with 64-bit indices": conv(8, 16, 1, precision="fast", batch=2**20),
}


@pytest.mark.parametrize("name", cupy.TENSOR_ENGINES)
@pytest.mark.parametrize("layer", SOUND.values(), ids=SOUND)
def test_sound_code_passes_and_is_the_very_code_that_the_call_runs(name, layer):
    engine = cupy.TENSOR_ENGINES[name]
    made = program.design(engine.design, layer)
    assert trial.fault(engine, layer, made) is None
    compiled = runtime.load.cache_info().misses
    queueing.Pass(layer, made, runtime.bind)._bind()
    assert runtime.load.cache_info().misses == compiled


@pytest.mark.parametrize("name", cupy.TENSOR_ENGINES)
def test_a_full_trial_fills_the_card_with_long_sums_in_little_memory(name):
    engine = cupy.TENSOR_ENGINES[name]
    for layer in TENSOR_LAYERS:
        tile = engine.choose_tile(layer, H100)
        with patch.multiple(trial, **FULL_SIZE):
            problem = trial.problem_like(layer, tile, H100.multiprocessors)
        launch = engine.lay_out(trial.Tiling(problem, tile, H100)).launches[1]
        assert launch.tiling["tiles"] > 2 * H100.multiprocessors * tile.resident
        assert problem.taps * problem.group_inputs >= 2000
        assert sum(view.end for view in filter(None, arguments.views(problem))) < 64 << 20
