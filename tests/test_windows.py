"""Pools and separable filters with long windows: their values, and that their cost does not grow with the window."""

import random
from dataclasses import replace
from itertools import product
from math import prod
from unittest.mock import patch

import numba
import numpy as np
import pytest

import convjit
from convjit import backend, dispatch
from convjit.backend import cpu, plain
from convjit.backend.cpu import tuning
from convjit.backend.cpu.kernels import lengthwise, separable
from convjit.backend.cpu.runtime import machine, memory, records
from convjit.backend.cpu.transfer import finish
from convjit.lowering import windows
from convjit.problem import OPERATIONS, Spec, temporaries
from tests.cases import SMALL, make_case
from tests.checks import DISPATCHED, assert_matches_reference, assert_same, check
from tests.targets import REFERENCE, Target

SEPARABLE = ("separable_filter", "max_pool", "min_pool", "avg_pool")
SLIDING = {"stride": 1, "padding": "SAME"}

SHORT = replace(SMALL, dtypes=("float32", "uint8"), mixed_types=False, channels=((1, 1, 1), (3, 1, 1)))
LONG = replace(
    SHORT,
    extents=(1, 9, 45),
    widths=(5, 40, 700),
    kernels=(1, 2, 5, 9, 17, 36, 67, 150),
    strides=(1, 1, 1, 1, 2, 6, 17),
    dilations=(1, 1, 1, 1, 3),
    channels=((1, 1, 1), (1, 1, 1), (3, 1, 1), (70, 1, 1)),
    orders=("C", "C", *SMALL.orders[-3:]),
)


def affordable(operation, space, count):
    """Seeded cases that the reference, which visits every tap, does quickly."""
    pick = random.Random(operation).choice
    for case in iter(lambda: make_case(pick, operation, space), None):
        x, *kernels = (operand.shape for operand in case.operands.values())
        window = case.options.get("window") or [taps for (taps,) in kernels]
        if prod(window) <= 700 and prod(window) ** 2 * prod(x) <= 1e9:
            yield case
            if not (count := count - 1):
                return


def passes_of(name, backend_name, shape, dtype="float32", **options):
    x = Spec.dense(shape, np.dtype(dtype))
    kernel = Spec.dense([sum(options["lengths"])], np.dtype("float32")) if "lengths" in options else None
    (problem,) = OPERATIONS[name].describe([x, kernel, None, None, None], options).problems
    return backend.load(backend_name).lower(problem, -1)


def planned(passes):
    return [dispatch.choose(cpu.KERNELS, part).plan(part) for part in passes]


@pytest.mark.parametrize("operation", SEPARABLE)
def test_long_windows(operation, effort):
    for case in affordable(operation, LONG, 40 * effort):
        check(Target("cpu"), case)


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
@pytest.mark.parametrize(("pool", "dtype"), [(convjit.max_pool1d, "uint8"), (convjit.avg_pool1d, "float32")])
def test_long_windows_side_by_side(pool, dtype, channels):
    x = np.random.default_rng(0).normal(100, 20, (2, 2100, channels)).astype(dtype)
    for window, stride, padding in (700, 700, 0), (2100, 1, 0), (301, 150, 9):
        result, expected = (pool(x, window, stride=stride, padding=padding, backend=name) for name in ("cpu", "numpy"))
        np.testing.assert_allclose(result, expected, rtol=2e-7)


@pytest.mark.parametrize("taps", [2, 3, 5])
@pytest.mark.parametrize("operation", SEPARABLE)
def test_small_square_windows(operation, taps, effort):
    space = replace(SHORT, ranks=(2,), widths=(48, 63, 65, 139), kernels=(taps,), strides=(1,), dilations=(1,))
    for case in affordable(operation, replace(space, orders=("C", "crop")), 6 * effort):
        check(Target("cpu", "separable"), case)


def test_a_square_window_with_one_output_in_a_row():
    x = np.random.default_rng(0).random((9, 200), np.float32)
    result = Target("cpu", "separable").run(convjit.max_pool2d, x, 5, stride=(1, 300))
    assert_same(result, REFERENCE.run(convjit.max_pool2d, x, 5, stride=(1, 300)))


