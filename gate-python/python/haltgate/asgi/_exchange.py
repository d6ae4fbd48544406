"""One admitted request, from its first byte to its last. No write passes without an Allow.

Under a budget, no output of a model passes until the app has charged the permit or handed it on.

Every token passes here. So the app runs in the server's own task, an allowed write is the server's
own coroutine, and a request gets tasks only once the gate has refused it or it has gone silent.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterator
from typing import Any

from haltgate._errors import Denied
from haltgate._native import Permit
from haltgate.asgi import _early_stream, _waiters
from haltgate.asgi._inbound import Inbound
from haltgate.asgi._interruptible import Interruptible
from haltgate.asgi._outbound import CutOff, Outbound, is_event_stream
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._routes import route_of
from haltgate.asgi._types import App, Message, Receive, Scope, Send
from haltgate.asgi._watcher import Watcher

SCOPE_KEY = "haltgate.exchange"
#: How long an app that listens for a disconnect has to clean up, before it is cancelled.
CLEANUP_TIMEOUT_S = 1.0

_UNCOUNTED = "The grant has a budget, and this server counted no tokens; its log says why."
_CROWDED = "It is held, and too many requests are waiting already."
_HOW_TO_CHARGE = (
    "refused %r: the grant %s has a budget, and the app charged nothing. Before any output, call "
    "`haltgate.asgi.permit_of(scope).spend(tokens)` until it allows, or pass that permit's "
    "`ticket()` to the process that charges. List a route that runs no model in `keyed_routes`."
)

_log = logging.getLogger("haltgate")


def permit_of(scope: Scope) -> Permit:
    """The permit of the request that `scope` describes. Raises `Denied` if there is none."""
    exchange: Exchange | None = scope.get(SCOPE_KEY)
    if exchange is None:
        raise Denied("internal")
    return exchange.permit


class Exchange:
    #: Whether the client will read events, once that is known.
    wants_events: bool | None = None
    _late_answer: _early_stream.LateAnswer | None = None
    _keeping_alive: "asyncio.Task[None] | None" = None
    _has_place = False

    def __init__(
        self,
        permit: Permit,
        watcher: Watcher,
        scope: Scope,
        receive: Receive,
        send: Send,
        *,
        runs_model: bool,
    ) -> None:
        self.permit = permit
        self._watcher = watcher
        self._runs_model = runs_model
        self._scope = scope
        self._outbound = Outbound(scope, send)
        self._inbound = Inbound(scope, receive, self._until_allowed)
        self._rejection: asyncio.Future[Rejection] = asyncio.get_running_loop().create_future()
        self._pending_head: Message | None = None
        self._error_page: Message | None = None
        #: Whether the answer has begun, and there is no rejection.
        self._is_answering = False
        self._work = Interruptible()
        self._watching: asyncio.Task[None] | None = None
        self._aborting: asyncio.Task[None] | None = None

    def reject(self, rejection: Rejection) -> None:
        """Ends the request now. The first rejection is the one that the client sees."""
        if not self._rejection.done():
            self._rejection.set_result(rejection)
            self._is_answering = False
            if self._work.is_running and not self._outbound.is_complete:
                self._aborting = asyncio.create_task(self._abort(rejection))

    def refuse(self, reason: str, resets_at: int | None = None) -> None:
        self.reject(Rejection.refusing(reason, resets_at=resets_at or self.permit.resets_at))

    async def run(self, app: App) -> None:
        self._watcher.add(self)
        try:
            with self._work:
                await self._serve(app)
            if self._aborting:
                await self._aborting
        finally:
            self._watcher.remove(self)
            self.permit.close()
            self._leave_waiters()
            for task in filter(None, (self._watching, self._aborting, self._keeping_alive)):
                task.cancel()

    async def wait_to_begin(self) -> None:
        """Waits out a hold that is in force before the work has begun."""
        reason = self.join_waiters()
        too_long = asyncio.get_running_loop().call_later(
            _waiters.LONGEST_WAIT_S, self.refuse, reason or "stale"
        )
        try:
            await self._until_allowed()
        finally:
            too_long.cancel()
            self._leave_waiters()

    def join_waiters(self) -> str | None:
        """If it is held, takes a place among those that wait or is refused, and says why."""
        verdict = self.permit.check()
        if verdict.held and not self._has_place:
            self._has_place = self._watcher.waiters.join(self.permit.grant_id)
            if not self._has_place:
                self.reject(Rejection.refusing(verdict.reason or "internal", _CROWDED))
            self.on_refusal()
        return verdict.reason if verdict.held else None

    def on_refusal(self) -> None:
        if self._watching is None and self._work.is_running:
            self._watching = asyncio.create_task(self._watch())

    def on_tick(self) -> None:
        is_free = self._keeping_alive is None or self._keeping_alive.done()
        if self._outbound.has_been_silent() and is_free:
            self._keeping_alive = asyncio.create_task(self._keep_alive())

    def _leave_waiters(self) -> None:
        if self._has_place:
            self._has_place = False
            self._watcher.waiters.leave(self.permit.grant_id)

    async def _keep_alive(self) -> None:
        if self._rejection.done():
            return
        with contextlib.suppress(OSError):
            if self._outbound.is_unanswered and (head := self._take_early_head()):
                await self._outbound.write(head)
            await self._outbound.keep_alive()

    def _take_early_head(self) -> Message | None:
        """The app's own, if it is that of an event stream, or else one for a request that waits."""
        if (head := self._pending_head) is not None:
            if head["status"] >= 300 or not is_event_stream(head):
                return None
            self._pending_head = None
            return head
        if not self._has_place or self._scope["type"] != "http":
            return None
        if self.wants_events is None:
            self.wants_events = _early_stream.is_asked_for(self._scope, self._inbound.body_ahead)
        self._late_answer = _early_stream.LateAnswer() if self.wants_events else None
        return _early_stream.head() if self.wants_events else None

    async def _abort(self, rejection: Rejection) -> None:
        self.permit.close()
        # Frameworks stop their own tasks on a disconnect, but may orphan them when cancelled.
        listening = self._inbound.disconnect()
        asyncio.get_running_loop().call_later(
            CLEANUP_TIMEOUT_S if listening else 0, self._work.interrupt
        )
        try:
            with contextlib.suppress(OSError):
                await self._outbound.end(rejection)
        except CutOff:
            # The client learns of it only when the server does.
            self._work.interrupt()
            raise

    async def _serve(self, app: App) -> None:
        try:
            if not self.permit.check():
                await self.wait_to_begin()
            await app({**self._scope, SCOPE_KEY: self}, self._inbound.receive, self._send)
        except Exception as error:
            if isinstance(refusal := _refusal_in(error), Denied):
                self.refuse(refusal.reason)
            elif refusal is not None:
                self.reject(refusal.rejection)
            elif self._rejection.done() or self._inbound.disconnected.done():
                # A failed `send` comes back in whatever form the framework gives it.
                _log.debug("the app failed after its request had ended", exc_info=True)
            else:
                raise
        finally:
            if self._error_page is not None:
                with contextlib.suppress(OSError):
                    await self._write(self._error_page)
        if self._late_answer is not None and (rejection := self._late_answer.rejection()):
            # A failure's text is the app's too, so it needs an Allow.
            with contextlib.suppress(OSError):
                await self._until_allowed()
            self.reject(rejection)

    async def _watch(self) -> None:
        """From the first refusal on: notices a client that leaves, and ends the request in time."""
        with _cancelling(asyncio.create_task(self._inbound.read_ahead())):
            reason = None
            try:
                reason = (await self.permit.ended()).reason
            except Exception:
                _log.exception("cannot watch a request's permit")
            self.refuse(reason or "internal")

    def _send(self, message: Message) -> Awaitable[None]:
        permit = self.permit
        if self._is_answering and permit.check() and not (self._runs_model and permit.needs_charge):
            return self._outbound.write(message)
        return self._send_when_releasable(message)

    async def _send_when_releasable(self, message: Message) -> None:
        if self._late_answer is not None and self._late_answer.absorbs(message):
            return
        if message["type"] == "http.response.start":
            # Kept until there is a body, so that an early refusal still gets its own status.
            self._pending_head, self._is_answering = message, False
        elif (
            self._pending_head
            and self._pending_head["status"] == 500
            and not message.get("more_body")
        ):
            # Frameworks send this page before they raise, and what they raise may be a `Denied`.
            self._error_page = message
        else:
            await self._write(message)

    async def _write(self, message: Message) -> None:
        if self._pending_head is not None:
            await self._until_releasable(message)
            # A keep-alive may have taken it meanwhile.
            start, self._pending_head = self._pending_head, None
            if start is not None:
                await self._outbound.write(start)
        await self._until_releasable(message)
        self._is_answering = True
        await self._outbound.write(message)

    async def _until_releasable(self, message: Message) -> None:
        """Asked for each message, since a budget can be set while the request runs."""
        await self._until_allowed()
        is_uncounted = self._runs_model and self.permit.needs_charge
        if is_uncounted and self._outbound.is_output(message, self._pending_head):
            _log.error(_HOW_TO_CHARGE, route_of(self._scope), self.permit.grant_id)
            self.reject(Rejection.refusing("internal", _UNCOUNTED))
            raise ConnectionAbortedError("the request has ended")

    async def _until_allowed(self) -> None:
        """Returns straight from an Allow, with no suspension in between."""
        while not self._rejection.done():
            verdict = self.permit.check()
            if verdict:
                return
            if verdict.final:
                self.refuse(verdict.reason or "internal")
            elif self._inbound.disconnected.done():
                break
            else:
                self.on_refusal()
                ready = asyncio.create_task(self.permit.wait_async())
                events: list[asyncio.Future[Any]] = [
                    ready,
                    self._rejection,
                    self._inbound.disconnected,
                ]
                with _cancelling(ready):
                    await asyncio.wait(events, return_when="FIRST_COMPLETED")
                    if ready.done():
                        ready.result()
        raise ConnectionAbortedError("the request has ended")


def _refusal_in(error: BaseException) -> Rejected | Denied | None:
    if isinstance(error, Rejected | Denied):
        return error
    # Python 3.10 has exception groups only from a library.
    return next(filter(None, map(_refusal_in, getattr(error, "exceptions", ()))), None)


@contextlib.contextmanager
def _cancelling(*tasks: "asyncio.Task[Any]") -> Iterator[None]:
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
