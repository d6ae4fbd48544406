"""Reads a request's body before the app does."""

from collections import deque
from typing import Any

from haltgate._json import loads_unambiguous
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._types import Message, Receive


async def read_body(receive: Receive, limit: int) -> bytes:
    body = bytearray()
    more = True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ConnectionAbortedError("the client left")
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > limit:
            raise Rejected(Rejection.invalid(413, "too_large", f"The body is over {limit} bytes."))
    return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives the app that body first."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class Recording:
    """Keeps what is read, so that an observer can pass on a request that it could not make out."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._is_recording = True

    async def receive(self) -> Message:
        message = await self._receive()
        if self._is_recording:
            self._messages.append(message)
        return message

    def stop(self) -> None:
        self._is_recording = False
        self._messages.clear()

    async def replay(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()


def fields_of(body: bytes) -> dict[str, Any]:
    try:
        fields = loads_unambiguous(body)
    except (ValueError, RecursionError) as error:
        raise Rejected(Rejection.invalid(400, "invalid_json", f"Bad JSON: {error}")) from None
    if not isinstance(fields, dict):
        raise Rejected(Rejection.invalid(400, "invalid_json", "The body must be a JSON object."))
    return fields