def takes(flag, case):
    """Checks the case, and says whether the separable kernel gave it a design with that flag."""
    with patch.object(separable, "plan_step", wraps=separable.plan_step) as plan_step:
        check(Target("cpu"), case)
    return any(getattr(call.args[1], flag) for call in plan_step.call_args_list)


@pytest.mark.parametrize("operation", ["separable_filter", "max_pool", "avg_pool"])
def test_windows_far_apart_skip_their_gaps(operation, effort):
    space = replace(SHORT, widths=(700, 1500), kernels=(1, 2, 5), strides=(1, 150, 150), orders=("C", "crop"))
    assert sum(takes("skips_gaps", case) for case in affordable(operation, space, 15 * effort)) > 1


@pytest.mark.parametrize("operation", ["separable_filter", "max_pool", "avg_pool"])
def test_a_window_down_the_rows_alone_takes_one_fold(operation, effort):
    space = replace(SHORT, ranks=(1,), kernels=(2, 3, 7), channels=((67, 1, 1), (300, 1, 1)), orders=("C", "crop"))
    assert sum(takes("only_descends", case) for case in affordable(operation, space, 15 * effort)) > 1


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_small_images_are_interleaved(layout):
    x = np.random.default_rng(0).standard_normal((67, 3, 5, 4, 3), np.float32)
    for pool in convjit.avg_pool3d, convjit.max_pool3d:
        options = {"stride": 2, "padding": 1, "layout": layout}
        assert Target("cpu").planned(pool, x, 3, **options)[::2] == ["copy", "copy"]
        np.testing.assert_allclose(pool(x, 3, **options), REFERENCE.run(pool, x, 3, **options), atol=2e-7)


def test_images_of_one_pixel_are_not_interleaved():
    x = np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1, 1)
    assert_same(convjit.max_pool3d(x, 9, padding=4), x)


def test_a_small_volume_is_pooled_along_z_first():
    x, options = np.random.default_rng(0).random((18, 32, 8, 1), np.float32), {"padding": 4, "padding_mode": "zeros"}
    assert [part.taps for part in passes_of("avg_pool3d", "cpu", x.shape, window=8, **options)] == [8, 64]
    expected = REFERENCE.run(convjit.avg_pool3d, x, 8, **options)
    np.testing.assert_allclose(convjit.avg_pool3d(x, 8, **options), expected, 3e-7)


