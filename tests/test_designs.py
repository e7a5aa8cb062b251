"""The choices that the CPU's layer kernels make within themselves: each is reached, and matches the reference."""

from unittest.mock import patch

import numpy as np
import pytest

from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import dense, depthwise, forward
from convjit.backend.cpu.tiling import jobs
from convjit.backend.cpu.transfer import pack
from convjit.backend.cpu.transfer.move import find_pattern
from tests.cases import Operand, layer
from tests.checks import assert_matches_reference, assert_same, check
from tests.targets import Target

LAYOUTS = "channels_last", "channels_first"


@pytest.fixture
def two_threads(monkeypatch):
    """Plans are made as for two threads, however small the pass or the machine. Costs are found with no cycles."""
    for module in dense, jobs:
        monkeypatch.setattr(module, "useful_threads", lambda cycles: 2 if cycles else 1)


def design_of(kernel, case):
    """Check the case on the kernel, and return how it was staged and cut."""
    with patch.object(forward, "plan_source", wraps=forward.plan_source) as plan_source:
        check(Target("cpu", kernel), case)
    _, staging, tiling, _ = plan_source.call_args.args
    return staging, tiling


def test_a_depthwise_tile_fits_its_row():
    cases = [layer((5, 2 * outputs), (5, 5), 19, 1, 1, stride=2, padding=2) for outputs in (1, 8, 14, 27)]
    assert {design_of("depthwise", case)[1].cuts.x.unit for case in cases} == {1, *tuning.SHORT_POSITIONS}


@pytest.mark.parametrize("size", [(700,), (20, 30)])
def test_narrow_depthwise_pixels_are_prefetched(size, monkeypatch):
    monkeypatch.setattr(tuning, "NARROW_CACHED_BYTES", 0)
    with patch.object(depthwise, "_Ahead", wraps=depthwise._Ahead) as ahead:
        check(Target("cpu", "depthwise"), layer(size, (3,) * len(size), 3, 1, 1, padding=1, dilation=2))
    assert ahead.call_args.args


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_copy_of_a_volume_skips_its_rows_of_padding(layout):
    case = layer((5, 6, 21), (5, 5, 5), 1, 3, 16, layout=layout, padding=2, stride=(1, 2, 1))
    staging, _ = design_of("direct", case)
    assert (staging.dense, staging.marks_zeros) == (True, True)
    arguments = case.arguments()
    arguments["w"].flat[0] = np.inf  # which makes NaN of the padding
    assert_matches_reference(Target("cpu", "direct").run(case.function, **arguments), case, arguments)


def test_few_planes_are_copied_densely_under_windows_that_lie_apart():
    staging, _ = design_of("direct", layer((20, 70), (3, 3), 1, 4, 16, layout="channels_first", stride=6))
    assert staging.dense


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("outputs", [41, 114])
def test_threads_share_out_many_weights_though_their_blocks_overlap(layout, outputs):
    case = layer((6,), (3,), 1, 300, outputs, layout=layout, padding=1)
    case.operands["bias"] = Operand((outputs,), "float32")
    case.operands["residual"] = Operand((1, 6, outputs) if layout == LAYOUTS[0] else (1, outputs, 6), "float32")
    bands = [band.channels.outputs for band in design_of("direct", case)[1].bands]
    assert (len(bands), sum(bands)) == (2, outputs)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kernel", ["winograd", "inner"])
def test_other_kernels_share_out_many_weights_evenly(kernel):
    _, tiling = design_of(kernel, layer((4, 4), (3, 3), 1, 48, 124, padding=1))
    first, second = (band.channels.outputs for band in tiling.bands)
    assert abs(first - second) < 16


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kernel", ["direct", "shallow", "planar"])
def test_threads_take_whole_planes_where_those_are_small(kernel):
    _, tiling = design_of(kernel, layer((6, 7), (1, 1), 1, 3, 300, layout="channels_first"))
    assert (tiling.stacks, len(tiling.bands)) == (1, 2)


def test_a_few_taps_are_packed_in_squares_of_inputs(monkeypatch):
    monkeypatch.setattr(tuning, "EMPTY_SQUARE", 1)
    with patch.object(pack, "mover", wraps=pack.mover) as mover:
        check(Target("cpu", "direct"), layer((6,), (3,), 1, 37, 20, layout="channels_first"))
    assert mover.call_args.args[1].ways(0) == 3


def test_planar_bands_of_interleaved_channels_take_turns_on_a_stack():
    _, tiling = design_of("planar", layer((70, 70), (3, 3), 27, 1, 3))
    assert min(tiling.stacks, len(tiling.bands)) > 1


def test_narrow_and_whole_planar_tiles_give_the_same_bits():
    case = layer((425,), (40,), 1, 1, 1, layout="channels_first")
    arguments = case.arguments()
    whole = Target("cpu", "planar").run(case.function, **arguments)
    narrow = Target("cpu", "planar").run(case.function, **arguments | {"x": arguments["x"][..., :60]})
    assert_same(narrow, whole[..., : narrow.shape[-1]])


def test_a_few_interleaved_outputs_are_packed_by_shuffles():
    with patch.object(pack, "mover", wraps=pack.mover) as mover:
        check(Target("cpu", "inner"), layer((4, 4), (3, 3), 1, 37, 3))
    assert find_pattern(*mover.call_args.args[:3]).name == "deinterleave"


def test_a_dilated_window_is_cut_into_sub_grids_where_its_products_are_few():
    few, many = (layer((9, 9, 9), (3, 3, 3), 1, inputs, 16, dilation=3, padding=3) for inputs in (1, 32))
    assert [design_of("direct", case)[1].cuts.y.subgrids for case in (few, many)] == [3, 1]


def test_a_strided_planar_row_stays_whole_rather_than_fall_into_many_sub_grids():
    case = layer((4, 90), (1, 3), 1, 17, 16, layout="channels_first", stride=(1, 3), dilation=(1, 16))
    assert design_of("direct", case)[1].cuts.x.subgrids == 1
