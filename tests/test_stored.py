"""Objects that version 0.1.0 pickled open whole, and give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest

STORED = Path(__file__).parent / "data" / "v0.1.0"


@pytest.mark.parametrize("number", range(4))
def test_a_pickled_conv(number):
    conv, text, x, expected = pickle.loads((STORED / "convs.pickle").read_bytes())[number]
    assert repr(conv) == text
    np.testing.assert_allclose(conv(x), expected, rtol=1e-6, strict=True)
