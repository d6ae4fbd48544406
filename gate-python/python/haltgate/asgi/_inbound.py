"""Reads a message ahead of the app, to notice a client that leaves while its output is held."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from haltgate.asgi._types import Message, Receive, Scope

_log = logging.getLogger("haltgate")


class Inbound:
    """Input starts work, so it too waits for `allowed`, which raises if the request has ended."""

    def __init__(
        self, scope: Scope, receive: Receive, allowed: Callable[[], Awaitable[None]]
    ) -> None:
        self._allowed = allowed
        self._receive = receive
        self._disconnect_type = f"{scope['type']}.disconnect"
        self._messages: deque[Message] = deque()
        self._changed = asyncio.Event()
        self._listeners = 0
        #: Resolves to the last message, once the client has left or been sent away.
        self.disconnected: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    async def read_ahead(self) -> None:
        try:
            while (message := await self._receive())["type"] != self._disconnect_type:
                self._messages.append(message)
                self._notify()
                more_may_come = message.get("more_body") or message["type"] != "http.request"
                while self._messages and (more_may_come or len(self._messages) > 1):
                    await self._changed.wait()
            self._set_disconnected(message)
        except Exception:
            _log.debug("cannot read from the client", exc_info=True)
            self.disconnect()

    async def receive(self) -> Message:
        self._listeners += 1
        try:
            while not (self._messages or self.disconnected.done()):
                await self._changed.wait()
            if self._messages:
                try:
                    await self._allowed()
                except ConnectionAbortedError:
                    self.disconnect()
        finally:
            self._listeners -= 1
        if self._messages:
            self._notify()
            return self._messages.popleft()
        # Unless it has left, another of the app's tasks took the message meanwhile.
        return self.disconnected.result() if self.disconnected.done() else await self.receive()

    def disconnect(self) -> bool:
        """Tells the app that the client has gone, and returns whether it was listening."""
        self._messages.clear()
        self._set_disconnected({"type": self._disconnect_type, "code": 1008})
        return self._listeners > 0

    def _set_disconnected(self, message: Message) -> None:
        if not self.disconnected.done():
            self.disconnected.set_result(message)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
