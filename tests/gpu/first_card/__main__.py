"""Runs the hardware checks in order of risk, and then a short race. It goes on past failures, crashes and hangs."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
GRACE = 5  # seconds, in which an interrupted pytest can still print its failures
NO_TESTS = 5  # pytest's exit status


class Step(NamedTuple):
    title: str
    weight: int  # its share of the time that is left
    tests: tuple[str, ...] = ()  # pytest's arguments
    module: str = ""  # or a program
    tensor_cores: bool = True  # whether the dispatcher may choose them
    tool: tuple[str, ...] = ()  # that runs it


_TILES, _CALLS = "tests/gpu/test_tiles.py", "tests/gpu/test_hardware.py"
_SUITE = [f"tests/test_{name}.py" for name in ("same_sign", "precision", "kernels")]
_RACE_CHECK = "compute-sanitizer", "--tool=racecheck", "--error-exitcode=1"

# Each step rests on those before it, so the first failure is the one to read. A fault spoils only its own process.
STEPS = [
    Step("driver and packages", 12, module="tests.gpu.hardware"),  # brief, but a timeout here would end the run
    Step("plain kernels", 5, (_TILES, "-k", "not mma"), tensor_cores=False),
    Step("streams, graphs and memory", 5, (_CALLS, "-k", "not tensor_cores"), tensor_cores=False),
    Step("mma", 4, (_TILES, _CALLS, "-k", "mma and not wgmma")),
    Step("wgmma", 4, (_TILES, _CALLS, "-k", "wgmma")),
    Step("the suite on the GPU", 12, (*_SUITE, "-k", "cupy or numba-cuda")),
    Step("races in shared memory", 4, (_TILES, "-k", "64_bit and cupy"), tool=_RACE_CHECK),
    Step("speed", 12, module="tests.gpu.first_card.race"),
]


def commands(step, options):
    if step.module:
        return [[sys.executable, "-m", step.module, *["--emulated"] * options.emulated]]
    pytest = [*step.tool, sys.executable, "-m", "pytest", "-p", f"{__package__}.share", "-p", "no:cacheprovider"]
    pytest += ["-v", "--tb=short", "-o", "faulthandler_timeout=30", *step.tests, *["--most=1"] * options.emulated]
    return [[*pytest, "--share", str(number), str(options.jobs)] for number in range(options.jobs)]


def run_together(commands, environment, seconds):
    """Each command's output and exit status, which is None if it ran out of time."""
    deadline, files = time.monotonic() + max(seconds - GRACE, 0), [TemporaryFile() for _ in commands]  # noqa: SIM115
    children = [
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT)
        for command, file in zip(commands, files, strict=True)
    ]
    statuses = wait(children, deadline)
    for child in children:
        child.send_signal(signal.SIGINT)
    wait(children, time.monotonic() + GRACE)
    for child, file, status in zip(children, files, statuses, strict=True):
        child.kill()
        with file:
            file.seek(0)
            yield file.read().decode(errors="replace"), status


def wait(children, deadline):
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
    return [child.returncode for child in children]


def went_wrong(output, status):
    """Running out of time is no failure, unless the process finished nothing or was stuck in one test."""
    return (" PASSED" not in output or "Timeout (" in output) if status is None else status not in (0, NO_TESTS)


def run(step, seconds, options, log):
    """Whether nothing failed, and the step's line of the summary."""
    if step.tool and not shutil.which(step.tool[0]):
        return True, f"skipped: there is no {step.tool[0]}"
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"CONVJIT_TENSOR_CORES": str(int(step.tensor_cores)), "FIRST_CARD_OUT": str(options.out)}
    outputs, statuses = zip(*run_together(commands(step, options), environment, seconds), strict=True)
    print(text := "\n".join(outputs), file=log, flush=True)
    counts = {word: len(re.findall(rf"^\S.* {word}\b", text, re.MULTILINE)) for word in ("PASSED", "FAILED", "ERROR")}
    failed = counts["FAILED"] or counts["ERROR"] or any(map(went_wrong, outputs, statuses))
    notes = [f"{count} {word.lower()}" for word, count in counts.items() if count]
    notes += [f"{statuses.count(None)} of {len(statuses)} processes ran out of time"] * (None in statuses)
    if step.module:
        print(text, flush=True)
    return not failed, ", ".join(["FAILED" if failed else "ok", *notes])


def main(arguments=None):
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "first_card", help="for log.txt and race.json")
    parser.add_argument("--minutes", type=float, default=8, help="the time for all steps together")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="test processes at a time")
    parser.add_argument("--emulated", action="store_true", help="rehearse without a GPU, on a few tests of each step")
    options = parser.parse_args(arguments)
    if options.jobs < 1 or not options.minutes > 0:
        parser.error("--jobs and --minutes must be positive")
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    end, verdicts, lines = time.monotonic() + 60 * options.minutes, [], []
    with (options.out / "log.txt").open("w") as log:
        for number, step in enumerate(STEPS):
            print(f"\n==== {step.title}", file=log, flush=True)
            start = time.monotonic()
            seconds = (end - start) * step.weight / sum(later.weight for later in STEPS[number:])
            passed, line = run(step, seconds, options, log)
            verdicts.append(passed)
            lines.append(f"{step.title}: {line} ({time.monotonic() - start:.0f} s)")
            print(lines[-1], flush=True)
            if verdicts == [False]:  # with no back end, all later steps would run on the emulator
                break
        for file in log, sys.stdout:
            print("\n==== summary", *lines, f"The log and the race's JSON are in {options.out}.", sep="\n", file=file)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