@pytest.mark.parametrize("shape", [(71, 73, 79, 1), (64, 72, 50, 3), (1, 1, 400_009, 1)], ids=str)
def test_a_lone_window_is_shared_out_in_few_blocks(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    first, _ = passes_of("max_pool3d", "cpu", shape, window=shape[:3])
    assert first.pixels < 200
    np.testing.assert_allclose(convjit.avg_pool3d(x, shape[:3])[0, 0, 0], x.mean((0, 1, 2), float), 2e-7)
    x[-1, -1, -1] = 2
    assert (convjit.max_pool3d(x, shape[:3]) == 2).all()


@pytest.mark.parametrize("space", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("operation", SEPARABLE)
def test_passes_for_each_axis_and_for_blocks_give_the_whole(operation, space, effort):
    for case in affordable(operation, space, 40 * effort):
        arguments = case.arguments()
        with patch.object(plain, "lower", lambda problem, spare: windows.separate(problem, spare, lambda _: False)):
            result = REFERENCE.run(case.function, **arguments)
        assert_matches_reference(result, case, arguments, "cpu")


@pytest.mark.parametrize("target", DISPATCHED, ids=str)
def test_every_back_end_runs_those_passes(target):
    rng = np.random.default_rng(0)
    signal, image = rng.random(150, np.float32), rng.random((5, 6), np.float32)
    calls = [
        (convjit.avg_pool1d, signal, 67, SLIDING),
        (convjit.max_pool1d, signal, 67, SLIDING),
        (convjit.separable_filter, image, [signal[:70], signal[70:]], {"padding_mode": "constant", "padding_value": 2}),
    ]
    for function, x, window, options in calls:
        result, expected = (each.run(function, x, window, **options) for each in (target, REFERENCE))
        np.testing.assert_allclose(result, expected, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint16"])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        *(((90, 400), window, SLIDING) for window in (2, 3, 7, 69, (1, 389))),
        ((90, 400), 4, {"stride": 2}),
        ((90, 400), 4, SLIDING),
        ((90, 400), 13, {"stride": 5, "padding": "SAME", "padding_mode": "reflect"}),
        ((1009, 1013), (1009, 1013), {}),
        ((1, 1_000_003), (1, 1_000_003), {}),
        ((1, 30_011, 3), (1, 30_011), {}),
        ((307, 311, 3), (307, 311), {}),
    ],
    ids=str,
)
def test_a_constant_averages_to_itself(shape, window, options, dtype):
    for value in (0.1, 1 / 3, 0.7, 41155, 255):
        x = np.full(shape, value).astype(dtype)
        assert (convjit.avg_pool2d(x, window, **options) == x.flat[0]).all()


@pytest.mark.parametrize(("shape", "window"), [((8, 60_000, 9), 60_000), ((1, 12_000, 32), 8000)], ids=str)
def test_long_double_means_keep_the_bound(shape, window):
    for value in 0.1, 1 / 3, 0.7, 1.1:
        np.testing.assert_allclose(convjit.avg_pool1d(np.full(shape, value), window, stride=1), value, 1e-13)


@pytest.mark.parametrize("stray", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("pool", [convjit.avg_pool2d, convjit.max_pool2d])
def test_a_stray_value_stays_inside_its_own_windows(pool, stray):
    x = np.random.default_rng(0).random((200, 700), np.float32)
    calm = pool(x, (41, 151), **SLIDING)
    x[100, 300] = stray
    reached = np.zeros(x.shape, bool)
    reached[80:121, 225:376] = True
    assert_same(pool(x, (41, 151), **SLIDING) != calm, reached)


def test_long_means_have_the_same_bits_on_one_thread():
    x, threads = np.random.default_rng(0).standard_normal((700, 1500)), numba.get_num_threads()
    calls = [lambda: convjit.avg_pool2d(x, 51, **SLIDING), lambda: convjit.avg_pool2d(x, x.shape)]
    shared = [call() for call in calls]
    numba.set_num_threads(1)
    try:
        for call, expected in zip(calls, shared, strict=True):
            assert_same(call(), expected)
    finally:
        numba.set_num_threads(threads)


def test_whole_taps_on_bytes_do_not_overflow():
    x = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (40, 70))
    for taps in [1, 2, 1], [3.0, -5.0, 3.0], [4, 4, 3], [5, 6, 5], [100, -100, 100]:
        result, expected = (
            convjit.separable_filter(x, [taps, taps], dtype="int32", backend=name) for name in ("cpu", "numpy")
        )
        assert_same(result, expected)


def test_kernels_with_the_same_bytes_or_new_values_are_told_apart():
    x, taps = np.ones((4, 4)), np.ones(2, np.float32)
    assert convjit.separable_filter(x, [taps, taps])[0, 0] == 4
    assert convjit.separable_filter(x, [taps, taps.view(np.int32)])[0, 0] == 4 * taps.view(np.int32)[0].item()
    assert convjit.separable_filter(x, [[taps[0]]])[0, 0] == 1
    assert convjit.separable_filter(x, [[taps.view(np.int32)[0]]])[0, 0] == taps.view(np.int32)[0]
    taps[0] = 2
    assert convjit.separable_filter(x, [taps, taps])[0, 0] == 9


def test_new_windows_strides_and_lengths_need_few_routines():
    used, words_of = set(), records.words_of

    def noting_routines(item):
        words = list(words_of(item))
        used.update(word for word in words if isinstance(word, records.Address))
        return words

    rng = random.Random(0)
    with patch.object(memory, "words_of", noting_routines):
        for _ in range(300):
            window, stride = (
                [rng.randint(2, rng.choice([9, 300])) for _ in range(2)],
                rng.choice([1, rng.randint(2, 40)]),
            )
            options = {"stride": stride, "padding": "SAME"}
            planned(passes_of("max_pool2d", "cpu", (600, 600), window=window, **options))
            planned(passes_of("separable_filter", "cpu", (600, 600), lengths=window, skip_zeros=False, **options))
    assert 0 < len(used) <= 40


@pytest.mark.parametrize("shape", [(8000, 8000), (1, 60_000_011), (6000, 6000, 3), (3000, 3000, 64)], ids=str)
def test_a_global_pool_reads_its_input_once_in_little_memory(shape):
    passes = passes_of("avg_pool2d", "cpu", shape, window=shape[:2])
    assert sum(part.pixels * part.taps for part in passes) < 1.01 * prod(shape[:2])
    assert len(passes) <= 5
    scratch = max(each.tables.scratch_bytes for each in planned(passes))
    assert 2 * scratch + sum(spec.nbytes for spec in temporaries(passes)) < 4 << 20


@pytest.mark.parametrize("lengths", [(81, 241, 241), (399, 399, 399), (1, 399, 399), (9, 9, 9)], ids=str)
@pytest.mark.parametrize("shape", [(60, 128, 128), (500, 2000, 2000)], ids=str)
def test_a_wide_filter_costs_the_sum_of_its_lengths_in_short_jobs(shape, lengths):
    passes = passes_of("separable_filter", "cpu", shape, lengths=lengths, skip_zeros=False)
    plans = planned(passes)
    assert sum(each.cycles for each in plans) < prod(shape) * (sum(lengths) + 30) / 2
    assert all(each.cycles / each.steps[-1].jobs <= 2 * tuning.MOST_CYCLES_PER_JOB for each in plans)


@pytest.mark.parametrize("target", [target for target in DISPATCHED if target.backend != "cpu"], ids=str)
def test_a_gpu_reads_each_cell_a_bounded_number_of_times(target):
    with target.environment():
        pools = [
            *(
                passes_of(name, target.backend, (2000, 2000), window=179, stride=1)
                for name in ("max_pool2d", "avg_pool2d")
            ),
            passes_of("avg_pool1d", target.backend, (4_000_000,), window=8009, stride=1),
        ]
        blur = passes_of("separable_filter", target.backend, (60, 128, 128), lengths=(81, 241, 241), skip_zeros=False)
    assert all(sum(part.pixels * part.taps for part in passes) < 100 * 4_000_000 for passes in pools)
    assert [part.taps for part in blur] == [81, 241, 241]


def test_a_repeated_separable_filter_sees_every_change():
    x, row = np.random.default_rng(0).integers(9, size=(6, 7)).astype(np.float32), np.array([1, 2, 1, 3], np.float32)
    padding, out = [[2, 1], [0, 3]], np.empty_like(x)

    def check(x, kernels, **options):
        expected = convjit.separable_filter(x, kernels, backend="numpy", padding=padding)
        for _ in range(3):
            assert_same(convjit.separable_filter(x, kernels, padding=padding, **options), expected)

    check(x, [row, row])
    row[1] = 0
    check(x, [row, row])
    padding[0].reverse()
    check(x, [row, row])
    check(x, [row, row], out=out)
    check(x[::-1], [row, row])
    check(x.astype(np.float64), [row, row.view(np.int32)])
    with pytest.raises(ValueError, match="overlap"):
        convjit.separable_filter(x, [row, row], padding=padding, out=x)
    with pytest.raises(ValueError, match="1-D"):
        convjit.separable_filter(x, [row, row.reshape(2, 2)], padding=padding)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_lengthwise_sums_of_long_windows(dtype):
    """Several segments, shares and strips, with windows in and out of the padding."""
    rng = np.random.default_rng(0)
    for size, taps, stride, padding, flip in (
        ((40_006,), (40_000,), 1, 0, True),
        ((300_000,), (17_001,), 997, 9000, False),
        ((2, 30_000), (1, 31), 50, 40, True),
        ((12, 3100), (9, 3000), 2, [(1, 2), (30, 0)], False),
    ):
        x, w = (rng.integers(-9, 10, shape).astype(dtype) for shape in (size, taps))
        function, options = getattr(convjit, f"filter{w.ndim}d"), {"stride": stride, "padding": padding, "flip": flip}
        expected = Target("cpu", "planar").run(function, x, w, **options)
        assert_same(Target("cpu", "lengthwise").run(function, x, w, **options), expected)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 3), ("float64", 2), ("float32", 4)])
