"""Models and programs that version 0.1.0 saved open whole, and give the results and gradients that they gave then."""

import runpy

import pytest
import torch
from torch.testing import assert_close

import convjit.torch  # noqa: F401, for the operators
from tests.test_stored import STORED

LOADERS = {
    "pickled.pt": lambda path: torch.load(path, weights_only=False),
    "graph.pt": lambda path: torch.load(path, weights_only=False),
    "traced.pt": torch.jit.load,
    "exported.pt2": lambda path: torch.export.load(path).module(),
}


def check(model, name, differentiable=True):
    results = torch.load(STORED / "results.pt")
    x, (expected, expected_gradient) = results["x"].requires_grad_(differentiable), results[name]
    with torch.set_grad_enabled(differentiable):
        y = model(x)
    assert_close(y, expected, rtol=1e-4, atol=1e-5)
    if differentiable:
        assert_close(torch.autograd.grad(y.square().sum(), x)[0], expected_gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "file",
    [
        *(f"layers.{kind}" for kind in LOADERS),
        *("converted.pickled.pt", "converted.traced.pt", "functions.traced.pt", "functions.exported.pt2"),
    ],
)
def test_a_saved_model_or_program(file):
    name, kind = file.split(".", 1)
    check(LOADERS[kind](STORED / file), name)


@pytest.mark.parametrize("name", ["layers", "functions"])
def test_a_decomposed_program(name):
    check(torch.export.load(STORED / f"{name}.decomposed.pt2").module(), name, differentiable=False)


@pytest.mark.parametrize("name", ["layers", "converted"])
def test_a_state_dict_fits_the_model_that_the_same_code_builds_today(name):
    model = runpy.run_path(STORED / "write.py")[name]()
    model.load_state_dict(torch.load(STORED / f"{name}.state.pt"))
    assert repr(model) == repr(LOADERS["pickled.pt"](STORED / f"{name}.pickled.pt"))
    check(model, name)
