"""Cases of the common generator as tensors."""

import numpy as np
import torch

from tests.cases import Space
from tests.checks import relative_error

# Small enough for a numerical Jacobian.
MINIATURE = Space(
    batches=(1, 2, None),
    extents=(1, 2, 3),
    widths=(1, 2, 3, 5),
    kernels=(1, 2, 3, 3),
    dilations=(1, 1, 2),
    channels=((1, 1, 1), (1, 2, 3), (2, 1, 1), (2, 1, 2)),
    dtypes=("float64",),
    mixed_types=False,
    precisions=("high",),
    paddings=("VALID", "SAME", "SAME_LOWER", "FULL", "CAUSAL", 1, (0, 3), (2, 1), (-1, 2), (1, -2)),
)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def as_function(case, **options):
    """A function of the case's operands, and those as tensors that need gradients, in their memory order."""
    arguments = case.arguments()
    tensors = [torch.from_numpy(np.array(arguments[name], np.float64)).requires_grad_() for name in case.operands]

    def function(*operands):
        return case.function(**case.options | options | dict(zip(case.operands, operands, strict=True)))

    return function, tensors


def with_gradients(function, *tensors):
    """The result, and its gradients under a seeded random weighting."""
    result = function(*tensors)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, *torch.autograd.grad(result, tensors, weights)


def run_layer(layer, x, *arguments):
    """The layer's result, and the gradients of x and of its parameters."""
    return with_gradients(lambda x, *_: layer(x, *arguments), x, *layer.parameters())


def saved_bytes(function, *arguments):
    """The memory that autograd holds on to for the backward pass."""
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(*arguments)
    return sum(storage.nbytes() for storage in storages.values())


def error(result, exact):
    return relative_error(result.detach().numpy(), exact.detach().numpy())
