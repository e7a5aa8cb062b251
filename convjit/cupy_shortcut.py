"""The short way through a call on CuPy arrays that is like an earlier one, as shortcut.py is for NumPy's.

The key holds all that the long way checks, so a call that finds a plan needs no further checks, but for `out`.
"""

import marshal
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from convjit import dispatch, shortcut
from convjit.arrays import device, driver, libraries, streams
from convjit.backend import Packs
from convjit.problem import FIRST, OUT, Operation

_WIDEST_CELL = 16  # bytes

# Each entry has a weak reference to its plan, and for a call with `out`, the bytes that each operand reaches.
_plans: dict[Any, tuple[Callable[[], dispatch.Plan | None], list[tuple[int, int, int]]]] = {}


def attempt(
    operation: Operation, operands: Sequence[Any], options: Any, packs: Packs | None, options_key: bytes | None
) -> Any:
    """The result, or None if some operand is of another kind. x must be a CuPy array."""
    x, out = operands[FIRST], operands[OUT]
    try:
        spelling = options_key or marshal.dumps(options, shortcut.VALUES_ONLY)
    except ValueError:
        spelling = options_key = dispatch.options_key(options)
    kind, gpu = type(x), x.data.device_id
    facts, addresses = [operation, spelling], []
    for array in operands:
        if array is None:
            facts.append(None)
            addresses.append(0)
        elif type(array) is kind and (memory := array.data).device_id == gpu:
            addresses.append(pointer := memory.ptr)
            facts += array.shape, array.strides, array.dtype, pointer % _WIDEST_CELL
        elif packs and (copy := packs.get(streams.resident_key(len(addresses), gpu))):
            addresses.append(copy.pointer)
            facts += copy.shape, copy.strides, copy.dtype, 0
        else:
            return None
    found = _plans.get(key := (gpu, *facts))
    if found and (plan := found[0]()) and (out is None or _is_apart(found[1], addresses)):
        return driver.call_on(gpu, _run, plan, addresses, libraries.CUPY.stream(gpu), out, packs)

    result = dispatch.execute(operation, operands, options, packs)
    if options_key or (spelling and shortcut.is_plain_value(options)):
        arrays = [
            None if array is None else libraries.view(array) or packs[streams.resident_key(slot, gpu)]  # type: ignore[index]
            for slot, array in enumerate(operands)
        ]
        plan = driver.call_on(gpu, dispatch.find_plan, operation, options, arrays, gpu)
        if hasattr(plan.run, "queue"):
            reaches = [(slot, *device.span(a._replace(pointer=0))) for slot, a in enumerate(arrays) if a is not None]
            _plans[key] = weakref.ref(plan, lambda _: _plans.pop(key, None)), reaches
    return result


def _run(plan: Any, addresses: list[int], stream: libraries.Stream, out: Any, packs: Packs | None) -> Any:
    if out is None:
        out, addresses[OUT] = libraries.CUPY.empty(plan.result, plan.nbytes, stream)
    plan.run.queue(addresses, stream, packs)
    return out


def _is_apart(reaches: list[tuple[int, int, int]], addresses: list[int]) -> bool:
    """Whether the last operand, which is `out`, lies wholly before or after each of the others."""
    *others, (_, first, nbytes) = reaches
    start = addresses[OUT] + first
    return all(not -nbytes < start - addresses[slot] - other < length for slot, other, length in others)
