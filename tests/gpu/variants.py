"""Layers that between them reach every kernel, type and tile, and the launches that they come to."""

from dataclasses import replace

import numpy as np

from convjit.backend.gpu import arguments
from convjit.problem import OPERATIONS, Direction, Missing, Reduction, Spec
from convjit.problem.activations import ACTIVATIONS
from convjit.problem.dtypes import NAMES, is_float, named


def problem(name, shape, second=None, dtype="float32", epilogue=False, rank=None, **options):
    dtype = np.dtype(dtype)
    specs = [Spec.dense(shape, dtype), second and Spec.dense(second, dtype), None, None, None]
    operation = replace(OPERATIONS[name], rank=rank) if rank else OPERATIONS[name]
    call = operation.describe(specs, options)
    if epilogue:
        specs[2:4] = Spec.dense(call.problems[0].y.shape[4:], dtype), call.result
        call = operation.describe(specs, options | {"activation": "gelu" if is_float(dtype) else "relu"})
    return call.problems[0]


def conv(inputs, outputs, kernel=3, groups=1, planar=False, batch=8, size=56, **options):
    x, w = (batch, size, size, groups * inputs), (kernel, kernel, inputs, groups * outputs)
    if planar:
        x, w, options["layout"] = (x[0], x[3], size, size), w[::-1], "channels_first"
    return problem("conv2d", x, w, groups=groups, padding="SAME", **options)


def gradient(*layer, **options):
    forward = conv(*layer, **options)
    return replace(forward, direction=Direction.WEIGHT_GRADIENT)


def transposed(*layer, **options):
    """A pass of a transpose."""
    return replace(conv(*layer, **options), skip_padding=True)


def launches(designer, layer, gpu):
    """Each launch with its record, or none if the kernel declines."""
    if isinstance(program := designer(layer, gpu), str):
        return []
    fields, index = arguments.geometry(layer)[0], program.index_type(layer)
    return [(launch, arguments.record({"problem": fields, **launch.tiling}, index)) for launch in program.launches]


EVERY_TYPE = [dtype.name for dtype in map(named, NAMES) if dtype.kind not in "bc"]
SUM_TYPES = ("float32", "float64", "int8", "int64")
HUGE = {"batch": 2**20}  # needs 64-bit indices
FILTERS = [
    *(problem("filter2d", (512, 512), (size, size), skip_zeros=skip) for size, skip in ((3, 0), (7, 1), (31, 0))),
    problem("filter2d", (512, 512, 3), (5, 5), "uint8", skip_zeros=False),
    problem("filter1d", (10**6,), (63,), skip_zeros=False),
    problem("filter2d", (512, 512), (81, 81), skip_zeros=False),
    problem("separable_filter", (512, 512), (26,), lengths=(13, 13), skip_zeros=True),
]
POOLS = [
    problem("max_pool2d", (8, 56, 56, 64), window=3, stride=2, padding=1),
    problem("min_pool2d", (8, 56, 56, 64), dtype="int16", window=2),
    problem("avg_pool2d", (8, 56, 56, 64), dtype="float16", window=2),
    problem("pad", (8, 56, 56, 64), dtype="int16", padding=2),
]
WHOLE_TRANSPOSE = replace(conv(3, 64, 32, stride=16), direction=Direction.INPUT_GRADIENT)
SELECTIONS = [
    problem("to_extremes", (8, 28, 28, 64), (8, 56, 56, 64), rank=2, window=2),
    problem("from_extremes", (8, 56, 56, 64), (8, 56, 56, 64), "bfloat16", rank=2, window=2, reduction="minimum"),
]
OMITTING = [
    replace(FILTERS[-1], missing=Missing(nan=True)),
    *(replace(pool, missing=Missing(False, pool.x._replace(dtype=np.dtype("uint8")))) for pool in POOLS[1:3]),
    replace(FILTERS[3], missing=Missing(False, FILTERS[3].x, marks_empty=True)),
]
INNER_ACTIVATIONS = [replace(POOLS[0], activation=name) for name in ("negative", "square", "sqrt")]
FOOTPRINT = replace(FILTERS[1], reduction=Reduction.MINIMUM)
TENSOR_LAYERS = [
    *(conv(64, outputs, dtype=dtype) for outputs in (16, 32, 64, 128) for dtype in ("float32", "float16")),
    conv(64, 128, precision="fast", epilogue=True),
    conv(64, 64, stride=2, epilogue=True),
    conv(64, 64, 5, planar=True),
    conv(3, 64, 7, dtype="bfloat16", stride=2),
    conv(64, 256, 1, dtype="bfloat16"),
    conv(64, 64, **HUGE),
    conv(64, 128, dtype="float16", planar=True, epilogue=True),
    conv(64, 64, planar=True, epilogue=True),
    replace(conv(64, 128, dtype="float16"), skip_padding=True),
]
# The first of each list is the one that is compiled for every architecture.
LAYERS = {
    "general": [
        *(conv(3, 7, dtype=dtype, epilogue=True) for dtype in EVERY_TYPE),
        *(conv(3, 7, activation=activation) for activation in ACTIVATIONS),
        *POOLS,
        *FILTERS[-2:],
        WHOLE_TRANSPOSE,
        *SELECTIONS,
        *OMITTING,
        *INNER_ACTIVATIONS,
    ],
    "stencil": [
        *(conv(1, 1, groups=32, dtype=dtype, planar=True, epilogue=True) for dtype in EVERY_TYPE),
        *(conv(3, outputs, 5) for outputs in (2, 3, 4, 32)),
        *(conv(3, 64, 7, stride=2), conv(4, 4, groups=32), conv(64, 3, 7, dtype="float64"), conv(1, 1, **HUGE)),
        *FILTERS,
        *POOLS,
        FOOTPRINT,
        transposed(3, 3),
    ],
    "depthwise": [
        *(conv(1, 1, groups=96, dtype=dtype, epilogue=True) for dtype in (*SUM_TYPES, "float16", "bfloat16")),
        *(conv(1, 1, 5, groups=96, stride=2), conv(1, 1, 7, groups=96), conv(1, 1, groups=96, **HUGE)),
        transposed(1, 1, groups=96),
        *POOLS,
    ],
    "dense": [
        *(conv(64, 64, dtype=dtype, epilogue=True) for dtype in (*SUM_TYPES, "float16", "bfloat16")),
        *(conv(64, 32, planar=True), conv(3, 16), conv(64, 16, dtype="float64"), conv(1024, 64), conv(64, 64, **HUGE)),
    ],
    "small-dense": [conv(64, 64, epilogue=True), transposed(64, 64), conv(64, 64, dtype="float64", planar=True)],
    "mma": TENSOR_LAYERS,
    "wgmma": TENSOR_LAYERS,
    "narrow-gradient": [
        *(gradient(1, 1, 7, groups=96, dtype=dtype) for dtype in (*SUM_TYPES, "bfloat16")),
        *(gradient(3, 32, 9, planar=True), gradient(1, 1, stride=9), gradient(1, 1, **HUGE)),
    ],
    "dense-gradient": [
        *(gradient(64, 64, dtype=dtype) for dtype in (*SUM_TYPES, "float16")),
        *(gradient(64, 32, planar=True), gradient(64, 64, **HUGE)),
    ],
}
