"""Measurements that need an interpreter of their own."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch


def fresh_process(**environment: str) -> ProcessPoolExecutor:
    """One worker, whose libraries see `environment` when they are imported."""
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    with patch.dict(os.environ, environment):
        pool.submit(int).result()  # starts it
    return pool


def call_afresh(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    with fresh_process(**environment) as pool:
        return pool.submit(function, *arguments).result()


def resident_megabytes(field: str = "VmRSS") -> float:
    """Linux only, like `peak_rise`. A megabyte is 2**20 bytes."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def peak_rise(run: Callable[[], Any]) -> float:
    """How many megabytes `run` adds to resident memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_megabytes()
    run()
    return max(resident_megabytes("VmHWM") - before, 0)
