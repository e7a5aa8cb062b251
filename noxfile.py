"""`python -m nox` lints and tests without a GPU; `python -m nox --list` shows the other sessions."""

import re
import shutil
import subprocess

import nox

nox.options.sessions = ["lint", "tests"]
PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *groups, extras=""):
    session.install("-e", f".[{extras}]" if extras else ".", *nox.project.dependency_groups(PROJECT, *groups))


def gpu_extras():
    """Both GPU back ends, for the newest CUDA that the driver runs; nothing where there is no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    major = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    return "cuda{0},numba-cuda{0}".format(13 if int(major) >= 580 else 12) if major.isdigit() else ""


@nox.session
def lint(session):
    """Check all code with ruff, and the package with mypy."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def tests(session):
    """Test every back end that can run or be emulated here against the reference."""
    install(session, "test", "emulation")
    session.run("pytest", "-n", "auto", "--ignore=tests/peers", *session.posargs)


@nox.session
def oldest(session):
    """Test the CPU's runtime and kernels on the oldest versions that the package allows."""
    lowest = [re.sub(r">=([\d.]+).*", r"~=\1.0", each) for each in PROJECT["project"]["dependencies"]]
    session.install("-e", ".", *lowest, "pytest", "pytest-xdist", "hypothesis")
    tests = [f"tests/test_{name}.py" for name in ("kernels", "prepare", "runtime", "stored")]
    session.run("pytest", "-n", "auto", "--effort=0.1", "-k", "not cupy and not edges", *tests, *session.posargs)


@nox.session
def gpu(session):
    """Run the suite on both GPU back ends. It fails where there is no GPU."""
    if not (extras := gpu_extras()):
        session.error("nvidia-smi finds no GPU")
    install(session, "test", extras=f"{extras},torch")
    session.run("python", "-m", "tests.gpu.hardware")
    session.run("pytest", "-n", "auto", "--maxprocesses=8", "--ignore=tests/peers", *session.posargs)


@nox.session
def peers(session):
    """Compare with PyTorch, JAX, ONNX Runtime, SciPy and OpenCV, and test the PyTorch layers."""
    install(session, "peers")
    session.run("pytest", "-n", "auto", *(session.posargs or ["tests/peers"]))


@nox.session
def bench(session):
    """Race the back ends and peers that this machine has."""
    extras = gpu_extras()
    install(session, "bench", *[] if extras else ["emulation"], extras=extras)
    session.run("pytest", "bench", *session.posargs)


@nox.session
def report(session):
    """Write docs/performance.md from saved benchmark results."""
    session.install("-e", ".", "matplotlib")
    session.run("python", "-m", "bench.report", *session.posargs)


@nox.session
def notebooks(session):
    """Execute the notebooks."""
    install(session, "notebooks", extras=gpu_extras())
    session.run("pytest", "--nbmake", "notebooks", *session.posargs)
