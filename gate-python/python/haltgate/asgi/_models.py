"""The places where a request names a model, and the list of models that a grant may see."""

import contextlib
import io
import json
from collections.abc import Callable
from urllib.parse import parse_qsl

import python_multipart

from haltgate._json import loads_unambiguous
from haltgate._native import Permit
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._rewriting import rewriting, uncompressed
from haltgate.asgi._types import App, Message, Receive, Scope, Send

LIST = "GET /v1/models"
JSON = b"application/json"
MULTIPART = b"multipart/form-data"
URL_ENCODED = b"application/x-www-form-urlencoded"


def claim(permit: Permit, name: object) -> None:
    # No grant lists the empty name, so with no usable name only an unlimited scope passes.
    permit.set_model(name if isinstance(name, str) and name.isprintable() else "")


def content_type_of(scope: Scope) -> bytes:
    """With its parameters. Empty unless there is a body of one type, which by default is JSON."""
    types = {value for name, value in scope["headers"] if name.lower() == b"content-type"} or {JSON}
    return types.pop() if len(types) == 1 and scope.get("method") == "POST" else b""


def in_query(query: bytes) -> list[str]:
    pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
    return [value for name, value in pairs if name == "model"]


def in_multipart(content_type: bytes, body: bytes) -> list[str]:
    """It is read by the parser that Starlette uses, so that the app finds no other name."""
    names: list[str] = []

    def note(part: python_multipart.multipart.Field | python_multipart.multipart.File) -> None:
        if part.field_name == b"model":
            names.append((getattr(part, "value", None) or b"").decode(errors="replace"))

    try:
        python_multipart.parse_form({"Content-Type": content_type}, io.BytesIO(body), note, note)
    except ValueError as error:
        raise Rejected(Rejection.invalid(400, "invalid_form", f"Bad form: {error}")) from None
    return names


def claiming(permit: Permit, receive: Receive) -> Receive:
    """For a WebSocket, whose messages can change its session's model."""

    async def receive_and_claim() -> Message:
        message = await receive()
        for name in _in_message(message.get("text") or message.get("bytes") or ""):
            claim(permit, name)
        return message

    return receive_and_claim


async def show(
    app: App, route: str, covers: Callable[[str], bool], scope: Scope, receive: Receive, send: Send
) -> None:
    """Serves the list of models, or one of them."""
    if (name := route.removeprefix(LIST).removeprefix("/")) and not covers(name):
        raise Rejected(Rejection.invalid(404, "model_not_found", "This grant has no such model."))

    def keep_covered(body: bytes) -> bytes:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            listing = json.loads(body)
            listing["data"] = [model for model in listing["data"] if covers(model["id"])]
            return json.dumps(listing).encode()
        return body

    await app(uncompressed(scope), receive, send if name else rewriting(send, keep_covered))


def may_be_json(text: str | bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True


def _in_message(text: str | bytes) -> list[object]:
    try:
        event = loads_unambiguous(text)
    except (ValueError, RecursionError):
        # No grant lists that, so only an unlimited scope may send what could name any model.
        return [""] if may_be_json(text) else []
    places = [event, event.get("session")] if isinstance(event, dict) else []
    return [place["model"] for place in places if isinstance(place, dict) and "model" in place]
