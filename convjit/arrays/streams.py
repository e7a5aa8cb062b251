"""Queues a call on a GPU: in order with its operands' streams, and with host operands copied there and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convjit.arrays import device, driver, graphs, libraries
from convjit.arrays.libraries import DeviceArray, Stream
from convjit.backend import Packs
from convjit.problem import BIAS, FIRST, OUT, SECOND, Spec

# Gives the plan for five operands that are all on the current GPU, whose number it is told.
Planner = Callable[[Sequence[Any], int], Any]


def run_on_gpu(find_plan: Planner, names: Sequence[str], arrays: list[Any], packs: Packs | None) -> DeviceArray:
    """Queue the work on x's stream, after what the other operands' streams hold and before what they get next."""
    stream, others, foreign = arrays[FIRST].stream, set(), []
    for slot, array in enumerate(arrays):
        if isinstance(array, DeviceArray):
            if array.stream.device != stream.device:
                place = device.place(array)
                raise ValueError(f"{names[slot]} is on {place}, but {names[FIRST]} is on GPU {stream.device}.")
            if array.stream.handle != stream.handle:
                others.add(array.stream.handle)
            if array.foreign:
                foreign.append(array.owner)
        elif array is None:
            continue
        elif packs is not None and slot in (SECOND, BIAS):
            if (key := resident_key(slot, stream.device)) not in packs:
                packs.setdefault(key, device.resident(array))
            arrays[slot] = packs[key]
        else:
            arrays[slot] = device.upload(array, stream)
    plan = find_plan(arrays, stream.device)
    if arrays[OUT] is None:
        arrays[OUT] = stream.empty(plan.result, plan.nbytes)
    others = {other for other in others if graphs.can_wait(stream.handle, other)}
    for other in others:
        driver.order(other, stream.handle)
    plan.run(arrays, packs)
    for other in others:
        driver.order(stream.handle, other)
    if foreign and not driver.is_capturing(stream.handle):
        driver.keep_until_done(foreign, stream.handle)
    return arrays[OUT]


def resident_key(slot: int, gpu: int) -> tuple[str, int, int]:
    """Where `packs` keeps a GPU's copy of a layer's weights or bias."""
    return "resident", slot, gpu


def visit_gpu(find_plan: Planner, names: Sequence[str], arrays: Sequence[Any], packs: Packs | None) -> None:
    """Run host arrays on a GPU back end."""
    stream, landing = Stream(libraries.DRIVER, driver.current_device(), 0), device.compact(arrays[OUT])

    def there_and_back() -> None:
        result = stream.empty(Spec.of(landing), landing.nbytes)
        run_on_gpu(find_plan, names, [device.upload(arrays[FIRST], stream), *arrays[SECOND:OUT], result], packs)
        driver.copy_to_host(landing.ctypes.data, result.pointer, landing.nbytes, stream.handle)

    driver.call_on(stream.device, there_and_back)
    if landing is not arrays[OUT]:
        np.copyto(arrays[OUT], landing)


def visit_host(execute: Callable[[Sequence[Any]], Any], arrays: Sequence[Any], _packs: Packs | None) -> None:
    """Run GPU arrays on a host back end."""
    copies: list[Any] = [None if array is None else device.download(array) for array in arrays]
    execute(copies)
    device.write_back(copies[OUT], arrays[OUT]._replace(stream=arrays[FIRST].stream))
