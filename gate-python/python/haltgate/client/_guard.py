"""A decorator that lets a function run only under a claimed approval."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from haltgate.client._exchange import Endpoint, Plan
from haltgate.client._requests import Call, Environment, Request, new_call_id
from haltgate.client._times import Duration

if TYPE_CHECKING:
    from haltgate.client._clients import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Guard:
    endpoint: Endpoint
    tool: str | None
    plan_version: str | Callable[[], str] | None
    effect: str | None
    environment: Environment | None
    timeout: Duration | None

    def blocking(self, client: Client, function: Callable[P, T]) -> Callable[P, T]:
        _check(function, is_async=False)

        @wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            request = client._run(self._claim(function, args, kwargs))
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                client._run(request.report(error))
                raise
            client._run(request.report(None))
            return result

        return guarded

    def awaitable(
        self, client: AsyncClient, function: Callable[P, Awaitable[T]]
    ) -> Callable[P, Awaitable[T]]:
        _check(function, is_async=True)

        @wraps(function)
        async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            request = await client._run(self._claim(function, args, kwargs))
            try:
                result = await function(*args, **kwargs)
            except Exception as error:
                await client._run(request.report(error))
                raise
            await client._run(request.report(None))
            return result

        return guarded

    def _claim(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Plan[Request]:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        plan = self.plan_version() if callable(self.plan_version) else self.plan_version
        tool = self.tool or function.__name__
        call = Call(tool, bound.arguments, new_call_id(), plan, self.effect, self.environment)
        return Request.claimed(self.endpoint, call, self.timeout)


def _check(function: Callable[..., object], *, is_async: bool) -> None:
    """Otherwise its body would run at some later time, perhaps after a stop."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a generator cannot be guarded; guard what it calls")
    if inspect.iscoroutinefunction(function) != is_async:
        raise TypeError("guard an async function with an AsyncClient, and others with a Client")
