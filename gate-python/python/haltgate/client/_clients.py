"""The two clients, which only carry steps out.

They use httpx's bare transports, which know nothing of proxies, redirects, cookies or `.netrc`:
the token goes to the URL that was named and nowhere else.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

import httpx

from haltgate._truth import must_be_awaited
from haltgate.client._actions import Action, AsyncAction
from haltgate.client._approvals import ApprovalMethods
from haltgate.client._check_ins import CheckIns, check_in
from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._guard import Guard
from haltgate.client._methods import Page, api_method
from haltgate.client._reads import ReadMethods
from haltgate.client._requests import (
    INTERRUPTIONS,
    ApprovalRequest,
    Environment,
    ProposedAction,
    load_run,
    new_call_id,
)
from haltgate.client._results import CheckIn
from haltgate.client._settings import find_token, find_urls, tls_context
from haltgate.client._times import Duration, milliseconds
from haltgate.client._writes import WriteMethods

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="_Api")

# A write can wait for two of the longest leases: one to strike a gate off, one to outlast it.
_TIMEOUT_S = 150.0
# Each request has a connection of its own. So a stop never queues behind other calls, an idle
# connection that has died cannot put a write in doubt, and no fork or event loop shares one.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)
_LINK_ERRORS = (httpx.RequestError, OSError)


class _Api(ReadMethods, WriteMethods, ApprovalMethods):
    _is_async = False

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: Duration = _TIMEOUT_S
    ) -> None:
        timeout_s = milliseconds("timeout", timeout) / 1000
        urls = find_urls(url)
        self._endpoint = Endpoint(urls, find_token(token), timeout_s)
        self._tls = tls_context(urls)
        self._open()

    @property
    def url(self) -> str:
        return self._endpoint.url

    @api_method
    def load_run(self, id: str) -> Steps[Any]:
        """What `Action.save_run` stored with that request, under this key."""
        return load_run(self._endpoint, id)

    @api_method
    def check_in(self) -> Steps[CheckIn]:
        """Under a grant's key: keeps that grant from being held as unattended, or ends that."""
        return check_in(self._endpoint)

    def _as(self, kind: type[C]) -> C:
        """A client of that kind, with these settings."""
        other = kind.__new__(kind)
        other._endpoint, other._tls = self._endpoint, self._tls
        other._open()
        return other

    def _open(self) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client holds a token, so it cannot be pickled")


class Client(_Api):
    """Manages grants under an operator's token, or delegates and asks under a grant's key.

    Whatever is not given comes from the `HALTGATE_` variables. Any thread may use it.
    """

    def _open(self) -> None:
        self._transport = httpx.HTTPTransport(verify=self._tls, limits=_LIMITS)

    def request_action(
        self,
        tool: str,
        arguments: object = None,
        *,
        call_id: str | None = None,
        plan_version: str | None = None,
        effect: str | None = None,
        environment: Environment | None = None,
    ) -> Action:
        """Asks to take one action. Asking again under one `call_id` finds the same request."""
        action = ProposedAction(
            tool, arguments, call_id or new_call_id(), plan_version, effect, environment
        )
        return Action(self, self._run(ApprovalRequest.make(self._endpoint, action)))

    def guard(
        self,
        tool: str | None = None,
        *,
        plan_version: str | Callable[[], str] | None = None,
        effect: str | None = None,
        environment: Environment | None = None,
        timeout: Duration | None = None,
        ignore: str | Collection[str] = (),
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """A decorator. Each call asks, waits, claims, runs the function and records the outcome."""
        guard = Guard(self._endpoint, tool, plan_version, effect, environment, timeout, ignore)
        return lambda function: guard.blocking(self, function)

    @contextmanager
    def checking_in(self) -> Iterator[CheckIn]:
        """Checks in now, and then from a thread until the block ends. Only the first can raise."""
        check_ins, has_ended = CheckIns(self._endpoint, self.check_in()), threading.Event()

        def repeat() -> None:
            while not has_ended.wait(check_ins.pause_s):
                self._run(check_ins.attempt())

        threading.Thread(target=repeat, name="haltgate-check-in", daemon=True).start()
        try:
            yield check_ins.latest
        finally:
            has_ended.set()

    def close(self) -> None:
        """Closes the connections of calls under way. An idle client has none."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    reply = self._perform(step)
                except INTERRUPTIONS as interruption:
                    step = steps.throw(interruption)
                else:
                    step = steps.send(reply)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    def _iterate_pages(self, steps: Steps[Page[T]] | None) -> Iterator[T]:
        while steps:
            page = self._run(steps)
            yield from page.items
            steps = page.rest

    def _perform(self, step: httpx.Request | float) -> httpx.Response | Exception | None:
        if not isinstance(step, httpx.Request):
            time.sleep(step)
            return None
        try:
            with closing(self._transport.handle_request(step)) as response:
                response.read()
        except _LINK_ERRORS as error:
            return error
        return response


class AsyncClient(_Api):
    """`Client`, for asyncio. A write that is cancelled may still be committed."""

    _is_async = True

    def _open(self) -> None:
        self._transport = httpx.AsyncHTTPTransport(verify=self._tls, limits=_LIMITS)

    @must_be_awaited
    async def request_action(
        self,
        tool: str,
        arguments: object = None,
        *,
        call_id: str | None = None,
        plan_version: str | None = None,
        effect: str | None = None,
        environment: Environment | None = None,
    ) -> AsyncAction:
        """Asks to take one action. Asking again under one `call_id` finds the same request."""
        action = ProposedAction(
            tool, arguments, call_id or new_call_id(), plan_version, effect, environment
        )
        return AsyncAction(self, await self._run(ApprovalRequest.make(self._endpoint, action)))

    def guard(
        self,
        tool: str | None = None,
        *,
        plan_version: str | Callable[[], str] | None = None,
        effect: str | None = None,
        environment: Environment | None = None,
        timeout: Duration | None = None,
        ignore: str | Collection[str] = (),
    ) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Awaitable[T]]]:
        """A decorator. Each call asks, waits, claims, runs the function and records the outcome."""
        guard = Guard(self._endpoint, tool, plan_version, effect, environment, timeout, ignore)
        return lambda function: guard.awaitable(self, function)

    @asynccontextmanager
    async def checking_in(self) -> AsyncIterator[CheckIn]:
        """Checks in now, and then from a task until the block ends. Only the first can raise."""
        check_ins = CheckIns(self._endpoint, await self.check_in())

        async def repeat() -> None:
            while True:
                await asyncio.sleep(check_ins.pause_s)
                await self._run(check_ins.attempt())

        task = asyncio.create_task(repeat())
        try:
            yield check_ins.latest
        finally:
            task.cancel()

    async def aclose(self) -> None:
        """Closes the connections of calls under way. An idle client has none."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()

    async def _run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    reply = await self._perform(step)
                except INTERRUPTIONS as interruption:
                    step = steps.throw(interruption)
                else:
                    step = steps.send(reply)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    async def _iterate_pages(self, steps: Steps[Page[T]] | None) -> AsyncIterator[T]:
        while steps:
            page = await self._run(steps)
            for item in page.items:
                yield item
            steps = page.rest

    async def _perform(self, step: httpx.Request | float) -> httpx.Response | Exception | None:
        if not isinstance(step, httpx.Request):
            await asyncio.sleep(step)
            return None
        try:
            async with aclosing(await self._transport.handle_async_request(step)) as response:
                await response.aread()
        except _LINK_ERRORS as error:
            return error
        return response
