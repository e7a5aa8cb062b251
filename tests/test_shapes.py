"""The functions that answer without computing: shapes, padding, coverage, receptive fields and `explain`."""

import numpy as np
import pytest

import convjit
from tests.cases import MODES, TINY, for_cases, layer, pairings, samples
from tests.checks import assert_same
from tests.targets import REFERENCE, TARGETS

ONE_IMAGE = {"batches": (1,), "channels": ((1, 1, 1),), "modes": tuple(mode for mode in MODES if mode != "constant")}


def geometry(case):
    """The input's and the kernel's spatial size, and the options that place the window."""
    x, w = case.operands["x"].shape, case.operands["w"].shape
    size, kernel = (x[1:-1], w[:-2]) if case.options["layout"] == "channels_last" else (x[2:], w[2:])
    return size, kernel, {name: case.options[name] for name in ("padding", "stride", "dilation")}


def test_output_shape_is_the_shape_of_the_result():
    @for_cases(REFERENCE, "conv", 60, TINY)
    def _(case):
        shape = convjit.output_shape(case.operands["x"].shape, case.operands["w"].shape, **case.options)
        assert shape == REFERENCE.run(case.function, **case.arguments()).shape


def test_resolved_padding_means_the_same():
    @for_cases(REFERENCE, "conv", 60, TINY, **ONE_IMAGE)
    def _(case):
        size, kernel, window = geometry(case)
        numbers = case.with_options(padding=convjit.resolve_padding(size, kernel, **window))
        assert_same(*(REFERENCE.run(each.function, **each.arguments()) for each in (case, numbers)))


def test_coverage_is_the_gradient_of_ones():
    @for_cases(REFERENCE, "conv", 60, TINY, **ONE_IMAGE)
    def _(case):
        size, kernel, window = geometry(case)
        window["padding_mode"] = case.options["padding_mode"]
        x_shape, w = (*size, 1), np.ones((*kernel, 1, 1), int)
        dy = np.ones(convjit.output_shape(x_shape, w.shape, **window), int)
        gradient = REFERENCE.run(convjit.conv_grad_input, dy, w, x_shape, **window)
        assert_same(convjit.coverage(size, kernel, **window), gradient[..., 0])


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("valid", (0, 0)), ("SAME", (2, 3)), ("SAME_LOWER", (3, 2)), ("FULL", (6, 6)), ("CAUSAL", (6, 0)), (-1, (-1, -1))],
)
def test_resolve_padding(padding, expected):
    assert convjit.resolve_padding(10, 3, padding=padding, stride=2, dilation=3) == (expected,)


def test_same_never_crops():
    assert convjit.resolve_padding((10, 10), 1, padding="SAME", stride=5) == ((0, 0), (0, 0))


def test_a_receptive_field_is_what_an_output_sees():
    layers = [
        {"kernel": 5, "stride": 2, "padding": "SAME"},
        {"kernel": 2, "dilation": 3, "padding": 1},
        {"kernel": 3, "stride": 3},
    ]
    seen, middle = np.eye(96)[..., None], 8  # a batch of impulses
    for step, field in zip(layers, convjit.receptive_field(layers, 96), strict=True):
        options = dict(step)
        seen = REFERENCE.run(convjit.conv1d, seen, np.ones((options.pop("kernel"), 1, 1)), **options)
        first, last = np.flatnonzero(seen[:, middle])[[0, -1]]
        assert (field.field, field.size) == (last - first + 1, seen.shape[1])
        assert field.offset + middle * field.jump == (first + last) / 2
    assert convjit.receptive_field(layers)[-1] == field._replace(size=None)


def test_a_receptive_field_per_axis():
    (field,) = convjit.receptive_field([{"kernel": (3, 1), "stride": 2}], (9, 8))
    assert field == ((3, 1), (2, 2), (1.0, 0.0), (4, 4))


@pytest.mark.parametrize(("target", "operation"), pairings(TARGETS, ["conv"]), ids=str)
def test_explain_names_the_kernel_that_runs(target, operation):
    for case in samples(target, operation, 8):
        chosen = target.planned(case.function, **case.arguments())
        with target.active():
            assert f"{chosen[0]}: chosen" in convjit.explain(**case.arguments(), backend=target.backend)


def test_explain_says_why_a_kernel_declines():
    text = convjit.explain(**layer((8, 8), (3, 3), 1, 32, 32, padding=1, precision="highest").arguments())
    assert "8x8x32 float32 -> 8x8x32 float32, kernel 3x3" in text
    assert "back end: cpu" in text
    assert "declines, since" in text


def test_explain_an_empty_batch():
    assert "nothing runs" in convjit.explain(np.ones((0, 4, 1)), np.ones((3, 1, 1)))


def test_backends_say_whether_they_can_run():
    statuses = convjit.backends()
    assert statuses["cpu"].available
    for name, status in statuses.items():
        if status.available:
            assert convjit.conv1d([1.0, 2], [1, 10], backend=name.upper()).tolist() == [21]
        else:
            with pytest.raises(convjit.BackendUnavailableError):
                convjit.conv1d([1.0, 2], [1, 10], backend=name)
        assert status.detail
