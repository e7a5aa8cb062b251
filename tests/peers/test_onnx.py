"""Layers export to ONNX as standard operators, which ONNX Runtime runs at other sizes too."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convjit
import convjit.torch as cj

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["export", "TorchScript"])


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        constant = {"padding_mode": ("zeros", "constant"), "padding_value": [1, 2]}
        self.each = nn.ModuleList(
            [
                cj.Conv2d(2, 4, 3, stride=2, padding="same", groups=2, activation="gelu"),
                cj.Conv2d(2, 3, 1, stride=3, padding="same_lower", activation="relu6"),
                cj.Conv2d(2, 3, 4, stride=2, padding="same_lower", padding_mode=("reflect", "circular")),
                cj.Conv2d(2, 3, 3, padding=[(12, -1), (0, 13)], padding_mode=("symmetric", "replicate")),
                cj.Conv2d(2, 3, 3, dilation=2, padding=("causal", "full"), **constant),
                cj.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1),
                cj.ConvTranspose2d(2, 3, 3, stride=2, padding="same", padding_mode=("reflect", "zeros")),
                cj.ConvTranspose2d(2, 3, (1, 3), stride=3, padding=("same", (0, 2)), activation="silu"),
            ]
        )
        self.skip, self.up = cj.Conv2d(2, 2, 3, padding=1, activation="relu"), cj.ConvTranspose2d(2, 3, 3, 2, 1)
        self.signal, self.volume = (
            cj.Conv1d(2, 3, 2, padding=(1, 2)),
            cj.Conv3d(1, 2, 3, padding=1, padding_mode="wrap"),
        )
        self.w = nn.Parameter(torch.randn(3, 3, 2, 3))

    def forward(self, x):
        return (
            *(layer(x) for layer in self.each),
            self.skip(x, residual=x),
            self.up(x[:, :, ::2, ::2], output_size=x.shape),
            self.signal(x[0, :, 0]),
            self.volume(x[:, None]),
            convjit.conv2d(x.permute(0, 2, 3, 1), self.w, padding="SAME", stride=2),
            convjit.conv2d(x[0, 0], self.w[..., 0, 0]),
        )


def export(model, x, dynamo):
    if dynamo:
        sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
        return torch.onnx.export(model.eval(), (x,), dynamic_shapes=(sizes,), verbose=False).model_proto
    file = io.BytesIO()
    torch.onnx.export(
        model.eval(), (x,), file, input_names=["x"], dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}}, dynamo=False
    )
    return onnx.load_from_string(file.getvalue())


def assert_agrees(graph, model, x):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    expected, results = model(x), session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close([*map(torch.tensor, results)], [*expected] if isinstance(expected, tuple) else [expected])


@EXPORTERS
def test_every_option_is_exported(dynamo):
    model = Everything()
    graph = export(model, torch.randn(2, 2, 9, 8), dynamo)
    assert {node.domain for node in graph.graph.node} == {""}
    for shape in (2, 2, 9, 8), (3, 2, 8, 13):
        assert_agrees(graph, model, torch.randn(shape))


@EXPORTERS
def test_a_converted_model_has_the_originals_operators(dynamo):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(3, 2, 3, 2, 1, 1))
    x = torch.randn(2, 2, 9, 8)
    graph = export(cj.convert(model), x, dynamo)
    assert [node.op_type for node in graph.graph.node] == ["Conv", "Relu", "ConvTranspose"]
    assert_agrees(graph, model, x)


def test_an_exported_program_goes_on_to_onnx():
    model, x = cj.Conv2d(2, 3, 3, padding=1, padding_mode="reflect").eval(), torch.randn(2, 2, 9, 8)
    assert_agrees(torch.onnx.export(torch.export.export(model, (x,)), verbose=False).model_proto, model, x)


@EXPORTERS
def test_other_operations_are_refused_by_name(dynamo):
    class Pooled(nn.Module):
        def forward(self, x):
            return convjit.max_pool2d(x, 2)

    with pytest.raises(RuntimeError, match="max_pool2d cannot be exported to ONNX"):
        export(Pooled(), torch.randn(2, 4, 4, 2), dynamo)
