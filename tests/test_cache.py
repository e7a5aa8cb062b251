"""The kernel cache: whatever happens to it costs a compilation at most, and it never runs what it should not."""

import os
import platform
import shutil
import signal
import time
from pathlib import Path

import pytest

import convjit
from convjit import cache
from convjit.backend.cpu.runtime import compiler
from tests import programs
from tests.processes import finish, run, start

NAME = cache.entry_name("a kernel")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVJIT_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that several processes filled at once."""
    path = tmp_path_factory.mktemp("shared") / "kernels"
    for process in [start(programs.pad_a_row, CONVJIT_CACHE_DIR=path) for _ in range(8)]:
        finish(process)
    return path


@pytest.fixture
def warm(filled, folder):
    return shutil.copytree(filled, folder)


def entries(folder):
    """A rewritten entry is another file."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_eight_processes_at_once_leave_entries_that_the_next_one_loads(warm):
    before = entries(warm)
    run(programs.pad_a_row)
    assert entries(warm) == before != {}
    assert not list(warm.glob("*.part"))


def test_damaged_entries_are_replaced(warm):
    for number, path in enumerate(warm.iterdir()):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] if number % 2 else data[:-500] + bytes(500))
    run(programs.pad_a_row)
    assert all(cache.read(name) for name in entries(warm))


def test_a_process_killed_in_mid_write_leaves_no_entry(folder):
    killed_at_rename = "os.replace = lambda *_: os.kill(os.getpid(), 9)"
    process = start("-c", f"import os; from tests import programs; {killed_at_rename}; programs.pad_a_row()")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".part"]
    run(programs.pad_a_row)


def test_an_upgrade_compiles_afresh_and_writes_nothing_into_the_install(warm, tmp_path):
    install = shutil.copytree(
        Path(convjit.__file__).parent, tmp_path / "convjit", ignore=shutil.ignore_patterns("__py*")
    )
    with (install / "geometry" / "boundary.py").open("a") as source:
        source.write("# a new version\n")
    before, files = entries(warm), set(install.rglob("*"))
    run(programs.pad_a_row, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert len(entries(warm)) == 2 * len(before)
    assert set(install.rglob("*")) == files


def test_an_upgrade_under_a_running_process_leaves_no_stale_code(warm, tmp_path):
    install = shutil.copytree(Path(convjit.__file__).parent, tmp_path / "convjit")
    source = install / "backend" / "cpu" / "simd" / "activations.py"
    upgrade = f"p = pathlib.Path({str(source)!r}); p.write_text(p.read_text().replace('x * slope', 'x * 0.5'))"
    call = "print(convjit.conv1d([-2.0], [1], activation='leaky_relu')[0])"
    assert run("-c", f"import convjit, pathlib; convjit.backends(); {upgrade}; {call}", cwd=tmp_path) == "-0.02\n"
    assert run("-c", f"import convjit; {call}", cwd=tmp_path) == "-1.0\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_another_cpu_shares_no_entry(warm, tmp_path):
    run(programs.pad_a_row, CONVJIT_CACHE_DIR=tmp_path / "other", NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="")
    assert entries(tmp_path / "other")
    assert entries(tmp_path / "other").keys().isdisjoint(entries(warm))


def test_a_folder_that_cannot_be_made_costs_only_a_compilation(folder):
    folder.write_text("a file is in the way")
    run(programs.pad_a_row)


def test_a_new_image_or_batch_size_compiles_nothing_unless_the_kernel_changes(folder):
    counts = {tuple(line.split()) for line in run(programs.print_entries_after_each_size).splitlines()}
    assert len(counts) == len({kernels for kernels, _ in counts}) <= 2, counts


def test_the_cache_stays_bounded_and_removes_only_its_oldest_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 400_000)
    cache.write(NAME, b"code")
    (folder / "notes.txt").write_bytes(bytes(500_000))
    names = [cache.entry_name(number) for number in range(100)]
    for age, name in enumerate(names, -100):
        cache.write(name, bytes(10_000))
        os.utime(folder / name, (time.time() + age,) * 2)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 400_000 + 500_000
    assert all(map(cache.read, [NAME, *names[-20:]]))
    assert (folder / "notes.txt").stat().st_size == 500_000


def test_numbas_optimisation_level_does_not_reach_the_kernels(warm, tmp_path):
    run(programs.pad_a_row, CONVJIT_CACHE_DIR=tmp_path / "other", NUMBA_OPT=0, NUMBA_DEBUGINFO=1)
    assert all(path.read_bytes() == (warm / path.name).read_bytes() for path in (tmp_path / "other").iterdir())


def test_another_python_has_its_own_entries(monkeypatch):
    own = compiler.settings()
    monkeypatch.setattr("sys.implementation.cache_tag", "cpython-399")
    assert compiler.settings() != own


def test_ever_new_windows_strides_and_lengths_compile_a_bounded_set():
    first, *later = map(int, run(programs.print_routines_for_new_sizes).split())
    assert 0 < first < 150  # for 2,000 different calls
    assert later == [0]


def test_an_entry_is_private_and_belongs_to_its_name(folder):
    cache.write(NAME, b"code")
    assert cache.read(NAME) == b"code"
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / NAME)] == [0, 0]
    other = cache.entry_name("another kernel")
    shutil.copy(folder / NAME, folder / other)
    assert cache.read(other) is None


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("part", [".", NAME], ids=["folder", "entry"])
def test_what_others_could_write_is_not_loaded(folder, part, mode):
    cache.write(NAME, b"code")
    (folder / part).chmod(mode)
    assert cache.read(NAME) is None


def test_another_users_folder_is_not_loaded(folder, monkeypatch):
    cache.write(NAME, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.read(NAME) is None
