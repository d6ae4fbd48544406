"""Reads a message ahead of the app, to notice a client that leaves while its output is held."""

import asyncio
import logging
from collections import deque

from haltgate.asgi._types import Message, Receive, Scope

_log = logging.getLogger("haltgate")


class Inbound:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._disconnect = f"{scope['type']}.disconnect"
        self._messages: deque[Message] = deque()
        self._changed = asyncio.Event()
        self._listeners = 0
        #: Resolves to the last message, once the client has left or been sent away.
        self.left: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    async def pump(self) -> None:
        try:
            while (message := await self._receive())["type"] != self._disconnect:
                self._messages.append(message)
                self._notify()
                more_may_come = message.get("more_body") or message["type"] != "http.request"
                while self._messages and (more_may_come or len(self._messages) > 1):
                    await self._changed.wait()
            self._leave(message)
        except Exception:
            _log.debug("cannot read from the client", exc_info=True)
            self.hang_up()

    async def receive(self) -> Message:
        self._listeners += 1
        try:
            while not (self._messages or self.left.done()):
                await self._changed.wait()
        finally:
            self._listeners -= 1
        if not self._messages:
            return self.left.result()
        self._notify()
        return self._messages.popleft()

    def hang_up(self) -> bool:
        """Tells the app that the client has gone, and returns whether it was listening."""
        self._messages.clear()
        self._leave({"type": self._disconnect, "code": 1008})
        return self._listeners > 0

    def _leave(self, message: Message) -> None:
        if not self.left.done():
            self.left.set_result(message)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
