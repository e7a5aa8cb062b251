"""Every example in the docstrings and the manual runs."""

import doctest
import inspect
from pathlib import Path

import numpy as np
import pytest

import convjit
from tests.doc_examples import run_examples

ROOT = Path(__file__).parents[1]
NEED_PEERS = ("pytorch.md", "freeze.md", "padding.md")  # tests/peers runs these, and the README
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name not in NEED_PEERS]
PUBLIC = {name: getattr(convjit, name) for name in convjit.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert inspect.getdoc(PUBLIC[name])
    for examples in doctest.DocTestFinder().find(PUBLIC[name], name, globs=PUBLIC | {"np": np}):
        assert doctest.DocTestRunner().run(examples).failed == 0


@pytest.mark.parametrize("name", ["ndimage", "signal"])
def test_module_docstring(name):
    failed, tried = doctest.testmod(getattr(convjit, name), extraglobs={"np": np})
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page) == page.read_text(encoding="utf-8").count("```python")


def test_the_reference_page_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in PUBLIC if f"`{name}" not in text] == []
