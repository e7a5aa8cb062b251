"""Every kernel against the reference, on seeded problems."""

from itertools import cycle, product

import numpy as np
import pytest

import convjit
from tests.cases import FLOATS, LARGE, OPERATIONS, Operand, for_cases, layer, pairings, reaching, samples, search
from tests.checks import COMPILED, CPU, QUICK, assert_matches_reference, check
from tests.kernels import KERNELS, expected_of
from tests.memory import WRITEABLE_ORDERS, guards_intact, place
from tests.targets import REFERENCE, TARGETS, Target

EDGES = [*range(1, 20), *(edge + step for edge in (24, 28, 32, 48, 64, 96, 128, 256) for step in (-1, 0, 1))]


def test_every_expected_kernel_exists():
    assert {target.kernel for target in CPU} - {None} == set(KERNELS["cpu"])


@pytest.mark.parametrize("target", [target for target in TARGETS if target.kernel not in (None, "omit")], ids=str)
def test_a_kernel_takes_what_is_expected_of_it(target):
    expected = expected_of(target)
    assert expected.takes
    for operation in expected.takes:
        assert samples(target, operation, 1)
    for precision in expected.precisions:
        assert samples(target, expected.takes[0], 1, precisions=(precision,))
    for dtype in set(FLOATS) - set(expected.declines):
        assert samples(target, expected.takes[0], 1, dtypes=(dtype,), mixed_types=False)


@pytest.mark.parametrize(("target", "operation"), pairings(COMPILED, OPERATIONS), ids=str)
def test_small_problems(target, operation, effort):
    for_cases(target, operation, 30 * effort)(lambda case: check(target, case))


@pytest.mark.parametrize(("target", "operation"), pairings(QUICK, OPERATIONS), ids=str)
def test_large_problems(target, operation, effort):
    cases = [case for space in LARGE.values() for case in search(target, operation, effort, space)]
    assert cases
    for case in cases:
        check(target, case)


@pytest.mark.parametrize(("target", "operation"), pairings(QUICK, ("conv", "conv_grad_weight")), ids=str)
def test_sizes_on_tile_and_vector_edges(target, operation):
    cases = [
        layer(size, (3, 3), *channels, operation, layout=layout, padding="SAME", padding_mode="reflect")
        for n, layout in product(EDGES, ("channels_last", "channels_first"))
        for size, *channels in (
            ((n, 5), 1, 16, 16),
            ((3, n), 1, 16, 16),
            ((3, 5), 1, n, 16),
            ((3, 5), 1, 16, n),
            ((3, 5), n, 1, 1),
            ((3, n), 16, 1, 1),
            ((n, 9), 1, 1, 1),
            ((3, n), 1, 1, 1),
        )
    ]
    for case in reaching(target, cases):
        check(target, case)


@pytest.mark.parametrize(("target", "operation"), pairings(TARGETS, [o for o in OPERATIONS if o != "pad"]), ids=str)
def test_out_is_filled_and_nothing_else_is_written(target, operation, effort):
    for case, order in zip(samples(target, operation, 8 * effort), cycle(WRITEABLE_ORDERS)):
        arguments = case.arguments()
        out = place(np.ones_like(REFERENCE.run(case.function, **arguments)), order)
        before = [arguments[name].tobytes() for name in case.operands]
        with target.active():
            assert target.call(case.function, **arguments, out=out, backend=target.backend) is out
        assert_matches_reference(out, case, arguments)
        assert guards_intact(out), case
        assert before == [arguments[name].tobytes() for name in case.operands], case


