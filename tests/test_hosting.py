"""Inside other people's programs: threads, forks, signals, limits and settings."""

import platform
import sys
from pathlib import Path

import pytest

from tests import programs
from tests.processes import run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or needs Linux's clocks")
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")


@pytest.fixture(
    params=["workqueue", pytest.param("omp", marks=linux_only), pytest.param("tbb", marks=[linux_only, x86_only])]
)
def layer(request):
    """The environment for each of Numba's threading layers. pip puts TBB where the loader does not look."""
    return {"NUMBA_THREADING_LAYER": request.param, "NUMBA_NUM_THREADS": 2, "LD_LIBRARY_PATH": Path(sys.prefix, "lib")}


def test_eight_threads_call_at_once(layer):
    run(programs.eight_threads, **layer)


def test_the_gil_is_released(layer):
    run(programs.others_run_during_a_call, **layer)


def test_forked_workers(layer):
    run(programs.workers, "fork", **layer)


def test_a_fork_while_another_thread_computes(layer):
    run(programs.fork_while_another_thread_computes, **layer)


def test_workers_that_are_killed_in_mid_call(layer):
    run(programs.terminated_workers, **layer)


def test_forks_while_another_thread_imports_and_compiles(tmp_path):
    run(programs.fork_during_first_calls, CONVJIT_CACHE_DIR=tmp_path)


def test_a_fork_waits_for_an_import_that_logs():
    run("-c", "import convjit; from tests import programs; programs.fork_while_an_import_logs()")


def test_a_call_imports_only_where_a_fork_has_to_wait():
    assert run(programs.print_unguarded_imports).split() == []


def test_a_step_from_njit_code_on_threads_and_in_a_forked_child(layer):
    run(programs.steps_from_njit_code, **layer)


def test_numbas_thread_setting_may_change_after_a_call(tmp_path):
    run(programs.thread_setting_changes, CONVJIT_CACHE_DIR=tmp_path)


@linux_only
@x86_only
def test_threads_are_openmps_even_where_numba_takes_tbb():
    run(programs.beside_tbb, LD_LIBRARY_PATH=Path(sys.prefix, "lib"), NUMBA_NUM_THREADS=2)


@linux_only
def test_threads_that_share_a_core_back_off():
    run(programs.threads_on_one_core, NUMBA_NUM_THREADS=2, OMP_WAIT_POLICY="active")


def test_ctrl_c_during_the_first_call_is_a_keyboard_interrupt(tmp_path):
    run(programs.interrupted_first_calls, CONVJIT_CACHE_DIR=tmp_path)


def test_a_thread_calls_after_the_main_one_has_ended(layer):
    assert run(programs.call_after_main_has_ended, **layer) == "done\n"


def test_without_numbas_jit_the_cpu_says_why_it_cannot_run():
    assert "NUMBA_DISABLE_JIT" in run("-c", "import convjit; print(convjit.backends()['cpu'])", NUMBA_DISABLE_JIT=1)


def test_spawned_workers():
    run(programs.workers, "spawn")


@linux_only
def test_the_hosts_settings_are_left_alone(layer):
    run(programs.settings_are_left_alone, **layer)


@linux_only
@pytest.mark.parametrize(("threads", "lowered_to"), [(1, None), (3, None), (3, 2)])
def test_a_large_call_runs_under_prange_on_as_many_threads_as_numba_is_given(threads, lowered_to):
    assert int(run(programs.print_busy_threads, None, lowered_to, NUMBA_NUM_THREADS=threads)) == (lowered_to or threads)


@linux_only
def test_cpu_affinity_is_respected(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert int(run(programs.print_busy_threads, 1)) == 1


def test_the_same_bits_at_any_thread_count():
    first, *others = (run(programs.print_digests, NUMBA_NUM_THREADS=threads).splitlines() for threads in (1, 2, 7))
    assert first
    assert others == [first] * 2


@linux_only
@pytest.mark.parametrize("operation", ["conv", "weight gradient", "filter", "separable", "pool", "underestimated"])
def test_ctrl_c_ends_a_long_call(operation):
    run(programs.interrupted, operation)


@linux_only
def test_what_cannot_fit_is_refused_with_its_size_under_a_memory_cap():
    absurd, huge, large = run(programs.under_a_memory_cap).splitlines()
    assert "1,000,000,000,000" in absurd
    assert "(1, 134217730, 134217730, 32)" in huge
    assert "(1, 200002, 200002, 32)" in large


@linux_only
def test_memory_stays_flat_over_ever_new_shapes(effort):
    run(programs.ever_new_shapes, int(4000 * effort))


def test_a_cpu_call_imports_no_optional_package():
    imported = set(run(programs.print_imported_packages).split())
    assert "numba" in imported
    assert not imported & {"torch", "cupy", "cuda", "numba.cuda", "numba_cuda", "dask", "ml_dtypes"}


def test_the_self_check_runs():
    assert "cpu" in run("-m", "convjit")


@linux_only
def test_a_short_round_of_the_fuzzer(effort):
    assert " 0 failures" in run("-m", "tests.fuzzer", f"--cases={int(300 * effort)}")


@linux_only
@x86_only
def test_the_kernels_are_right_with_avx2_alone(effort):
    command = "-m", "tests.fuzzer", "--first=1000000", f"--cases={int(100 * effort)}"
    assert " 0 failures" in run(*command, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="")
