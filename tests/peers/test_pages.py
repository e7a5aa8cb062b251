"""The pages that need other libraries say what happens: their tables and examples are run as they are written."""

from functools import partial
from itertools import product, takewhile
from math import ceil, floor
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy import ndimage

import convjit
from tests.doc_examples import run_examples
from tests.peers.porting import LIBRARIES, evaluate

DOCS = Path(__file__).parents[2] / "docs"
PADDING = (DOCS / "padding.md").read_text(encoding="utf-8")


def table(start):
    """The cells of each row of the table whose header begins with `start`, without their backticks."""
    lines = takewhile(bool, PADDING[PADDING.index(f"\n| {start} |") + 1 :].splitlines()[2:])
    return [[cell.replace("`", "") for cell in line[2:-2].split(" | ")] for line in lines]


@pytest.mark.parametrize("page", ["../README.md", "padding.md", "pytorch.md", "freeze.md"])
def test_examples(page):
    assert run_examples(DOCS / page) == (DOCS / page).read_text(encoding="utf-8").count("```python")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("library", "theirs", "ours"), [(name, *row) for name in LIBRARIES for row in table(name)])
def test_porting_row(library, theirs, ours):
    make_names, options = LIBRARIES[library]
    for size, kernel in ((8, 11), (3, 4)), ((9, 10), (4, 5)):
        names = make_names(size, kernel)
        expected = evaluate(theirs, names, size)
        name = ours.partition("(")[0]
        for backend in "numpy", "cpu":
            result = np.asarray(eval(ours, names | {name: partial(getattr(convjit, name), backend=backend, **options)}))
            assert result.shape == expected.shape
            np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("names", "before", "after", "outputs"), table("`padding` | `before`"))
def test_size_formulas(names, before, after, outputs):
    for name, n, k, stride, dilation in product(eval(f"[{names}]"), range(7, 13), range(1, 5), (1, 2, 3), (1, 2)):
        values = {"n": n, "k": k, "stride": stride, "dilation": dilation, "ceil": ceil, "floor": floor}
        values["span"] = (k - 1) * dilation + 1
        values["total"] = max((ceil(n / stride) - 1) * stride + values["span"] - n, 0)
        options = {"padding": name, "stride": stride, "dilation": dilation}
        assert convjit.resolve_padding(n, k, **options) == (eval(f"{before}, {after}", values),)
        assert convjit.output_shape((n,), (k,), **options) == (eval(outputs, values),)


@pytest.mark.parametrize(("mode", "picture", "numpy", "scipy", "opencv"), table("`padding_mode`"))
def test_mode_pictures_and_names(mode, picture, numpy, scipy, opencv):
    x, value = np.array([1.0, 2, 3, 4]), 5 * ("v" in picture)
    constant = {"constant_values": value} if numpy == "constant" else {}
    neighbours = [ndimage.correlate1d(x, np.eye(7)[tap], mode=scipy, cval=value) for tap in (0, 6)]
    results = [
        convjit.pad(x, [3], padding_mode=eval(mode), padding_value=value),
        np.pad(x, 3, numpy, **constant),
        np.r_[neighbours[0][:3], neighbours[0][3], x[1:3], neighbours[1]],
        cv2.copyMakeBorder(x[None], 0, 0, 3, 3, getattr(cv2, f"BORDER_{opencv}"), value=value)[0],
    ]
    assert [result.tolist() for result in results] == [list(map("0abcdv".index, picture.split()))] * 4
