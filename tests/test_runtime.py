"""The CPU's calling convention, plans of many passes, the short way through a call, and `explain`."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import pytest
from numba import TypingError

import convjit
from convjit import dispatch
from convjit.backend.cpu.runtime.jit import routine
from convjit.backend.cpu.runtime.memory import List, Tables
from convjit.problem import FIRST, OPERATIONS, OUT, SECOND, Spec
from tests.cases import OPERATIONS as KINDS
from tests.cases import samples
from tests.checks import assert_same
from tests.targets import Target


class Three(Protocol):
    def __call__(self, words: List, first: int, second: int) -> int: ...


class Holder(NamedTuple):
    three: Three
    words: List


class One(Protocol):
    def __call__(self, holder: Holder) -> int: ...


def too_few(holder: Holder) -> int:
    return holder.three(holder.words, 1)


def a_word_for_a_record(holder: Holder) -> int:
    return holder.three(holder.words.address, 1, 2)


def a_record_for_a_word(holder: Holder) -> int:
    return holder.three(holder.words, holder.words, 2)


@routine
def one_routine(name: str) -> One:
    return globals()[name]


@pytest.mark.parametrize("name", ["too_few", "a_word_for_a_record", "a_record_for_a_word"])
def test_a_call_that_does_not_fit_its_signature_does_not_compile(name):
    with pytest.raises(TypingError, match=r"Three takes|Three must be"):
        one_routine(name)


def right(holder: Holder) -> int:
    return holder.three(holder.words, 1, 2)


def test_a_routine_must_fit_its_signature_and_its_field():
    @routine
    def three_routine() -> Three:
        return right

    with pytest.raises(TypeError, match="does not fit the signature Three"):
        three_routine()
    with pytest.raises(TypeError, match="three takes a routine of signature Three"):
        Tables().add(Holder(one_routine("right"), List(0, 0)))


@pytest.mark.parametrize("packs", [None, {}], ids=["packed at each call", "kept"])
def test_one_plan_runs_many_passes_over_many_buffers(packs):
    rng, count = np.random.default_rng(0), 12
    x = rng.integers(-2, 3, (1, 40, 40, 16)).astype(np.float64)
    weights, out = [rng.integers(-1, 2, (3, 3, 16, 16)).astype(np.float64) for _ in range(count)], np.empty_like(x)
    specs = [Spec(array.shape, array.strides, array.dtype) for array in (x, weights[0])]
    (layer,) = OPERATIONS["conv2d"].describe([*specs, None, None, None], {"padding": "SAME"}).problems
    slots = [FIRST, *[-1 - number % 2 for number in range(count - 1)], SECOND]
    problems = [
        replace(
            layer,
            x=layer.x._replace(slot=slots[number]),
            y=layer.y._replace(slot=slots[number + 1]),
            w=layer.w._replace(slot=OUT + number),
            reuses_weights=True,
        )
        for number in range(count)
    ]
    run, expected = dispatch.link(problems, "cpu"), x
    for w in weights:
        expected = convjit.conv2d(expected, w, padding="SAME", backend="numpy")
    for _ in range(2):
        run([x, out, None, None, *weights], packs)
        assert_same(out, expected)


def test_a_repeated_call_still_sees_what_has_changed():
    x, w, out = np.arange(12.0).reshape(3, 4), np.ones((2, 2)), np.empty((2, 3))
    for _ in range(3):
        expected = convjit.conv2d(x, w, out=out, stride=(1, 1)).copy()
    for other in w.astype(np.float32), w.astype(">f8"), w[::-1], np.ones((2, 2), int), w.tolist():
        assert_same(convjit.conv2d(x, other, out=out, stride=(1, 1)), expected)
    assert_same(convjit.conv2d(x, w, out=np.empty((3, 2)).T, stride=(1, 1)), expected)
    for bad in x.ravel()[6:].reshape(2, 3), np.broadcast_to(out, (2, 3)), np.empty((3, 2)), out.astype(np.float32):
        with pytest.raises((ValueError, TypeError), match="out"):
            convjit.conv2d(x, w, out=bad, stride=(1, 1))
    with pytest.raises(TypeError, match="stride"):
        convjit.conv2d(x, w, out=out, stride=(1.0, 1.0))


def test_numpy_numbers_with_the_same_bytes_are_different_options():
    x = np.zeros(1, np.float32)
    for value in [np.float32(1), np.float32(1).view(np.int32)] * 3:
        assert convjit.pad(x, 1, padding_mode="constant", padding_value=value)[0] == value


@pytest.mark.parametrize("operation", KINDS)
def test_explain_names_the_kernels_that_any_call_runs(operation):
    for case in samples(Target("cpu"), operation, 10):
        function, arguments = getattr(convjit, case.name), case.spelled(case.arguments())
        text = convjit.explain(function, **arguments)
        with Target("cpu").active() as chosen:
            function(**arguments)
        assert {line.split(":")[0].strip() for line in text.splitlines() if line.endswith(": chosen")} == {*chosen}


def test_explain_knows_that_a_conv_packs_once():
    x, w = np.ones((1, 6, 6, 512), np.float32), np.ones((3, 3, 512, 512), np.float32)
    layer = convjit.Conv(w, padding="SAME")
    with Target("cpu").active() as chosen:
        layer(x)
    assert f"{chosen[0]}: chosen" in convjit.explain(layer, x) != convjit.explain(x, w, padding="SAME")
