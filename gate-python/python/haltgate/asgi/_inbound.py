"""What a client sends. It is read ahead only under a hold, to notice a client that leaves."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from haltgate.asgi._interruptible import Interruptible
from haltgate.asgi._types import Message, Receive, Scope

#: Of a larger body, the rest waits in the socket, and a client that leaves goes unnoticed.
MAX_BYTES_AHEAD = 4 * 1024 * 1024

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
        self._reading = Interruptible()
        self._changed = asyncio.Event()
        self._listeners = 0
        #: Resolves to the last message, once the client has left or been sent away.
        self.disconnected: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    @property
    def body_ahead(self) -> bytes:
        return b"".join(message.get("body", b"") for message in self._messages)

    async def read_ahead(self) -> None:
        while not self.disconnected.done():
            await (self._changed.wait() if self._is_far_enough_ahead() else self._read())

    async def receive(self) -> Message:
        self._listeners += 1
        try:
            while not (self._messages or self.disconnected.done()):
                await (self._changed.wait() if self._reading.is_running else self._read())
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
        self._reading.interrupt()
        return self._listeners > 0

    async def _read(self) -> None:
        try:
            with self._reading:
                message = await self._receive()
                if message["type"] == self._disconnect_type:
                    self._set_disconnected(message)
                elif not self.disconnected.done():
                    self._messages.append(message)
        except Exception:
            _log.debug("cannot read from the client", exc_info=True)
            self.disconnect()
        finally:
            self._notify()

    def _is_far_enough_ahead(self) -> bool:
        """After a whole body only a disconnect can come, so that is read on."""
        if self._reading.is_running or not self._messages:
            return self._reading.is_running
        if self._messages[-1]["type"] != "http.request":
            return True
        if not self._messages[-1].get("more_body"):
            return len(self._messages) > 1 and not self._messages[-2].get("more_body")
        # Each counts as a page at least, or a body that trickles in would take far more memory.
        return sum(max(len(it.get("body", b"")), 4096) for it in self._messages) >= MAX_BYTES_AHEAD

    def _set_disconnected(self, message: Message) -> None:
        if not self.disconnected.done():
            self.disconnected.set_result(message)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
