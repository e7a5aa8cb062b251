"""Lets users' `@njit` code call a plan. To Numba, a prepared call is the address of a record."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import NumbaTypeError, types
from numba.extending import NativeValue, lower_builtin, register_model, unbox

from convjit.backend import Packs
from convjit.backend.cpu.runtime import threads
from convjit.backend.cpu.runtime.compiler import WORD_TYPE, is_prange_body, lower_constant
from convjit.backend.cpu.runtime.jit import helper, routine
from convjit.backend.cpu.runtime.link import Linked
from convjit.backend.cpu.runtime.memory import Tables, address, get, on_stack, put, stack_bytes
from convjit.backend.cpu.runtime.operands import (
    DIFFERS,
    ITEMS_OFFSET,
    OVERLAPS,
    TYPE_OFFSET,
    WRITEABLE,
    ArrayObject,
    Expected,
)
from convjit.backend.cpu.runtime.records import (
    WORD,
    AddressModel,
    Record,
    call_address,
    item,
    offset_of,
    size_of,
    word_at,
)
from convjit.backend.cpu.runtime.run import NO_MEMORY, Plan, Run, run_routine
from convjit.backend.cpu.runtime.threads import MOST_THREADS, Team
from convjit.problem import FIRST, OUT, Spec

_ERRORS = {
    DIFFERS: (ValueError, "x or out lacks the shape, strides or type that the step was prepared for."),
    OVERLAPS: (ValueError, "out overlaps x; it must be separate memory."),
    NO_MEMORY: (MemoryError, "No memory for the call's workspace."),
}

_frozen_in: list[Any] = []  # steps that compiled functions hold as constants


class _Enter(Protocol):
    """x and `out` each list an array's address, shape and strides. x is 0 if either has the wrong type or rank."""

    def __call__(self, step: Any, x: int, out: int, in_prange: int, /) -> int: ...


class _Step(NamedTuple):
    enter: _Enter
    run: Run
    plan: Plan
    kept_weights: int
    operands: int  # for each slot: an object, or FIRST or OUT to take that argument
    most_threads: int
    failure: int = 0  # of a call inside `prange`, where Numba loses errors


_FAILURE = offset_of(_Step, "failure") // WORD


