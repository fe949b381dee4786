"""Lets a model's method be written once, and be called both with and without `await`.

The method is a generator. It yields the trees that it wants run, and is sent their logits.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import signature, unwrap
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, get_args

from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.plan import Tree
from s1rt.scoring.arrays import Floats


class _Scheduled(Protocol):
    @property
    def scheduler(self) -> Scheduler: ...


T = TypeVar("T")
M = TypeVar("M", bound=_Scheduled)
A = ParamSpec("A")
Steps: TypeAlias = Generator[Sequence[Tree], list[Floats], T]

CALLER_LEVEL = 4
"""The `stacklevel` at which a warning from a method's own body names the code that called it."""


@dataclass(frozen=True)
class Done(Generic[T]):
    result: T


def blocking(method: Callable[Concatenate[M, A], Steps[T]]) -> Callable[Concatenate[M, A], T]:
    """Make a generator method into one that waits for its passes and returns its result."""

    @wraps(method)
    def call(model: M, /, *args: A.args, **kwargs: A.kwargs) -> T:
        steps = method(model, *args, **kwargs)
        step = advance(steps, None)
        while not isinstance(step, Done):
            step = advance(steps, model.scheduler.run(step))
        return step.result

    _show_result_type(call)
    return call


def awaitable(
    method: Callable[Concatenate[M, A], T],
) -> Callable[Concatenate[M, A], Coroutine[Any, Any, T]]:
    """Make the async form of a `blocking` method. It holds no thread while it waits for a pass."""
    generator = unwrap(method)

    @wraps(generator)
    async def call(model: M, /, *args: A.args, **kwargs: A.kwargs) -> T:
        steps: Steps[T] = generator(model, *args, **kwargs)
        step = await asyncio.to_thread(advance, steps, None)
        while not isinstance(step, Done):
            logits = await asyncio.wrap_future(model.scheduler.submit(step))
            step = await asyncio.to_thread(advance, steps, logits)
        return step.result

    call.__name__ += "_async"
    call.__qualname__ += "_async"
    _show_result_type(call)
    return call


def _show_result_type(call: Callable[..., object]) -> None:
    """Make `help` show what a method returns, where it would show the generator that it wraps."""
    wrapped = signature(call)
    result = get_args(wrapped.return_annotation)[-1]
    vars(call)["__signature__"] = wrapped.replace(return_annotation=result)
    call.__annotations__ = call.__annotations__ | {"return": result}


def advance(steps: Steps[T], logits: list[Floats] | None) -> Sequence[Tree] | Done[T]:
    """Start the steps, or send them the logits of their last trees."""
    try:
        return next(steps) if logits is None else steps.send(logits)
    except StopIteration as stop:  # which a future cannot carry
        return Done(stop.value)
