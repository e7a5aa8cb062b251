"""Worked examples with known answers, on every back end and on each kernel that takes them."""

import json
from pathlib import Path

import numpy as np
import pytest

import convjit
from tests.targets import TARGETS

EXAMPLES = json.loads((Path(__file__).parent / "data" / "cases.json").read_text())["cases"]


def arrays(example):
    for name in "x", "w":
        if name in example:
            values = np.ones(example[name]["ones"]) if isinstance(example[name], dict) else example[name]
            yield np.array(values, example.get(f"{name}_dtype", "float32"))


def takes(target, example):
    return "x" in example and target.accepts(getattr(convjit, example["op"]), *arrays(example), **example["options"])


@pytest.mark.parametrize(
    ("target", "example"), [pytest.param(t, e, id=f"{t}-{e['name']}") for t in TARGETS for e in EXAMPLES if takes(t, e)]
)
def test_example(target, example):
    result = target.run(getattr(convjit, example["op"]), *arrays(example), **example["options"])
    if "expect" in example:
        assert result.tolist() == example["expect"]
    else:
        assert list(result.shape) == example["shape"]


@pytest.mark.parametrize("example", [e for e in EXAMPLES if "x" not in e], ids=lambda example: example["name"])
def test_example_without_arrays(example):
    assert getattr(convjit, example["op"])(**example["options"]).tolist() == example["expect"]
