"""Transposes whose stride is long, or whose kernel is larger than their input."""

from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest

from convjit.backend.cpu import tuning
from tests.cases import Operand, layer
from tests.checks import assert_matches_reference, check
from tests.targets import TARGETS

SCATTER, DEPTHWISE = (next(t for t in TARGETS if t.kernel == name) for name in ("scatter", "depthwise-transpose"))
# Their packages have functions of the same name.
SCATTER_PLAN, DEPTHWISE_PLAN = (
    import_module(f"convjit.backend.cpu.kernels.{name}.plan") for name in ("scatter", "depthwise_transpose")
)
LAYOUTS = ("channels_last", "channels_first")

# The result's size, the kernel, groups, and the outputs and inputs of each; then options.
SHAPES = {
    "overlapping": (((150, 700), (18, 18), 1, 3, 5), {"stride": 9, "padding": (4, 7), "batch": 2}),
    "gaps": (((100, 90), (9, 10), 3, 1, 2), {"stride": 11, "padding": "SAME"}),
    "depthwise": (((40, 70), (7, 7), 37, 1, 1), {"stride": 3, "padding": 2}),
    "deep": (((40, 37), (10, 10), 1, 96, 150), {"stride": 9}),
    "solid": (((41, 50, 60), (10, 10, 10), 1, 2, 3), {"stride": 5, "padding": 2}),
    "signal": (((150_000,), (200,), 1, 1, 7), {"stride": 70, "padding": "FULL"}),
    "mostly kernel": (((30, 31), (23, 23), 1, 2, 3), {"batch": 9}),
    "dilated": (((90, 90), (9, 9), 2, 3, 2), {"stride": 9, "dilation": 2}),
    "folded": (((50, 60), (12, 12), 1, 2, 3), {"stride": 9, "padding": 5, "padding_mode": "reflect"}),
}
FEW_COLUMNS = {
    "strided": (((70, 130), (3, 3), 2, 2, 40), {"stride": 3, "dilation": 8, "padding": 5}, "vector"),
    "adjacent": (((30, 150), (2, 2), 1, 1, 50), {"dilation": 17, "padding": (3, 9), "batch": 3}, "pixels"),
    "few pixels": (((9, 15), (1, 1), 1, 2, 60), {"stride": 2}, "vector"),
}
DEPTHWISE_SHAPES = {
    "bilinear": (((100, 400), (32, 32), 21), {"stride": 16, "padding": 8}),
    "uneven": (((40, 700), (7, 45), 3), {"stride": (3, 20), "padding": (2, 31), "batch": 2}),
    "gaps": (((100, 90), (9, 10), 37), {"stride": 11, "padding": "SAME"}),
    "dilated": (((70, 90), (5, 4), 18), {"stride": (4, 3), "dilation": (6, 5), "padding": 3}),
    "bands": (((9, 23), (3, 3), 1100), {"stride": 2, "padding": 1}),
    "solid": (((21, 30, 40), (5, 4, 3), 5), {"stride": 2, "padding": 1}),
    "signal": (((150_000,), (200,), 2), {"stride": 70, "padding": "FULL"}),
    "image": (((20, 150), (3, 3), 3), {"stride": 2, "padding": 1}),
    "dilated image": (((20, 150), (2, 4), 2), {"stride": 3, "dilation": 2, "padding": (1, 4)}),
}


def transpose(sizes, **options):
    case = layer(*sizes, "conv_transpose", **options)
    case.operands["bias"] = Operand((sizes[2] * sizes[3],), "float32")
    return case.with_options(activation=("prelu", np.linspace(0, 1, sizes[2] * sizes[3])))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SHAPES)
def test_scatter(name, layout):
    sizes, options = SHAPES[name]
    check(SCATTER, transpose(sizes, **options, layout=layout))


@pytest.mark.parametrize("name", FEW_COLUMNS)
def test_few_columns_take_pixels_in_the_lanes_and_add_to_the_result_itself(name):
    sizes, options, kind = FEW_COLUMNS[name]
    with (
        patch.object(SCATTER_PLAN, "Scatter", wraps=SCATTER_PLAN.Scatter) as record,
        patch.object(SCATTER_PLAN, "add_routine", wraps=SCATTER_PLAN.add_routine) as adding,
    ):
        check(SCATTER, transpose(sizes, **options, layout="channels_first"))
    assert record.call_args.kwargs["product"].pixel_lanes
    assert record.call_args.kwargs["in_place"]
    assert adding.call_args.args[-1] == kind


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_weights_for_a_few_pixels_are_packed_a_slab_at_a_time(layout, monkeypatch):
    monkeypatch.setattr(tuning, "CACHED_WEIGHT_BYTES", 0)
    case = transpose(((7, 9), (4, 4), 2, 128, 21), stride=2, padding=1, layout=layout)
    with patch.object(SCATTER_PLAN, "Scatter", wraps=SCATTER_PLAN.Scatter) as record:
        check(SCATTER, case)
    assert record.call_args.kwargs["packed"].is_late


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DEPTHWISE_SHAPES)
def test_depthwise(name, layout):
    sizes, options = DEPTHWISE_SHAPES[name]
    check(DEPTHWISE, transpose((*sizes, 1, 1), **options, layout=layout))


@pytest.mark.parametrize("spoiled", ["x", "w"])
@pytest.mark.parametrize("name", ["image", "dilated image"])
def test_cells_that_share_a_vector_keep_an_infinity_apart(name, spoiled):
    sizes, options = DEPTHWISE_SHAPES[name]
    case = layer(*sizes, 1, 1, "conv_transpose", **options)
    arguments = case.arguments()
    arguments[spoiled].flat[[0, arguments[spoiled].size // 2 + 7, -1]] = np.inf
    with patch.object(DEPTHWISE_PLAN, "row_routine", wraps=DEPTHWISE_PLAN.row_routine) as tiles:
        assert_matches_reference(DEPTHWISE.run(case.function, **arguments), case, arguments)
    assert tiles.call_args.args[1].periods > 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_pixel_takes_one_product(target, layout):
    case = transpose(((3, 4), (3, 4), 1, 2, 3), batch=2, layout=layout)
    check(target, case)
    plain = layer((3, 4), (3, 4), 1, 2, 3, "conv_transpose", batch=2, layout=layout)
    check(target, plain)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_passes_do_not_grow_with_the_stride(target, layout):
    case = layer((19, 21), (10, 11), 1, 2, 2, "conv_transpose", stride=9, layout=layout)
    arguments = case.arguments()
    arguments["w"].flat[7] = np.inf
    with target.active() as chosen:
        result = target.call(case.function, **arguments, backend=target.backend)
    assert len(chosen) == 1
    assert_matches_reference(result, case, arguments)
