"""Edits a successful answer on its way out."""

from collections.abc import Callable

from haltgate.asgi._outbound import is_event_stream
from haltgate.asgi._types import Message, Scope, Send


def rewriting(send: Send, edit: Callable[[bytes], bytes]) -> Send:
    """`edit` gets a whole body, or whole lines of an event stream. Use `uncompressed` with it."""
    is_success, has_events, unedited = False, False, b""

    async def rewrite(message: Message) -> None:
        nonlocal is_success, has_events, unedited
        if message["type"] == "http.response.start" and message["status"] < 300:
            is_success, has_events = True, is_event_stream(message)
            headers = without(message.get("headers", []), b"content-length")
            message = {**message, "headers": headers}
        elif message["type"] == "http.response.body" and is_success:
            unedited += message.get("body", b"")
            end = len(unedited)
            if message.get("more_body"):
                end = max(unedited.rfind(b"\n"), unedited.rfind(b"\r")) + 1 if has_events else 0
            whole, unedited = unedited[:end], unedited[end:]
            if message.get("more_body") and not whole:
                return
            message = {**message, "body": whole and edit(whole)}
        await send(message)

    return rewrite


def uncompressed(scope: Scope) -> Scope:
    return {**scope, "headers": without(scope["headers"], b"accept-encoding")}


def without(headers: list[tuple[bytes, bytes]], unwanted: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() != unwanted]
