"""Small models for `freeze`, each written as a function of some layers."""

import torch
from torch import nn

import convjit.torch as cj


class Model(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        for module in self.modules():
            if "Norm" in type(module).__name__ or isinstance(module, nn.PReLU):
                for tensor in [*module.parameters(), *module.buffers()]:
                    tensor.data.uniform_(0.5, 1.5) if tensor.is_floating_point() else None
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain(*layers):
    return Model(_call_layers, layers=nn.Sequential(*layers))


def _call_layers(model, x):
    return model.layers(x)


def agree(frozen, model, *args, tolerance=2e-5, **kwargs):
    """The same values, within a share of the largest, and the same layout."""
    with torch.no_grad():
        copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        result, expected = frozen(*args, **kwargs), model(*copies, **kwargs)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if torch.is_tensor(expected) else 1
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    if torch.is_tensor(expected) and expected.is_contiguous():
        assert result.is_contiguous()
    return result


def checked(model, *args, **options):
    frozen = cj.freeze(model, *args)
    agree(frozen, model, *args, **options)
    return frozen


def steps(frozen):
    """What the printed module says that we run, and what it leaves to PyTorch."""
    lines = [line.strip().partition(" -> ")[0] for line in repr(frozen).splitlines()[2:-1]]
    left = [line.removeprefix("left to PyTorch: ") for line in lines if line.startswith("left")]
    return [line for line in lines if not line.startswith(("left", "convjit"))], left
