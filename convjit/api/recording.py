"""Finds out what one of our functions would ask the dispatcher for, without computing it."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from convjit import dispatch
from convjit.arrays import results
from convjit.problem import OUT, Call, Operation, Spec


class Request(NamedTuple):
    operation: Operation
    operands: Sequence[Any]  # as the function gave them
    arrays: Sequence[Any]  # and as `dispatch.adopt` sees them
    options: Mapping[str, Any]
    call: Call
    result: Any  # what the function was told it is


recording: ContextVar[list[Request] | None] = ContextVar("recording", default=None)


def requests_of(taker: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[list[Request], Any]:
    """The requests of `function(*arguments, **options)`, and what it returns, whose values mean nothing."""
    if not str(getattr(function, "__module__", "")).startswith("convjit."):
        raise TypeError(f"{taker} takes a Conv or a function of convjit's, such as filter2d, not {function!r}.")
    requests: list[Request] = []
    token = recording.set(requests)
    try:
        return requests, function(*arguments, **options)
    finally:
        recording.reset(token)


def note(requests: list[Request], operation: Operation, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
    arrays = dispatch.adopt(operation, operands)
    call = operation.describe([None if a is None else Spec.of(a) for a in arrays], options)
    result = results.empty(call.result, call.result.nbytes) if operands[OUT] is None else operands[OUT]
    requests.append(Request(operation, operands, arrays, options, call, result))
    return result
