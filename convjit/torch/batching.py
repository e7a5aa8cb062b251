"""`torch.vmap` over `convjit::kernel`: the mapped axis joins the batch where it can, and is otherwise a loop."""

from typing import Any

import torch
from torch import Tensor

from convjit.problem import FIRST
from convjit.torch.calls import parse
from convjit.torch.kernel import LIBRARY
from convjit.torch.memory import strides_like
from convjit.torch.recipe import decode
from convjit.torch.rules import RULES, step


def _map(info: Any, mapped_axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    (*operands, text, shape, strides, dtype), count = arguments, info.batch_size
    if count == 0:
        return operands[FIRST].new_empty((0, *shape), dtype=dtype), 0
    recipe = decode(text)
    stacks = [_stack(operand, axis, count) for operand, axis in zip(operands, mapped_axes, strict=False)]

    def sample(number: int) -> list[Any]:
        return [None if stack is None else stack[number] for stack in stacks]

    sliding, rule = parse(sample(0), recipe, shape, strides).sliding, RULES.get(recipe.operation.name)
    has_batch = 0 not in (*sliding.spatial_axes, sliding.channel_axis)
    takes_batch = has_batch or (sliding.groups is not None and sliding.channel_axis is not None)
    mapped = {slot for slot, axis in enumerate(mapped_axes[: len(operands)]) if axis is not None}
    if not takes_batch or rule is None or rule.mixes_batch or not mapped.issubset(rule.batched):
        return torch.stack([step(sample(number), recipe, shape, strides) for number in range(count)]), 0
    for slot in rule.batched:
        operands[slot] = stacks[slot].flatten(0, 1) if has_batch and stacks[slot] is not None else stacks[slot]
    joined = (operands[FIRST].shape[0], *shape[has_batch:])
    order = strides if has_batch else (max(strides) + 1, *strides)
    result = step(operands, recipe, joined, strides_like(joined, order))
    return result.view(count, *shape), 0


def _stack(operand: Tensor | None, mapped_axis: int | None, count: int) -> Any:
    """The operand of each sample, along a new first axis."""
    if operand is None:
        return None
    return operand.expand(count, *operand.shape) if mapped_axis is None else operand.movedim(mapped_axis, 0)


torch.library.register_vmap("convjit::kernel", _map, lib=LIBRARY)
