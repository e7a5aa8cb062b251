"""From a call to its kernels: validate, lower, choose, and remember the plan."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from convjit import backend, hosting
from convjit.arrays import device, driver, host, libraries, results, streams
from convjit.arrays.libraries import DeviceArray
from convjit.backend import ChecksOperands, Kernel, Packs, Runner, sequence
from convjit.problem import FIRST, OUT, Operation, Problem, Spec, temporaries
from convjit.problem.host_passes import AnyProblem
from convjit.problem.options import parse_name

Options = Mapping[str, Any]

KEPT_PLANS = 512


@dataclass(frozen=True, eq=False)
class Plan:
    result: Spec
    nbytes: int
    run: Runner
    new_result: Callable[[], np.ndarray]  # on the host
    inputs: Sequence[Spec | None]

    @hosting.cached_attribute
    def checking_run(self) -> Any:
        """`run` with a check of the operands, where its back end has one. Otherwise None."""
        return self.run.checking([*self.inputs, self.result]) if isinstance(self.run, ChecksOperands) else None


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
    if out is None and host.is_tensor(operands[FIRST]):
        out = host.tensors().empty(plan.result)
        arrays[OUT] = host.tensors().view(out)
    elif out is None:
        arrays[OUT] = plan.new_result()
    else:
        host.check_overlap(arrays, operation.operand_names)
    plan.run(arrays, packs)
    return host.like(arrays[OUT], operands[FIRST], options.get("dtype") is not None) if out is None else out


def adopt(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    """The five operands where they live: each a NumPy array, a `DeviceArray` or None."""
    named = zip(operands[:OUT], operation.operand_names, strict=False)
    arrays: list[Any] = [None if operand is None else device.as_input(operand, name) for operand, name in named]
    return [*arrays, None if operands[OUT] is None else device.as_output(operands[OUT], arrays[FIRST])]


def find_plan(operation: Operation, options: Options, arrays: Sequence[Any], gpu: int | None = None) -> Plan:
    """The plan for arrays that are all on the host, or all on the current GPU, whose number is `gpu`."""
    specs = [None if array is None else (array.shape, array.strides, array.dtype) for array in arrays]
    key = options_key(options)
    kept = [] if key is None else _kept_plan(operation, key, gpu, *specs)
    if not kept:
        kept.append(_make_plan(operation, options, specs, gpu))
    return kept[0]


def options_key(options: Options) -> bytes | None:
    """A pickle is an exact key: it takes lists and arrays, and tells 1 from 1.0 and True."""
    try:
        return pickle.dumps(options)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


@lru_cache(maxsize=KEPT_PLANS)
def _kept_plan(*_key: Any) -> list[Plan]:
    """Room for one plan. It is made from the caller's own options, which may hold more than their pickle does."""
    return []


forget_plans = _kept_plan.cache_clear


def backend_name(requested: Any, on_gpu: bool = False) -> str:
    """One of `backend.NAMES`, or "cuda", which `backend.resolve` settles."""
    name = parse_name("backend", requested, ("auto", "cuda", *backend.NAMES), {"gpu": "A GPU is 'cuda'."})
    return ("cuda" if on_gpu else "cpu") if name == "auto" else name


def choose(kernels: Sequence[Kernel], problem: Problem) -> Kernel:
    return min((kernel for kernel in kernels if kernel.declines(problem) is None), key=lambda k: k.cost(problem))


def link(problems: Sequence[AnyProblem], name: str) -> Runner:
    """What solves `problems` in order on back end `name`. Their views may name any number of operands.

    One that is listed several times is planned once.
    """
    module, distinct = backend.load(name), {id(each): each for each in problems}

    def plan(part: AnyProblem) -> Any:
        if type(part) is Problem:
            return choose(module.KERNELS, part).plan(part)
        return module.PLANNERS[type(part)](part)

    lowered = lower([*distinct.values()], name)
    planned = {key: [*map(plan, parts)] for key, parts in zip(distinct, lowered, strict=True)}
    return module.link([part for each in problems for part in planned[id(each)]], temporaries(chain(*lowered)))


def lower(problems: Sequence[AnyProblem], name: str) -> list[list[Any]]:
    """The passes that each one becomes."""
    module, spare = backend.load(name), -1 - len(temporaries(problems))
    return [module.lower(each, spare) if type(each) is Problem else [each] for each in problems]


def _make_plan(operation: Operation, options: Options, specs: Sequence[Any], gpu: int | None = None) -> Plan:
    specs = [None if spec is None else Spec(*spec) for spec in specs]
    call = operation.describe(specs, options)
    name = backend.resolve(backend_name(options.get("backend", "auto"), gpu is not None))
    backend.load(name)  # so that even an empty call says if it cannot run
    run: Runner
    if not call.problems:
        run = sequence.link([], [])
    elif (name in backend.GPU_NAMES) == (gpu is not None):
        run = link(call.problems, name)
    elif gpu is None:
        run = partial(streams.visit_gpu, partial(find_plan, operation, deepcopy(options)), operation.operand_names)
    else:
        run = partial(streams.visit_host, partial(execute, operation, options=deepcopy(options)))
    return Plan(call.result, call.result.nbytes, run, results.maker(call.result), specs[:OUT])
