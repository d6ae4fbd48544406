"""How far a response has got, which decides how it can still be ended."""

import enum
import re
from collections.abc import Awaitable

from haltgate._errors import HaltgateError
from haltgate.asgi._rejection import Rejection
from haltgate.asgi._types import Message, Scope, Send

_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")
_COLON = ord(":")
_EVENT_NUMBER = re.compile(rb'"sequence_number":\s*(\d{1,9})')


class CutOff(HaltgateError):
    """Raised to the server, so that it drops a connection whose body must not look complete."""


class _Stage(enum.Enum):
    UNANSWERED = enum.auto()
    EVENT_STREAM = enum.auto()
    OTHER_BODY = enum.auto()
    WEBSOCKET = enum.auto()
    COMPLETE = enum.auto()


class Outbound:
    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._stage = _Stage.UNANSWERED
        #: The last part of the body that was not empty.
        self._last_part = _EVENT_ENDS[0]
        #: The same, leaving out comments.
        self._last_events = b""
        self._part_at_last_look: bytes | None = None
        self._expects_trailers = False
        self._has_failed = False

    @property
    def is_complete(self) -> bool:
        return self._stage is _Stage.COMPLETE

    @property
    def is_unanswered(self) -> bool:
        return self._stage is _Stage.UNANSWERED

    def has_been_silent(self) -> bool:
        """Whether nothing was written since the last call. A write pays nothing for this."""
        before, self._part_at_last_look = self._part_at_last_look, self._last_part
        return before is self._last_part

    def is_output(self, message: Message, start: Message | None) -> bool:
        """Whether it may hold what a model generated. `start` is a head that is to go before it."""
        kind = message["type"]
        if kind in ("websocket.accept", "websocket.close", "websocket.http.response.start"):
            return False
        if _is_failure(start) if start else self._has_failed:
            return False
        if kind != "http.response.body" or not message.get("more_body"):
            return True
        takes_event = is_event_stream(start) if start else self._takes_event
        body = bytes(message.get("body", b""))
        return bool(body) and not (takes_event and _is_keep_alive(body))

    def write(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.body" and message.get("more_body"):
            if part := message.get("body"):
                # Any other kind of buffer may be written over.
                self._last_part = part if type(part) is bytes else bytes(part[-4:])
                if part[0] != _COLON:
                    self._last_events = self._last_part
        else:
            self._advance(message)
        return self._send(message)

    async def keep_alive(self) -> None:
        """Writes a comment to an event stream, so that no proxy takes a pause for a dead peer."""
        if self._takes_event:
            await self._send({"type": "http.response.body", "body": b":\n\n", "more_body": True})

    async def end(self, rejection: Rejection) -> None:
        stage, self._stage = self._stage, _Stage.COMPLETE
        if stage is _Stage.UNANSWERED:
            await rejection.answer(self._scope, self._send)
        elif stage is _Stage.EVENT_STREAM:
            await rejection.end_event_stream(
                self._send, between_events=self._between_events, number=self._next_event_number()
            )
        elif stage is _Stage.WEBSOCKET:
            await rejection.end_websocket(self._send)
        elif stage is _Stage.OTHER_BODY:
            raise CutOff(f"the response was cut off ({rejection.code})")

    def _next_event_number(self) -> int | None:
        if "responses" not in self._scope["path"].split("/"):
            return None
        return int([-1, *_EVENT_NUMBER.findall(self._last_events)][-1]) + 1

    def _advance(self, message: Message) -> None:
        kind = message["type"]
        if kind.endswith("http.response.start"):
            self._has_failed = _is_failure(message)
            self._stage = _Stage.EVENT_STREAM if is_event_stream(message) else _Stage.OTHER_BODY
            self._expects_trailers = message.get("trailers", False)
        elif kind.endswith("http.response.body") and not message.get("more_body"):
            self._stage = _Stage.OTHER_BODY if self._expects_trailers else _Stage.COMPLETE
        elif kind == "websocket.accept":
            self._stage = _Stage.WEBSOCKET
        elif kind in ("websocket.close", "http.response.pathsend") or (
            kind == "http.response.trailers" and not message.get("more_trailers")
        ):
            self._stage = _Stage.COMPLETE

    @property
    def _between_events(self) -> bool:
        return self._last_part.endswith(_EVENT_ENDS)

    @property
    def _takes_event(self) -> bool:
        return self._stage is _Stage.EVENT_STREAM and self._between_events


def _is_failure(start: Message) -> bool:
    return bool(start["status"] >= 400)


def _is_keep_alive(events: bytes) -> bool:
    """Whether this part of an event stream is only comments."""
    are_comments = all(line[:1] in (b"", b":") for line in events.splitlines())
    return are_comments and events.endswith(_EVENT_ENDS)


def is_event_stream(start: Message) -> bool:
    """Whether a plain-text event can be appended to this response."""
    headers = {name.lower(): value.lower() for name, value in start.get("headers", ())}
    return (
        start["type"] == "http.response.start"
        and headers.get(b"content-type", b"").startswith(b"text/event-stream")
        and b"content-encoding" not in headers
        and b"content-length" not in headers
    )
