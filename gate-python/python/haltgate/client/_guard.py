"""A decorator that lets a function run only under a claimed approval."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._requests import ApprovalRequest, Environment, ProposedAction, new_call_id
from haltgate.client._times import Duration
from haltgate.client._unfinished import refuse_unfinished

if TYPE_CHECKING:
    from haltgate.client._clients import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")

# A framework passes these, and never the model. They can hold the application's secrets.
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("fastmcp", "Context"),
    ("langgraph", "Runtime"),
    ("langgraph", "ToolRuntime"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}


@dataclass(frozen=True)
class Guard:
    endpoint: Endpoint
    tool: str | None
    plan_version: str | Callable[[], str] | None
    effect: str | None
    environment: Environment | None
    timeout: Duration | None
    ignore: str | Collection[str]

    def blocking(self, client: Client, function: Callable[P, T]) -> Callable[P, T]:
        self._check(function, is_async=False)

        @wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            request = client._run(self._claim(function, args, kwargs))
            try:
                result = function(*args, **kwargs)
                refuse_unfinished(request.action.tool, result)
            except Exception as error:
                client._run(request.report(error))
                raise
            client._run(request.report(None))
            return result

        return guarded

    def awaitable(
        self, client: AsyncClient, function: Callable[P, Awaitable[T]]
    ) -> Callable[P, Awaitable[T]]:
        self._check(function, is_async=True)

        @wraps(function)
        async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            request = await client._run(self._claim(function, args, kwargs))
            try:
                result = await function(*args, **kwargs)
                refuse_unfinished(request.action.tool, result)
            except Exception as error:
                await client._run(request.report(error))
                raise
            await client._run(request.report(None))
            return result

        return guarded

    def _claim(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Steps[ApprovalRequest]:
        arguments = {
            name: value
            for name, value in _arguments(function, args, kwargs).items()
            if name not in self._ignored() and not _is_framework_context(value)
        }
        version = self.plan_version() if callable(self.plan_version) else self.plan_version
        tool = self.tool or function.__name__
        action = ProposedAction(
            tool, arguments, new_call_id(), version, self.effect, self.environment
        )
        return ApprovalRequest.claimed(self.endpoint, action, self.timeout, is_new_call=True)

    def _ignored(self) -> set[str]:
        return {self.ignore} if isinstance(self.ignore, str) else set(self.ignore)

    def _check(self, function: Callable[..., object], *, is_async: bool) -> None:
        # Otherwise its body would run at some later time, perhaps after a stop.
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be guarded; guard what it calls")
        if inspect.iscoroutinefunction(function) != is_async:
            raise TypeError("guard an async function with an AsyncClient, and others with a Client")
        if unknown := self._ignored() - inspect.signature(function).parameters.keys():
            raise TypeError(f"`ignore` names {min(unknown)!r}, which is none of its parameters")


def _is_framework_context(value: object) -> bool:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    return not kinds.isdisjoint(_CONTEXTS)


def _arguments(
    function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The call's arguments by name, without a method's `self` or `cls`."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if first := next(iter(signature.parameters.values()), None):
        value = arguments[first.name]
        if first.kind is first.VAR_POSITIONAL:
            if value and _is_method_of(value[0], function):
                arguments[first.name] = value[1:]
        elif _is_method_of(value, function):
            del arguments[first.name]
    return arguments


def _is_method_of(receiver: object, function: Callable[..., object]) -> bool:
    """A parameter's name cannot tell: a plain function's `cls` is for its approver to see."""
    inner = inspect.unwrap(function, stop=_is_bound)
    if _is_bound(inner):
        return False
    class_name, _, name = getattr(function, "__qualname__", "").rpartition(".")
    own_classes = receiver.__mro__ if isinstance(receiver, type) else ()
    for kind in (*own_classes, *type(receiver).__mro__):
        if kind.__qualname__ == class_name and name in vars(kind):
            return not isinstance(vars(kind)[name], staticmethod)
        # One that was written outside its class, or lost its name to a decorator.
        members = [it.__func__ if isinstance(it, classmethod) else it for it in vars(kind).values()]
        if any(isinstance(it, FunctionType) and inspect.unwrap(it) is inner for it in members):
            return True
    return False


def _is_bound(function: object) -> bool:
    """The signature of a bound method has no receiver to leave out."""
    return hasattr(function, "__self__")