class StepType(types.Callable):
    """Its name holds the type and rank of x and of `out`."""

    def __init__(self, x: Spec, out: Spec) -> None:
        self.arrays = [(spec.dtype.name, len(spec.shape)) for spec in (x, out)]
        super().__init__(f"convjit step{self.arrays}")

    def get_call_type(self, _context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or len(arguments) != 2 or not all(isinstance(each, types.Array) for each in arguments):
            raise NumbaTypeError("A prepared step takes two arrays, by position: step(x, out).")
        return types.none(*arguments).replace(recvr=self)

    def get_call_signatures(self) -> tuple[Any, bool]:
        return (), False

    def get_impl_key(self, _signature: Any) -> Any:
        return StepType


class CompiledStep:
    """`operands` has the five arrays or None, with FIRST or OUT in the place of one that each call brings."""

    def __init__(self, linked: Linked, operands: Sequence[Any], packs: Packs, x: Spec, out: Spec) -> None:
        self.numba_type, self._linked, self._tables = StepType(x, out), linked, Tables()
        objects = [each if type(each) is int else id(each) for each in operands]
        kept, _ = linked.keep_weights([None if type(each) is int else each for each in operands], packs)
        plan = linked.plan(keeps_weights=True)._replace(holds_gil=False)
        most_threads = MOST_THREADS if linked.is_threaded else 1
        step = _Step(_enter_routine(), run_routine(), plan, kept, self._tables.list(objects).address, most_threads)
        self._address = self._tables.add(step)
        if linked.is_threaded:  # now, rather than under the lock of a compilation that uses this step
            threads.available()

    @property
    def address(self) -> int:
        if self._linked.is_threaded:
            threads.available()
        return self._address


register_model(StepType)(AddressModel)


@unbox(StepType)
def _unbox(_kind: StepType, step: Any, c: Any) -> Any:
    compiled = c.pyapi.object_getattr_string(step, "_for_njit")
    number = c.pyapi.object_getattr_string(compiled, "address")
    c.pyapi.decref(compiled)
    with c.builder.if_then(c.pyapi.c_api_error(), likely=False):
        c.builder.ret(c.pyapi.get_null_object())
    value = c.pyapi.long_as_longlong(number)
    c.pyapi.decref(number)
    lost = word_at(c.builder, value, WORD_TYPE(_FAILURE))
    c.builder.store(WORD_TYPE(0), lost)

    def raise_lost_error() -> None:
        status = c.builder.load(lost)
        for failure, (error, message) in _ERRORS.items():
            with c.builder.if_then(c.builder.icmp_signed("==", status, WORD_TYPE(failure)), likely=False):
                c.pyapi.err_set_string(f"PyExc_{error.__name__}", message)
                c.builder.ret(c.pyapi.get_null_object())

    return NativeValue(value, cleanup=raise_lost_error)


@lower_constant(StepType)
def _constant(context: Any, builder: Any, _kind: StepType, step: Any) -> Any:
    _frozen_in.append(step)
    return builder.ptrtoint(context.add_dynamic_addr(builder, step._for_njit.address, "convjit step"), WORD_TYPE)


@lower_builtin(StepType, StepType, types.Array, types.Array)
def _call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (step_type, *kinds), (step, *arrays) = signature.args, values

    def listed(kind: Any, value: Any) -> Any:
        array, axes = context.make_array(kind)(context, builder, value), range(kind.ndim)
        sizes = [builder.extract_value(part, axis) for part in (array.shape, array.strides) for axis in axes]
        words = on_stack(builder, WORD_TYPE, 1 + len(sizes))
        for index, word in enumerate([builder.ptrtoint(array.data, WORD_TYPE), *sizes]):
            builder.store(word, builder.gep(words, [WORD_TYPE(index)]))
        return builder.ptrtoint(words, WORD_TYPE)

    fits = step_type.arrays == [(str(kind.dtype), kind.ndim) for kind in kinds] and kinds[1].mutable
    if fits and kinds[0].dtype == types.boolean:
        context.compile_internal(builder, _check_bools, types.none(kinds[0]), arrays[:1])
    in_prange = WORD_TYPE(int(is_prange_body(builder.function)))  # which TBB cannot tell on the caller's own thread
    enter = builder.load(word_at(builder, step, WORD_TYPE(0)))
    lists = map(listed, kinds, arrays) if fits else [WORD_TYPE(0)] * 2
    status = call_address(builder, enter, [step, *lists, in_prange])
    for failure, (error, message) in _ERRORS.items():
        with builder.if_then(builder.icmp_signed("==", status, WORD_TYPE(failure)), likely=False):
            context.call_conv.return_user_exc(builder, error, (message,))
    return context.get_dummy_value()


def _check_bools(x: Any) -> None:
    """Kernels read bools as bytes, and PIL writes True as 255."""
    bits = np.uint8(0)
    for byte in x.view(np.uint8).flat:
        bits |= byte
    if bits > 1:
        raise ValueError("x holds True as a byte other than 1; pass x.view(np.uint8) != 0.")


@helper
def _stand_in(array: Record, words: int, expected: Expected) -> int:
    """Fill in what NumPy's object would hold, and return where that object would start."""
    array.type, array.dtype, array.flags = expected.type, expected.dtype, WRITEABLE
    array.data, array.ndim = get(words, 0), expected.shape.length
    array.shape, array.strides = words + WORD, words + WORD * (1 + expected.shape.length)
    return address(array) - TYPE_OFFSET


@routine
def _enter_routine() -> _Enter:
    tuple_room, array_room = stack_bytes(ITEMS_OFFSET + (OUT + 1) * WORD), stack_bytes(2 * size_of(ArrayObject))

    def enter(step: _Step, x: int, out: int, in_prange: int) -> int:
        operands, arrays, plan, status = tuple_room(), array_room(), step.plan, DIFFERS
        team = item(Team, plan.team, 0)
        if x:
            x = _stand_in(item(ArrayObject, arrays, 0), x, item(Expected, plan.expected, FIRST))
            out = _stand_in(item(ArrayObject, arrays, 1), out, item(Expected, plan.expected, OUT))
            put(operands + TYPE_OFFSET, 1, OUT + 1)
            for slot in range(OUT + 1):
                source = get(step.operands, slot)
                put(operands + ITEMS_OFFSET, slot, x if source == FIRST else out if source == OUT else source)
            alone = step.most_threads == 1 or in_prange or threads.in_users_prange(team)
            status = step.run(plan, operands, step.kept_weights, 1 if alone else step.most_threads)
        if status and (in_prange or threads.in_users_prange(team)):
            put(address(step), _FAILURE, status)
        return status

    return enter
