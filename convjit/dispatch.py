"""From a call to its kernels: validate, lower, choose, and remember the plan."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from convjit import backend
from convjit.arrays import device, driver, host, libraries, results, streams
from convjit.arrays.libraries import DeviceArray
from convjit.backend import Kernel, Packs, Runner
from convjit.problem import FIRST, OUT, Operation, Problem, Spec, temporaries
from convjit.problem.dtypes import INTEGERS, NUMPY_FLOATS
from convjit.problem.options import parse_name

Options = Mapping[str, Any]

_PLAIN_DTYPES = frozenset(dtype for dtype in NUMPY_FLOATS + INTEGERS if dtype.kind != "b")


class Plan(NamedTuple):
    result: Spec
    nbytes: int
    run: Runner
    new_result: Callable[[], np.ndarray]  # on the host


def execute(operation: Operation, operands: Sequence[Any], options: Options, packs: Packs | None = None) -> Any:
    """Run an operation on the five operands, which may be arrays of any kind, and return x's kind."""
    arrays, out = adopt(operation, operands), operands[OUT]
    if isinstance(x := arrays[FIRST], DeviceArray):
        if out is not None:
            device.check_overlap(arrays, operation.operand_names)
        planner = partial(find_plan, operation, options)
        result = driver.call_on(x.stream.device, streams.run_on_gpu, planner, operation.operand_names, arrays, packs)
        return libraries.like(result, operands[FIRST]) if out is None else out
    arrays = [device.download(array) if isinstance(array, DeviceArray) else array for array in arrays]
    plan = find_plan(operation, options, arrays)
    if out is None:
        arrays[OUT] = plan.new_result()
    else:
        host.check_overlap(arrays, operation.operand_names)
    plan.run(arrays, packs)
    return host.like(arrays[OUT], operands[FIRST], options.get("dtype") is not None) if out is None else out


def plain_spec(array: Any) -> Any:
    """The plan key's entry for None or a NumPy array that kernels can read as it is; False for anything else."""
    if type(array) is np.ndarray and (dtype := array.dtype) in _PLAIN_DTYPES:
        return array.shape, array.strides, dtype
    return None if array is None else False


def run_plain(plan: Plan, first: np.ndarray, second: Any, bias: Any, packs: Packs | None) -> np.ndarray:
    """The short cut past `execute` for plain operands and a new result, whose cost decides small calls."""
    result = plan.new_result()
    plan.run((first, second, bias, None, result), packs)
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


def link(problems: Sequence[Problem], name: str) -> Runner:
    """What solves `problems` in order on back end `name`. Their views may name any number of operands."""
    module, spare = backend.load(name), -1 - len(temporaries(problems))
    passes = [part for problem in problems for part in module.lower(problem, spare)]
    return module.link([choose(module.KERNELS, part).plan(part) for part in passes], temporaries(passes))


def _make_plan(operation: Operation, options: Options, specs: Sequence[Any], gpu: int | None = None) -> Plan:
    call = operation.describe([None if spec is None else Spec(*spec) for spec in specs], options)
    name = backend.resolve(backend_name(options.get("backend", "auto"), gpu is not None))
    backend.load(name)
    if (name in backend.GPU_NAMES) == (gpu is not None) or not call.problems:
        run = link(call.problems, name)
    elif gpu is None:
        run = partial(streams.visit_gpu, partial(find_plan, operation, options), operation.operand_names)
    else:
        run = partial(streams.visit_host, partial(execute, operation, options=options))
    return Plan(call.result, call.result.nbytes, run, results.maker(call.result))
