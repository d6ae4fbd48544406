"""Makes a blocking method of `Client` and an awaitable one of `AsyncClient` from one generator."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from haltgate._truth import must_be_awaited
from haltgate.client._endpoint import Steps

if TYPE_CHECKING:
    from haltgate.client._clients import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    rest: Steps[Page[T]] | None


class api_method(Generic[P, T]):
    """Decorates the steps of a method that has one answer."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @wraps(steps)
        def blocking(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return client._run(steps(client, *args, **kwargs))

        @wraps(steps)
        async def awaitable(client: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await client._run(steps(client, *args, **kwargs))

        self._blocking, self._awaitable = blocking, must_be_awaited(awaitable)

    @overload
    def __get__(self, client: Client, owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: AsyncClient, owner: Any) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, client: object, owner: Any) -> Any:
        return _bind(self._awaitable if owner._is_async else self._blocking, client)


class paged_api_method(Generic[P, T]):
    """Decorates the steps of a first page. The method fetches each page as it is reached."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[Page[T]]]) -> None:
        @wraps(steps)
        def blocking(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
            return client._iterate_pages(steps(client, *args, **kwargs))

        @wraps(steps)
        def awaitable(
            client: AsyncClient, /, *args: P.args, **kwargs: P.kwargs
        ) -> AsyncIterator[T]:
            return client._iterate_pages(steps(client, *args, **kwargs))

        self._blocking, self._awaitable = blocking, awaitable

    @overload
    def __get__(self, client: Client, owner: Any) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, client: AsyncClient, owner: Any) -> Callable[P, AsyncIterator[T]]: ...
    @overload
    def __get__(self, client: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, client: object, owner: Any) -> Any:
        return _bind(self._awaitable if owner._is_async else self._blocking, client)


def _bind(function: Callable[..., object], client: object) -> Callable[..., object]:
    return function if client is None else MethodType(function, client)
