"""Public calls on tensors that need gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from convjit.problem import Operation


def is_needed(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands)


def execute(operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> torch.Tensor:
    raise TypeError(f"{operation.name} cannot give a gradient; detach its operands.")
