"""`python -m nox` lints and tests without a GPU; `python -m nox --list` shows the other sessions."""

import nox

nox.options.sessions = ["lint", "tests"]
PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *groups, extras=""):
    session.install("-e", f".[{extras}]" if extras else ".", *nox.project.dependency_groups(PROJECT, *groups))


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
    install(session, "test")
    session.run("pytest", "-n", "auto", "--ignore=tests/peers", *session.posargs)


@nox.session
def peers(session):
    """Compare with PyTorch, JAX, ONNX Runtime, SciPy and OpenCV, and test the PyTorch layers."""
    install(session, "peers")
    session.run("pytest", "-n", "auto", *(session.posargs or ["tests/peers"]))


@nox.session
def bench(session):
    """Race the back ends and peers that this machine has."""
    install(session, "bench")
    session.run("pytest", "bench", *session.posargs)


@nox.session
def notebooks(session):
    """Execute the notebooks."""
    install(session, "notebooks")
    session.run("pytest", "--nbmake", "notebooks", *session.posargs)
