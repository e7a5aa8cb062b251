"""From a call to its kernels: validate, lower, choose, and remember the plan."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from convjit import backend, lowering
from convjit.arrays import device, driver, host, libraries, results
from convjit.arrays.libraries import DeviceArray, Stream
from convjit.backend import Kernel, Packs, Step
from convjit.problem import BIAS, FIRST, OUT, SECOND, Operation, Problem, Spec
from convjit.problem.dtypes import INTEGERS, NUMPY_FLOATS
from convjit.problem.options import parse_name

Options = Mapping[str, Any]

_PLAIN_DTYPES = frozenset(dtype for dtype in NUMPY_FLOATS + INTEGERS if dtype.kind != "b")


class Plan(NamedTuple):
    result: Spec
    nbytes: int
    steps: tuple[Step, ...]
    new_result: Callable[[], np.ndarray]  # on the host


def execute(operation: Operation, operands: Sequence[Any], options: Options, packs: Packs | None = None) -> Any:
    """Run an operation on the five operands, which may be arrays of any kind, and return x's kind."""
    arrays, out = adopt(operation, operands), operands[OUT]
    if isinstance(x := arrays[FIRST], DeviceArray):
        if out is not None:
            device.check_overlap(arrays, operation.operand_names)
        result = driver.call_on(x.stream.device, _run_on_gpu, operation, options, arrays, packs)
        return libraries.like(result, operands[FIRST]) if out is None else out
    arrays = [device.download(array) if isinstance(array, DeviceArray) else array for array in arrays]
    plan = find_plan(operation, options, arrays)
    if out is None:
        arrays[OUT] = plan.new_result()
    else:
        host.check_overlap(arrays, operation.operand_names)
    for step in plan.steps:
        step(arrays, packs)
    return host.like(arrays[OUT], operands[FIRST]) if out is None else out


def plain_spec(array: Any) -> Any:
    """The plan key's entry for None or a NumPy array that kernels can read as it is; False for anything else."""
    if type(array) is np.ndarray and (dtype := array.dtype) in _PLAIN_DTYPES:
        return array.shape, array.strides, dtype
    return None if array is None else False


def run_plain(plan: Plan, first: np.ndarray, second: Any, bias: Any, packs: Packs | None) -> np.ndarray:
    """The short cut past `execute` for plain operands and a new result, whose cost decides small calls."""
    result = plan.new_result()
    for step in plan.steps:
        step((first, second, bias, None, result), packs)
    return result


