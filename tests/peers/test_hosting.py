"""Beside PyTorch in one process: workers, data loaders and thread counts."""

from functools import partial

import pytest

from tests.peers import programs
from tests.processes import run

run_program = partial(run, NUMBA_NUM_THREADS=2, OMP_NUM_THREADS=2)


@pytest.mark.parametrize(
    ("method", "parent_uses"),
    [
        ("fork", ["pytorch"]),  # so convjit is first imported in the child
        ("fork", ["pytorch", "convjit"]),
        ("fork", ["convjit", "pytorch"]),
        ("spawn", ["pytorch", "convjit"]),
    ],
    ids=str,
)
def test_workers(method, parent_uses):
    run_program(programs.worker, method, *parent_uses)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_with_workers(method):
    run_program(programs.data_loader, method)


@pytest.mark.parametrize(("threads", "parent_uses"), [(1, []), (3, ["pytorch"])], ids=str)
def test_pytorchs_thread_count_is_left_alone(threads, parent_uses):
    run_program(programs.thread_count, threads, *parent_uses)
