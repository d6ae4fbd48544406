"""An event stream that was begun before the app answered, to keep a held request alive."""

import json

from haltgate.asgi._outbound import is_event_stream
from haltgate.asgi._rejection import Rejection
from haltgate.asgi._types import Message, Scope

#: The most of a failure's body that becomes an event.
MAX_FAILURE_BYTES = 64 * 1024


def head() -> Message:
    """A new one each time, since middleware further out may add to it."""
    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def is_asked_for(scope: Scope, body: bytes) -> bool:
    """Whether the client will read events."""
    accepted = (value for name, value in scope["headers"] if name.lower() == b"accept")
    if any(value.startswith(b"text/event-stream") for value in accepted):
        return True
    fields = _json_object(body)
    return fields is not None and fields.get("stream") is True


class LateAnswer:
    """The status has been sent, so any answer but an event stream becomes an `error` event."""

    def __init__(self) -> None:
        self._head: Message | None = None
        self._failure = bytearray()

    def absorbs(self, message: Message) -> bool:
        """Whether the message is not to be written."""
        if message["type"] == "http.response.start":
            self._head = message
        elif self._is_stream:
            return False
        elif len(self._failure) < MAX_FAILURE_BYTES:
            self._failure += message.get("body", b"")
        return True

    def rejection(self) -> Rejection | None:
        """Ask once the app has returned."""
        if self._is_stream:
            return None
        if self._head and self._head["status"] >= 400 and (body := _json_object(self._failure)):
            return Rejection("failed", self._head["status"], [], json.dumps(body))
        return Rejection.refusing("internal", "The server's answer was not an event stream.")

    @property
    def _is_stream(self) -> bool:
        return self._head is not None and self._head["status"] < 300 and is_event_stream(self._head)


def _json_object(text: bytes | bytearray) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