def test_interleaved_channels_share_lengthwise_sums(dtype, channels):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 10, shape).astype(dtype) for shape in ((40, 2500, channels), (15, 601)))
    x[20, 1000, 1] = np.nan
    options = {"stride": (9, 150), "padding": (7, 200), "padding_mode": "constant", "padding_value": [*range(channels)]}
    with patch.object(lengthwise, "products_routine", wraps=lengthwise.products_routine) as products:
        result = Target("cpu", "lengthwise").run(convjit.filter2d, x, w, **options)
    assert products.call_args.args[0].channels == (channels if channels <= machine.lanes(x.dtype) else 1)
    assert_same(result, REFERENCE.run(convjit.filter2d, x, w, **options))


@pytest.mark.parametrize(
    ("size", "taps", "stride"), [(100_008, 100_000, 1), (2_000_000, 2_000_000, 1), (10**6, 31, 50)]
)
def test_few_or_distant_windows_are_summed_lengthwise(size, taps, stride):
    x, w = np.zeros(size, np.float32), np.ones(taps, np.float32)
    assert Target("cpu").planned(convjit.filter1d, x, w, stride=stride, padding="VALID")[-1:] == ["lengthwise"]


def test_a_kernel_as_long_as_its_signal_skips_zeros_unseen():
    x, w = np.ones(50_001), np.ones(50_000)
    x[77], w[77] = np.nan, 0
    with patch.object(np, "count_nonzero", wraps=np.count_nonzero) as count:
        assert_same(convjit.filter1d(x, w, padding="VALID"), np.array([49_999, np.nan]))
    assert not count.called


