"""For CuPy's arrays, the key holds all that the long way checks. A call that finds a plan checks only `out`."""

import marshal
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from convjit import dispatch
from convjit.arrays import device, driver, libraries, streams
from convjit.backend import Packs, QueuesAddresses
from convjit.problem import BIAS, FIRST, OUT, RESIDUAL, SECOND, Operation
from convjit.shortcut import VALUES_ONLY, PlanTable, is_plain_value, remember

_WIDEST_CELL = 16  # bytes
_TYPES = type, np.dtype

_plans: PlanTable = {}  # each with the bytes that its operands reach, as (slot, first, count)


def attempt(
    operation: Operation, operands: Sequence[Any], options: Any, packs: Packs | None, options_key: bytes | None
) -> Any:
    """The result, or None if some operand is of another kind. x must be a CuPy array."""
    x, out = operands[FIRST], operands[OUT]
    spelling = options_key or _spell(options)
    memory = x.data
    gpu, addresses = memory.device_id, [memory.ptr, 0, 0, 0, 0]
    key: tuple = operation, spelling, gpu, x.shape, x.strides, x.dtype, addresses[FIRST] % _WIDEST_CELL
    for slot in SECOND, BIAS, RESIDUAL, OUT:
        if (array := operands[slot]) is None:
            continue
        if type(array) is type(x) and (memory := array.data).device_id == gpu:
            pointer = addresses[slot] = memory.ptr
        elif packs and (array := packs.get(streams.resident_key(slot, gpu))):
            pointer = addresses[slot] = array.pointer
        else:
            return None
        key += slot, array.shape, array.strides, array.dtype, pointer % _WIDEST_CELL
    found = _plans.get(key)
    if found and (plan := found[0]()) and (out is None or _is_apart(found[1], addresses)) and driver.is_current(gpu):
        stream = libraries.CUPY.stream(gpu)
        if out is None:
            out, addresses[OUT] = libraries.CUPY.empty(plan.result, plan.nbytes, stream)
        plan.run.queue(addresses, stream, packs)
        return out
    result = dispatch.execute(operation, operands, options, packs)
    if not found and (options_key or _spells_exactly(options)):
        driver.call_on(gpu, _remember, key, operation, operands, options, packs, gpu)
    return result


def _spell(options: dispatch.Options) -> Hashable:
    """A key for the options that is quick to make. Look anything up by it, but store only where `_spells_exactly`."""
    dtype = options.get("dtype")
    try:
        if dtype is not None and isinstance(dtype, _TYPES):  # which marshal does not take
            return marshal.dumps({**options, "dtype": None}, VALUES_ONLY), dtype
        return marshal.dumps(options, VALUES_ONLY)  # type: ignore[arg-type]
    except ValueError:
        return dispatch.options_key(options)


def _spells_exactly(options: dispatch.Options) -> bool:
    """Whether no other options have the same spelling."""
    spelling = _spell(options)
    if isinstance(spelling, tuple):
        return is_plain_value({**options, "dtype": None})
    return spelling is not None and (is_plain_value(options) or spelling == dispatch.options_key(options))


def _remember(key: tuple, operation: Operation, operands: Sequence[Any], options: Any, packs: Any, gpu: int) -> None:
    arrays = [
        None if array is None else libraries.view(array) or packs[streams.resident_key(slot, gpu)]
        for slot, array in enumerate(operands)
    ]
    plan = dispatch.find_plan(operation, options, arrays, gpu)
    if isinstance(plan.run, QueuesAddresses):
        reaches = [(slot, *device.span(array._replace(pointer=0))) for slot, array in enumerate(arrays) if array]
        remember(_plans, key, plan, reaches)


def _is_apart(reaches: list[tuple[int, int, int]], addresses: list[int]) -> bool:
    """Whether the last operand, which is `out`, lies wholly before or after each of the others."""
    *others, (_, first, nbytes) = reaches
    start = addresses[OUT] + first
    return all(not -nbytes < start - addresses[slot] - other < length for slot, other, length in others)