def adopt(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    """The five operands where they live: each a NumPy array, a `DeviceArray` or None."""
    named = zip(operands[:OUT], operation.operand_names, strict=False)
    arrays: list[Any] = [None if operand is None else device.as_input(operand, name) for operand, name in named]
    return [*arrays, None if operands[OUT] is None else device.as_output(operands[OUT], arrays[FIRST])]


def find_plan(operation: Operation, options: Options, arrays: Sequence[Any], gpu: int | None = None) -> Plan:
    """The plan for arrays that are all on the host, or all on the current GPU, whose number is `gpu`."""
    specs = [None if array is None else (array.shape, array.strides, array.dtype) for array in arrays]
    if (key := options_key(options)) is None:
        return _make_plan(operation, options, specs, gpu)
    return cached_plan(operation, key, *specs) if gpu is None else cached_plan(operation, key, *specs, gpu=gpu)


def options_key(options: Options) -> bytes | None:
    """A pickle is an exact key: it takes lists and arrays, and tells 1 from 1.0 and True."""
    try:
        return pickle.dumps(options)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


@lru_cache(maxsize=512)
def cached_plan(operation: Operation, pickled_options: bytes, *specs: Any, gpu: int | None = None) -> Plan:
    return _make_plan(operation, pickle.loads(pickled_options), specs, gpu)


def backend_name(requested: Any, on_gpu: bool = False) -> str:
    """One of `backend.NAMES`, or "cuda", which `backend.resolve` settles."""
    name = parse_name("backend", requested, ("auto", "cuda", *backend.NAMES), {"gpu": "A GPU is 'cuda'."})
    return ("cuda" if on_gpu else "cpu") if name == "auto" else name


def choose(kernels: Sequence[Kernel], problem: Problem) -> Kernel:
    return min((kernel for kernel in kernels if kernel.declines(problem) is None), key=lambda k: k.cost(problem))


def _make_plan(operation: Operation, options: Options, specs: Sequence[Any], gpu: int | None = None) -> Plan:
    call = operation.describe([None if spec is None else Spec(*spec) for spec in specs], options)
    name = backend.resolve(backend_name(options.get("backend", "auto"), gpu is not None))
    module = backend.load(name)
    if (name in backend.GPU_NAMES) == (gpu is not None):
        passes = [part for problem in call.problems for part in module.lower(problem)]
        steps = [choose(module.KERNELS, part).plan(part) for part in passes]
        if temporary := lowering.temporary_for(passes):
            steps = [partial(_with_temporary, temporary, steps)]
    else:
        steps = [partial(_visit_gpu if gpu is None else _visit_host, operation, options)] if call.problems else []
    return Plan(call.result, call.result.nbytes, tuple(steps), results.maker(call.result))


def _with_temporary(spec: Spec, steps: Sequence[Step], arrays: Sequence[Any], packs: Packs | None) -> None:
    empty = arrays[FIRST].stream.empty if isinstance(arrays[FIRST], DeviceArray) else results.empty
    arrays = [*arrays]
    arrays[lowering.TEMPORARY] = empty(spec, spec.nbytes)
    for step in steps:
        step(arrays, packs)


def _run_on_gpu(operation: Operation, options: Options, arrays: list[Any], packs: Packs | None) -> DeviceArray:
    """Queue the work on x's stream, after what the other operands' streams hold and before what they get next."""
    stream, others, foreign = arrays[FIRST].stream, set(), []
    for slot, array in enumerate(arrays):
        if isinstance(array, DeviceArray):
            if array.stream.device != stream.device:
                first, name = operation.operand_names[FIRST], operation.operand_names[slot]
                raise ValueError(f"{name} is on {device.place(array)}, but {first} is on GPU {stream.device}.")
            if array.stream.handle != stream.handle:
                others.add(array.stream.handle)
            if array.foreign:
                foreign.append(array.owner)
        elif array is None:
            continue
        elif packs is not None and slot in (SECOND, BIAS):
            if (key := ("resident", slot, stream.device)) not in packs:
                packs.setdefault(key, device.resident(array, stream))
            arrays[slot] = packs[key]
        else:
            arrays[slot] = device.upload(array, stream)
    plan = find_plan(operation, options, arrays, stream.device)
    if arrays[OUT] is None:
        arrays[OUT] = stream.empty(plan.result, plan.nbytes)
    for other in others:
        driver.order(other, stream.handle)
    for step in plan.steps:
        step(arrays, packs)
    for other in others:
        driver.order(stream.handle, other)
    if foreign and not driver.is_capturing(stream.handle):
        driver.keep_until_done(foreign, stream.handle)
    return arrays[OUT]


def _visit_gpu(operation: Operation, options: Options, arrays: Sequence[Any], packs: Packs | None) -> None:
    """The one step of host arrays on a GPU back end."""
    stream, landing = Stream(libraries.DRIVER, driver.current_device(), 0), device.compact(arrays[OUT])

    def there_and_back() -> None:
        result = stream.empty(Spec(landing.shape, landing.strides, landing.dtype), landing.nbytes)
        staged = [device.upload(arrays[FIRST], stream), *arrays[SECOND:OUT], result]
        _run_on_gpu(operation, options, staged, packs)
        driver.copy_to_host(landing.ctypes.data, result.pointer, landing.nbytes, stream.handle)

    driver.call_on(stream.device, there_and_back)
    if landing is not arrays[OUT]:
        np.copyto(arrays[OUT], landing)


def _visit_host(operation: Operation, options: Options, arrays: Sequence[Any], _packs: Packs | None) -> None:
    """The one step of GPU arrays on a host back end."""
    driver.synchronize(arrays[FIRST].stream.handle)
    copies: list[Any] = [None if array is None else device.download(array) for array in arrays]
    execute(operation, copies, options)
    device.write_back(copies[OUT], arrays[OUT]._replace(stream=arrays[FIRST].stream))
