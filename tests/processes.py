"""Runs a command, or a function of a test module, in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*command, cwd=ROOT, **environment):
    """Start Python with these arguments. A module's function, and its arguments, work too."""
    if callable(command[0]):
        function, *arguments = command
        command = ["-c", f"from {function.__module__} import {function.__name__} as program; program(*{arguments!r})"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *command], cwd=cwd, env=environment, text=True, **pipes)


def finish(process):
    """What the process printed, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output[-4000:]}\n{errors[-2000:]}"
    return output


def run(*command, **settings):
    return finish(start(*command, **settings))
