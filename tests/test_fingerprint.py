"""The key that finds a small call's plan must tell apart any two calls that differ."""

import numpy as np
import pytest

import convjit
from convjit.backend.cpu.runtime.fingerprint import fingerprinter
from tests.checks import assert_same

X = np.zeros((2, 3), np.float32)


def key(*operands, **options):
    return fingerprinter()(convjit, operands, options)


def test_unlike_options_have_unlike_keys():
    def values():
        return [
            None, True, False, 0, 1, -1, 2**40, -(2**63), 0.0, -0.0, 1.0, "", "a", "a\0", "abcdefgh", "abcdefghi", "é",
            b"", b"a", (), [], {}, (1,), [1], ((1,), 1), ((1, 1),), (1, (1,)), {"a": 1}, {"b": 1}, ("a", 1), ("a", "b"),
            ("ab", ""), np.float32, np.float64, np.dtype("f4"), np.dtype("i4"), np.zeros(2, "f4"), np.zeros(2, "i4"),
            np.ones(2, "i4"), np.zeros((2, 1), "i4"), np.zeros(0), np.zeros(()),
        ]  # fmt: skip

    keys = [key(X, option=value) for value in values()]
    assert len(set(keys) - {b""}) == len(keys)
    assert keys == [key(X, option=value) for value in values()]


def test_an_operand_counts_by_its_layout_alone():
    assert key(X) == key(X + 1)
    others = X.T, X[:, ::-1], X[None], X.view(np.int32), X.astype(">f4"), None
    assert len({key(X), key(X, None), *map(key, others)}) == 2 + len(others)


def endless():
    nested = []
    nested.append(nested)
    return nested


@pytest.mark.parametrize(
    "value",
    [2**64, "\ud800", "a" * 9000, [0] * 9000, endless(), np.int64(1), np.zeros(9000), X.T, np.array([None]), range(2)],
    ids=lambda value: type(value).__name__,
)
def test_what_it_cannot_describe_has_an_empty_key(value):
    assert key(X, option=value) == key(X, [value]) == b""


def test_a_repeated_call_sees_options_of_every_kind():
    x = np.arange(24.0).reshape(4, 6)
    for window in [2, np.int64(3), np.array([1, 2]), np.array([2, 1]), [np.int8(2), 3]] * 3:
        assert_same(convjit.max_pool2d(x, window), convjit.max_pool2d(x, window, backend="numpy"))
    with pytest.raises(TypeError, match="window"):
        convjit.max_pool2d(x, 2.0)
