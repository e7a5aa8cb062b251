"""The CPU kernels as other processors would get them."""

import platform
import re
from unittest.mock import patch

import llvmlite.binding as llvm
import numpy as np
import pytest

import convjit
from tests.processes import run

LAYERS = [  # inputs, outputs, groups, kernel, precision
    (64, 64, 1, 3, "high"),
    (32, 24, 1, 5, "highest"),
    (3, 32, 1, 7, "high"),
    (32, 32, 32, 3, "high"),
    (32, 32, 32, 7, "high"),
    (32, 32, 8, 3, "high"),
    (1, 1, 1, 15, "high"),
    (3, 3, 1, 3, "high"),
]


def test_kernels_compile_for_aarch64_without_spills_in_their_inner_loops(tmp_path):
    run(run_and_compile_as_neon, CONVJIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("processor", [None, "generic", "nehalem", "sandybridge"])
def test_float16_converts_exactly_with_or_without_instructions_for_it(processor):
    if processor not in (None, "generic") and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    run(convert_float16, **({"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""} if processor else {}))


@np.errstate(all="ignore")
def convert_float16():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = convjit.filter1d(every, [1.0], dtype="float32")
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    ties = (wide[1:].astype(np.float64) + wide[:-1]) / 2
    for dtype in np.float32, np.float64:
        values = np.r_[ties, 65520, 1e30].astype(dtype)
        values = np.r_[values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
        np.testing.assert_array_equal(convjit.filter1d(values, [1.0], dtype="float16"), values.astype(np.float16))


def run_layers():
    random = np.random.default_rng(0)
    for inputs, outputs, groups, kernel, precision in LAYERS:
        x = random.standard_normal((2, 19, 37, inputs), np.float32)
        w = random.standard_normal((kernel, kernel, inputs // groups, outputs), np.float32)
        options = {"padding": "SAME", "padding_mode": "reflect", "groups": groups, "precision": precision}
        y = convjit.conv2d(x, w, **options)
        for function, arguments in (convjit.conv2d, (x, w)), (convjit.conv_grad_weight, (x, y, w.shape)):
            got, expected = (function(*arguments, **options, backend=name) for name in ("cpu", "numpy"))
            assert np.linalg.norm(got - expected) < 2e-6 * np.linalg.norm(expected)


def multiplying_loops(source):
    """The AArch64 loops that hold multiply-adds and no other loop."""
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1", opt=3)
    machine.set_asm_verbosity(True)
    module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    blocks = re.split(r"(?m)^(?=\.LBB|// %bb)", machine.emit_assembly(module))
    return [block for block in blocks if "This Inner Loop Header" in block and "fmla" in block]


def run_and_compile_as_neon():
    with patch("platform.machine", return_value="aarch64"):
        from convjit.backend.cpu.runtime import compiler, machine
    assert machine.ISA == "NEON"
    modules, translate = {}, compiler.translate

    def keep(function, parameters, symbol, *rest):
        modules[symbol] = str(module := translate(function, parameters, symbol, *rest))
        return module

    with patch.object(compiler, "translate", keep):
        run_layers()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for name, source in modules.items():
        loops = multiplying_loops(source)
        assert loops or not re.match("(product|slide|tile)_routine", name), name
        for loop in loops:
            assert not re.search(r"\bq\d+.*(Spill|Reload)", loop), f"{name}\n{loop}"