@pytest.mark.parametrize(("target", "operation"), pairings(TARGETS, ["conv"], dtypes=("float64",)), ids=str)
def test_gradients_are_the_adjoints_of_the_convolution(target, operation, effort):
    @for_cases(target, operation, 15 * effort, dtypes=("float64",), mixed_types=False, epilogue=False)
    def _(case):
        options = case.arguments()
        x, w, _ = options.pop("x"), options.pop("w"), options.pop("activation")
        options["backend"] = target.backend
        y = target.run(case.function, x=x, w=w, **case.options | {"activation": None})
        dy = np.random.default_rng(1).standard_normal(y.shape)
        with target.active():
            dx = target.call(convjit.conv_grad_input, dy, w, x.shape, **options)
            dw = target.call(convjit.conv_grad_weight, x, dy, w.shape, **options)
            linear = y - target.call(case.function, x=np.zeros_like(x), w=w, **options)  # a constant border is affine
        tolerance = 1e-12 * np.sqrt(y.size * w.size)
        assert np.vdot(dx, x) == pytest.approx(np.vdot(dy, linear), abs=tolerance)
        assert np.vdot(dw, w) == pytest.approx(np.vdot(dy, y), abs=tolerance)


@pytest.mark.parametrize("kernel", ["direct", "winograd"])
def test_planar_channels_under_every_dilation(kernel):
    for dilation, length in product((2, 3, 8, 9, 40), (50, 701)):
        case = layer((length,), (3,), 1, 19, 16, layout="channels_first", dilation=dilation, padding="SAME")
        check(Target("cpu", kernel), case)


@pytest.mark.parametrize("kernel", ["direct", "inner", "planar"])
def test_windows_with_gaps_between_them(kernel):
    for (stride, dilation), mode in product(((4, 1), (7, 2)), ("zeros", "reflect")):
        options = {"stride": stride, "dilation": dilation, "padding": 2, "padding_mode": mode}
        check(Target("cpu", kernel), layer((23, 40, 37), (2, 3, 3), 1, 2, 3, layout="channels_first", **options))


def test_planar_rows_that_are_read_in_place():
    for size, padding in product(((16,), (241,), (40_003,), (3, 17), (300, 700), (9, 21, 35)), ("VALID", "SAME")):
        case = layer(size, (3,) * len(size), 2, 3, 2, layout="channels_first", padding=padding, batch=2)
        check(Target("cpu", "planar"), case)


def test_inner_products_of_any_length():
    for inputs, outputs, taps in (15, 1, 3), (33, 7, 1), (700, 2, 5), (5000, 3, 1), (16, 9, 150):
        check(Target("cpu", "inner"), layer((170,), (taps,), 2, inputs, outputs, padding="SAME"))


@pytest.mark.parametrize("outputs", [3, 13, 20, 39, 150])
def test_shallow_sums_finish_each_output_once(outputs):
    for kernel, groups, inputs in ((1, 1), 1, 5), ((3, 3), 2, 1):
        case = layer((9, 21), kernel, groups, inputs, outputs, padding="SAME")
        case.operands["bias"] = Operand((groups * outputs,), "float32")
        check(Target("cpu", "shallow"), case.with_options(activation=("prelu", np.linspace(0, 1, groups * outputs))))


@pytest.mark.parametrize("mode", ["zeros", "constant", "reflect", "symmetric", "replicate", "circular"])
def test_a_few_pixels_copy_their_windows_rather_than_pack_many_weights(mode):
    options = {"layout": "channels_first", "padding_mode": mode} | ({"padding_value": 3} if mode == "constant" else {})
    for sizes, window in (
        (((3, 4), (3, 2), 2, 130, 150), {"padding": (1, 2), "stride": 2, "dilation": (1, 2)}),
        (((7,), (5,), 1, 200, 301), {"padding": 3, "stride": 3, "batch": 2}),
    ):
        case = layer(*sizes, **window, **options)
        assert Target("cpu").planned(case.function, **case.arguments())[-2:] == ["copy", "inner"]
        check(Target("cpu"), case)


def test_short_strided_rows():
    for stride, outputs in product((2, 3, 5), (1, 2, 7, 15)):
        size = 3, (outputs - 1) * stride + 1
        check(Target("cpu", "planar"), layer(size, (2, 1), 1, 2, 2, layout="channels_first", stride=(1, stride)))


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_depthwise_windows_far_apart(layout):
    for taps, stride, channels in (11, 8, 5), (3, 5, 19):
        case = layer((30, 125), (taps, taps), channels, 1, 1, stride=stride, padding="SAME", layout=layout)
        check(Target("cpu", "depthwise"), case)
