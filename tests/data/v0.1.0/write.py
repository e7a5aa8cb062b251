"""How the files in this folder were made, by convjit 0.1.0 (commit 7d9668e). Never write them with a later version.

Each holds what a user might have stored, beside an input and the result that 0.1.0 gave for it.
"""

import pickle
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from torch import nn

import convjit
import convjit.torch as cj

FOLDER = Path(__file__).parent
FIRST = {"layout": "channels_first"}


def write_convs():
    normal = np.random.default_rng(0).standard_normal
    constant = {"padding": [(1, 2), 0], "padding_mode": "constant", "padding_value": np.array([1.0, 2])}
    convs = [
        (convjit.Conv([0.25, 0.5, 0.25], padding="SAME", padding_mode="edge"), normal(7)),
        (convjit.Conv(normal((3, 3, 2, 3)), normal(3), activation="leaky_relu", **constant), normal((2, 4, 5, 2))),
        (convjit.Conv(normal((4, 1, 2, 2, 2), "f"), groups=2, stride=2, layout="NCDHW"), normal((2, 4, 4, 4), "f")),
        (convjit.Conv(np.eye(2, dtype=bool), dilation=2, precision="highest"), np.arange(20, dtype="u1").reshape(4, 5)),
    ]
    (FOLDER / "convs.pickle").write_bytes(pickle.dumps([(conv, repr(conv), x, conv(x)) for conv, x in convs]))


def layers():
    return nn.Sequential(
        cj.Conv2d(2, 4, 3, stride=2, padding="same", padding_mode=("reflect", "circular"), activation="leaky_relu"),
        cj.Conv2d(4, 4, 2, padding=[(0, 1), 1], groups=4, padding_mode="constant", padding_value=2, activation="gelu"),
        cj.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, precision="highest"),
        nn.Flatten(2),
        cj.Conv1d(2, 2, 3, padding="causal", bias=False),
    )


def converted():
    return cj.convert(
        nn.Sequential(
            nn.ReflectionPad2d(1),
            nn.Conv2d(2, 3, 3),
            nn.BatchNorm2d(3),
            nn.ConstantPad2d((1, 0, 2, 0), 0.5),
            nn.Conv2d(3, 2, 3),
            nn.ConvTranspose2d(2, 2, 2, stride=2),
        ).eval()
    )


class Functions(nn.Module):
    """Every kind of operation, with the options that each of them stored."""

    def __init__(self):
        super().__init__()
        self.w, self.taps = nn.Parameter(torch.randn(2, 2, 3, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        x = convjit.conv2d(x, self.w, padding="SAME", residual=x, activation="tanh", **FIRST)
        x = convjit.pad(x, [(1, 2), (2, 1)], padding_mode="symmetric", **FIRST)
        x = convjit.max_pool2d(x, 2, stride=1, **FIRST) + convjit.avg_pool2d(x, 2, stride=1, **FIRST)
        x = convjit.filter1d(x, self.taps, axes=3, flip=True)
        x = convjit.separable_filter(x, [[0.25, 0.5, 0.25], [1, -1]], axes=(2, 3))
        w = convjit.conv_grad_weight(x, x, (2, 2, 3, 3), padding=1, **FIRST) / 100
        x = convjit.conv_grad_input(x, w, (2, 2, 8, 9), padding=1, **FIRST)
        return convjit.conv_transpose2d(x, self.w, stride=2, output_size=(18, 20), **FIRST)


def write_models():
    torch.manual_seed(0)
    x, results = torch.randn(2, 2, 6, 7), {}
    models = {"layers": layers(), "converted": converted(), "functions": Functions()}
    for name, model in models.items():
        y = model(x.requires_grad_())
        results[name] = y.detach(), *torch.autograd.grad(y.square().sum(), x)
        x = x.detach()
        save_traced(torch.jit.trace(model, x), f"{name}.traced.pt")
        if name in ("layers", "functions"):
            exported = torch.export.export(model, (x,))
            save_exported(exported, f"{name}.exported.pt2")
            save_exported(exported.run_decompositions(), f"{name}.decomposed.pt2")
        if name in ("layers", "converted"):
            torch.save(model, FOLDER / f"{name}.pickled.pt")
            torch.save(model.state_dict(), FOLDER / f"{name}.state.pt")
    torch.save(torch.fx.symbolic_trace(models["layers"]), FOLDER / "layers.graph.pt")
    torch.save({"x": x, **results}, FOLDER / "results.pt")


def save_traced(program, name):
    """Without the source locations, which name this machine's folders."""
    with ZipFile(BytesIO(program.save_to_buffer())) as whole, ZipFile(FOLDER / name, "w") as kept:
        for entry in whole.namelist():
            if not entry.endswith(".debug_pkl"):
                kept.writestr(entry, whole.read(entry))


def save_exported(program, name):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / name)


if __name__ == "__main__":
    write_convs()
    write_models()
