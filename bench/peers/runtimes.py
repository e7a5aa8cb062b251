"""ONNX Runtime and OpenVINO, which compile one graph with constant weights."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bench.harness.arrays import NUMPY_MODES, channels_first, empty, to_last, to_oihw
from bench.harness.race import Contender, Run
from bench.harness.workloads import Workload
from bench.peers import THREADS, without_telemetry

onnxruntime, openvino = map(without_telemetry, ("onnxruntime", "openvino"))

Runtime = Callable[[bytes, np.ndarray], Run]


def onnx_runtime(model: bytes, x: np.ndarray) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    outputs, inputs = ["y"], {"x": x}
    return lambda: session.run(outputs, inputs)[0]


def open_vino(model: bytes, x: np.ndarray) -> Run:
    # Left alone, it computes in bfloat16 where the CPU can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    compiled = _openvino_core().compile_model(_openvino_core().read_model(model), "CPU", settings)
    request, shape = compiled.create_infer_request(), tuple(compiled.output().shape)
    request.set_input_tensor(openvino.Tensor(x, shared_memory=True))

    def run(kept_alive: object = x) -> np.ndarray:
        # By itself it writes to a buffer that it keeps, and then copies that.
        y = empty(shape, x.dtype)
        request.set_output_tensor(openvino.Tensor(y, shared_memory=True))
        request.infer(share_outputs=True)
        return y

    return run


RUNTIMES: dict[str, Runtime] = {"onnxruntime": onnx_runtime, "openvino": open_vino}
_openvino_core = cache(openvino.Core)


def convolutions(row: Workload, x: np.ndarray, w: np.ndarray, barred: str | None = None) -> dict[str, Contender]:
    """Each runtime in both memory layouts, but for those with `barred` in their name. Neither convolves in float64."""
    if row.dtype != "float32":
        return {}
    layouts: dict[str, tuple[np.ndarray, Callable]] = {"": (channels_first(x), to_last)}
    if row.has_channels:
        layouts["-nhwc"] = (x, np.asarray)
    return {
        name + suffix: Contender(runtime(_model(row, w, channels_last=bool(suffix)), data), read)
        for name, runtime in RUNTIMES.items()
        for suffix, (data, read) in layouts.items()
        if not barred or barred not in name + suffix
    }


class _Graph:
    def __init__(self) -> None:
        self.nodes: list = []
        self.constants: list = []

    def add(self, operator: str, *inputs: str | Sequence[int] | np.ndarray, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: Sequence[int] | np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.ascontiguousarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def serialize(self, x_shape: Sequence[int]) -> bytes:
        self.nodes[-1].output[0] = "y"
        x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in (("x", x_shape), ("y", None)))
        graph = helper.make_graph(self.nodes, "convolution", [x], [y], self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def _model(row: Workload, w: np.ndarray, channels_last: bool) -> bytes:
    """Both runtimes fold the transposes of a channels-last graph into the convolution."""
    graph, spatial = _Graph(), range(1, row.rank + 1)
    value = "x" if row.mode == "zeros" else _pad(graph, row, first_axis=1 if channels_last else 2)
    if channels_last:
        value = graph.add("Transpose", value, perm=[0, row.rank + 1, *spatial])
    pads = np.transpose(row.pads).ravel() * (row.mode == "zeros")
    window = {"strides": [row.stride] * row.rank, "dilations": [row.dilation] * row.rank, "pads": pads.tolist()}
    value = graph.add("Conv", value, to_oihw(w), group=row.groups, **window)
    if channels_last:
        graph.add("Transpose", value, perm=[0, *(axis + 1 for axis in spatial), 1])
    return graph.serialize(row.shapes[0] if channels_last else (row.batch, row.cin, *row.size))


def _pad(graph: _Graph, row: Workload, first_axis: int) -> str:
    if row.mode == "replicate" or (row.mode == "reflect" and np.all(np.max(row.pads, axis=1) < row.size)):
        pads = np.zeros((row.rank + 2, 2), np.int64)
        pads[first_axis : first_axis + row.rank] = row.pads
        return graph.add("Pad", "x", pads.T.ravel(), mode=NUMPY_MODES[row.mode])
    value = "x"  # the two have no other padding in common, so join the borders on
    for axis, (size, (before, after)) in enumerate(zip(row.size, row.pads, strict=True), start=first_axis):
        cells = np.pad(np.arange(size), (before, after), NUMPY_MODES[row.mode])
        parts = [graph.add("Gather", value, cells[:before], axis=axis)] if before else []
        parts += [value, graph.add("Gather", value, cells[-after:], axis=axis)] if after else [value]
        value = graph.add("Concat", *parts, axis=axis)
    return value
