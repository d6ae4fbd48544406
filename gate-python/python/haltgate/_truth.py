"""Values that `if` would take for an Allow, and that therefore refuse to be tested."""

from collections.abc import Callable, Coroutine, Generator, Hashable
from functools import update_wrapper
from types import MethodType
from typing import Any, NoReturn, TypeVar, cast

from haltgate._native import Verdict

Id = TypeVar("Id", bound=Hashable)
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class Refusals(dict[Id, Verdict]):
    """The requests of a batch that are not allowed, by id. It has no truth value."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a batch returns its refusals, which have no truth value: write "
            "`if request_id not in refusals:`, or `if len(refusals) == 0:` for all allowed"
        )


def must_be_awaited(function: F) -> F:
    """Decorates an async function, so that `if function():` raises where it would be true."""
    return cast(F, _AsyncFunction(function))


class _AsyncFunction:
    def __init__(self, function: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return _Unawaited(self._function(*args, **kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> object:
        # With the function's `__code__`, frameworks still see that it must be awaited.
        return getattr(object.__getattribute__(self, "_function"), name)


class _Unawaited(Coroutine[Any, Any, T]):
    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __bool__(self) -> NoReturn:
        raise TypeError("this call has no answer until it is awaited: write `if await ...:`")

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        try:
            return self._coroutine.throw(*error)
        finally:
            # Its traceback holds this frame, and that cycle would keep the wait's descriptor open.
            del error

    def close(self) -> None:
        self._coroutine.close()

    def __getattr__(self, name: str) -> object:
        # asyncio, anyio and debuggers read a task's name and frame from its coroutine.
        return getattr(object.__getattribute__(self, "_coroutine"), name)
