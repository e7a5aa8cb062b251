"""From a call to its kernels: validate, lower, choose, and remember the plan."""

import pickle
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from convjit import backend
from convjit.arrays import host
from convjit.backend import Kernel, Packs, Step
from convjit.problem import FIRST, OUT, Operation, Problem, Spec
from convjit.problem.options import parse_name

Options = Mapping[str, Any]


class Plan(NamedTuple):
    result: Spec
    nbytes: int
    steps: tuple[Step, ...]


def execute(operation: Operation, operands: Sequence[Any], options: Options, packs: Packs | None = None) -> Any:
    """Run an operation on the five operands, which may be arrays of any kind, and return x's kind."""
    names, out = operation.operand_names, operands[OUT]
    arrays: list[Any] = [
        None if a is None else host.as_input(a, n) for a, n in zip(operands[:OUT], names, strict=False)
    ]
    arrays.append(None if out is None else host.as_output(out))
    plan = find_plan(operation, options, arrays)
    if out is None:
        arrays[OUT] = host.empty(plan.result, plan.nbytes)
    else:
        host.check_overlap(arrays, names)
    for step in plan.steps:
        step(arrays, packs)
    return host.like(arrays[OUT], operands[FIRST]) if out is None else out


def find_plan(operation: Operation, options: Options, arrays: Sequence[Any]) -> Plan:
    specs = [None if array is None else (array.shape, array.strides, array.dtype) for array in arrays]
    try:
        # A pickle is an exact key: it takes lists and arrays, and tells 1 from 1.0 and True.
        key = pickle.dumps(options)
    except (pickle.PicklingError, TypeError, AttributeError):
        return _make_plan(operation, options, specs)
    return cached_plan(operation, key, *specs)


@lru_cache(maxsize=512)
def cached_plan(operation: Operation, pickled_options: bytes, *specs: Any) -> Plan:
    return _make_plan(operation, pickle.loads(pickled_options), specs)


def backend_name(requested: Any) -> str:
    name = parse_name("backend", requested, ("auto", *backend.NAMES))
    return "cpu" if name == "auto" else name


def choose(kernels: Sequence[Kernel], problem: Problem) -> Kernel:
    return min((kernel for kernel in kernels if kernel.declines(problem) is None), key=lambda k: k.cost(problem))


def _make_plan(operation: Operation, options: Options, specs: Sequence[Any]) -> Plan:
    call = operation.describe([None if spec is None else Spec(*spec) for spec in specs], options)
    module = backend.load(backend_name(options.get("backend", "auto")))
    passes = [part for problem in call.problems for part in module.lower(problem)]
    return Plan(call.result, call.result.nbytes, tuple(choose(module.KERNELS, part).plan(part) for part in passes))
