"""The command for a first card, rehearsed on the emulator."""

import os
import sys
from unittest.mock import patch

import pytest

from bench.harness import archive
from tests.gpu import hardware
from tests.gpu.first_card import __main__ as first_card
from tests.gpu.first_card.__main__ import Step

ABSENT = ["dask", "distributed", "psutil", "scipy", "xdist", "pytest_benchmark", "numba_cuda", "cv2", "xarray"]


def run(tmp_path, *arguments):
    status = first_card.main(["--out", str(tmp_path), *arguments])
    log = (tmp_path / "log.txt").read_text()
    return status, log, dict(line.split(": ", 1) for line in log.partition("==== summary\n")[2].splitlines()[:-1])


@pytest.mark.skipif(hardware.has_gpu(), reason="there is a GPU")
def test_every_step_runs_with_few_packages_and_leaves_a_log_and_a_race(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, log, summary = run(tmp_path, "--emulated", "--jobs=1", "--minutes=60")
    assert status == 0, log[-3000:]
    assert [*summary] == [step.title for step in first_card.STEPS]
    for title in "plain kernels", "mma", "wgmma", "the suite on the GPU", "speed":
        assert summary[title].startswith("ok, 1 passed"), log
    (device,) = archive.load([tmp_path / "race.json"])
    assert (device.name, device.entries[0]["row"]) == ("emulated H100", "tiny_5x5")


@pytest.mark.skipif(hardware.has_gpu(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_runs_nothing_on_the_emulator(tmp_path):
    status, log, summary = run(tmp_path, "--minutes=60")
    assert (status, [*summary]) == (1, ["driver and packages"])
    assert "cannot run" in log


def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    programs = {
        "start": "pass",
        "failure": "print('test_a FAILED'); raise SystemExit(1)",
        "crash": "import os; os._exit(139)",
        "hang": "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
        "end": "print('test_b PASSED')",
    }
    seconds, run_together = {"hang": 0.1}, first_card.run_together

    def commands(step, _options):
        return step.title

    def run_program(title, environment, _seconds):
        return run_together([[sys.executable, "-c", programs[title]]], environment, seconds.get(title, 600))

    steps = [Step(title, 1) for title in programs]
    with patch.multiple(first_card, STEPS=steps, GRACE=0.1, commands=commands, run_together=run_program):
        status, _, summary = run(tmp_path)
    assert status == 1
    assert [line.split()[0].rstrip(",") for line in summary.values()] == ["ok", "FAILED", "FAILED", "FAILED", "ok"]
    assert "ran out of time" in summary["hang"]


def test_the_shares_cover_each_test_once(tmp_path):
    (tmp_path / "test_five.py").write_text("import pytest\n@pytest.mark.parametrize('n', range(5))\ndef test(n): pass")
    with patch.object(first_card, "STEPS", [Step("five", 1, (str(tmp_path / "test_five.py"),))]):
        status, _, summary = run(tmp_path, "--jobs=2")
    assert (status, summary["five"][:12]) == (0, "ok, 5 passed")