@pytest.mark.parametrize(
    ("dtype", "channels", "dilation"), [("float32", 1, 5), ("float64", 3, 7), ("uint8", 2, 3), ("float32", 7, 2)]
)
def test_long_dilated_pools_skip_what_lies_between_their_taps(dtype, channels, dilation):
    rng = np.random.default_rng(0)
    for taps, pool in product((*range(200, 212), 1000), (convjit.avg_pool1d, convjit.max_pool1d)):
        cells = rng.integers(200, size=(3 * taps, channels)).astype(dtype)
        x = np.full((len(cells) * dilation - dilation + 1, channels), 255 if dtype == "uint8" else np.nan, dtype)
        x[::dilation] = cells
        np.testing.assert_allclose(pool(x, taps, stride=taps * dilation, dilation=dilation), pool(cells, taps), 1e-6)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 5), ("float32", 37), ("float64", 17), ("uint8", 70)])
def test_long_pools_of_narrow_pixels(dtype, channels):
    x = np.random.default_rng(0).integers(200, size=(2, 3 * 1001, channels)).astype(dtype)
    windows = x.reshape(2, 3, 1001, channels)
    np.testing.assert_allclose(convjit.avg_pool1d(x, 1001), windows.mean(2, dtype=float), 1e-6)
    assert_same(convjit.min_pool1d(x, 1001), windows.min(2))


@pytest.mark.parametrize("mode", ["zeros", "reflect", None])
def test_a_depthwise_tile_divides_means_whose_counts_agree(mode):
    x = np.random.default_rng(0).standard_normal((2, 9, 20, 19), np.float32)
    options = {"stride": 2, "padding": 1, "padding_mode": mode}
    with patch.object(finish, "_epilogue_routine", wraps=finish._epilogue_routine) as epilogue:
        result = Target("cpu", "depthwise").run(convjit.avg_pool2d, x, 3, **options)
    assert epilogue.called == (mode is None)
    np.testing.assert_allclose(result, REFERENCE.run(convjit.avg_pool2d, x, 3, **options), atol=2e-7)
