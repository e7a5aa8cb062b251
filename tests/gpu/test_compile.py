"""The real compilers take every kernel, and the real libraries our calls. None of them needs a GPU."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from convjit.backend import cupy, numba_cuda
from convjit.backend.cupy import compiler, runtime
from convjit.problem.activations import ACTIVATIONS
from tests.gpu.emulator import simulator
from tests.gpu.emulator.fake_driver import H100
from tests.gpu.emulator.native import missing
from tests.gpu.variants import (
    FILTERS,
    INNER_ACTIVATIONS,
    LAYERS,
    OMITTING,
    POOLS,
    SELECTIONS,
    WHOLE_TRANSPOSE,
    conv,
    launches,
)

OTHER_GPUS = [H100._replace(capability=sm, shared_bytes=kib * 1024) for sm, kib in ((75, 64), (80, 163), (120, 99))]


@pytest.fixture
def _nvrtc():
    try:
        compiler.version()
    except (ImportError, RuntimeError):
        missing("NVRTC and cuda-bindings")


def assert_compiles_well(launch, record, gpu):
    assert launch.shared_bytes <= gpu.shared_bytes
    _, report = compiler.compile_without_spills(*runtime.sources(launch, record), gpu.capability)
    stack, spills = map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report).groups())
    assert spills == 0, (launch.constants, report)
    assert stack == 0 or launch.constants["LONG_SUM"], (launch.constants, report)
    assert "Performance Loss" not in report, report  # wgmma would run one instruction at a time
    if launch.kernel == "wgmma":  # with fewer, a warpgroup would wait for ever for its share
        assert "Used 168 registers" in report, report


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("name", cupy.DESIGNERS)
def test_every_type_and_tile_compiles_for_hopper_without_spills(name):
    for layer in LAYERS[name]:
        found = launches(cupy.DESIGNERS[name], layer, H100)
        assert found, layer
        for launch, record in found:
            assert_compiles_well(launch, record, H100)


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("gpu", OTHER_GPUS, ids=lambda gpu: f"sm_{gpu.capability}")
def test_every_kernel_compiles_for_other_gpus(gpu):
    found = {name: launches(designer, LAYERS[name][0], gpu) for name, designer in cupy.DESIGNERS.items()}
    assert [name for name in found if not found[name]] == ["mma", "wgmma"][gpu.capability >= 80 :]
    for launch, record in (pair for pairs in found.values() for pair in pairs):
        assert_compiles_well(launch, record, gpu)


@pytest.mark.usefixtures("_nvrtc")
def test_a_cubin_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVJIT_CACHE_DIR", str(tmp_path))
    sources = runtime.sources(*launches(cupy.DESIGNERS["general"], conv(3, 7), H100)[0])
    code = compiler.cubin(*sources, 90)
    assert code.startswith(b"\x7fELF")
    with patch.object(compiler, "compile_without_spills", side_effect=AssertionError):
        assert compiler.cubin(*sources, 90) == code


@pytest.mark.parametrize(
    ("program", "packages"),
    [(__name__, ["numba_cuda"]), ("tests.gpu.stub.calls", ["numba_cuda", "cupy"])],
    ids=["Numba types the Python kernels", "the real libraries take our calls"],
)
def test_in_a_process_without_the_simulator(program, packages):
    for package in packages:
        if not find_spec(package):
            missing(package)
    environment = {name: value for name, value in os.environ.items() if name != simulator.SWITCH}
    done = subprocess.run([sys.executable, "-m", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def compile_python_kernels():
    from numba import cuda

    layers = {
        "general": [
            *LAYERS["general"][:5],
            *(conv(3, 7, activation=activation) for activation in ACTIVATIONS),
            *POOLS[:2],
            FILTERS[-1],
            WHOLE_TRANSPOSE,
            *SELECTIONS,
            *OMITTING,
            *INNER_ACTIVATIONS,
            conv(1024, 1, dtype="int64", batch=2**20),
        ],
        "stencil": [
            conv(16, 16, epilogue=True),
            LAYERS["stencil"][-1],
            FILTERS[1],
            FILTERS[3],
            *FILTERS[-2:],
            POOLS[0],
        ],
        "narrow-gradient": LAYERS["narrow-gradient"][:5:2],
    }
    for name, designer in numba_cuda.DESIGNERS.items():
        for launch, record in (pair for layer in layers[name] for pair in launches(designer, layer, H100)):
            constants = numba_cuda.runtime.variant(launch, record)
            kernel, signature = (
                numba_cuda.runtime.build(launch.kernel, constants),
                numba_cuda.runtime.signature(constants),
            )
            # Device functions ask the GPU what to compile for.
            with patch("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0))):
                ptx, _ = cuda.compile_ptx(kernel, signature, cc=(9, 0))
            omits = constants.get("OMITS_NAN") or constants.get("HAS_MASK")
            if constants["Sum"] == "float32" and name != "narrow-gradient" and not omits:
                assert ".f64" not in ptx, f"a float32 kernel computes in float64: {constants}"
                assert "st.local" not in ptx, f"the sums are not in registers: {constants}"


if __name__ == "__main__":
    compile_python_kernels()
