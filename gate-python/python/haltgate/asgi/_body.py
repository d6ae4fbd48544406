"""Reads a JSON request before the app does."""

from typing import Any

from haltgate._json import loads_unambiguous
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._types import Message, Receive


async def read_fields(receive: Receive, limit: int) -> tuple[dict[str, Any], Receive]:
    """The body's top-level fields, and a `receive` that gives the app the same bytes."""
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

    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    try:
        fields = loads_unambiguous(body)
    except (ValueError, RecursionError) as error:
        raise Rejected(Rejection.invalid(400, "invalid_json", f"Bad JSON: {error}")) from None
    if not isinstance(fields, dict):
        raise Rejected(Rejection.invalid(400, "invalid_json", "The body must be a JSON object."))
    return fields, replay
