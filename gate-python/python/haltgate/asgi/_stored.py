"""Keeps each grant to its own stored responses, on a server whose store we cannot reach into."""

import json
import re
from collections import OrderedDict
from typing import Any

from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._types import Message, Send

CREATE = "POST /v1/responses"
#: Beyond this many, the oldest responses are forgotten, and then nobody can read them.
MAX_OWNERS = 100_000

_BY_ID = re.compile(r"\w+ /v1/responses/([^/]+)(?:/.*)?", re.DOTALL)
_FIRST_EVENT = re.compile(rb"^data:(.*)\r?\n", re.MULTILINE)


class Owners:
    def __init__(self) -> None:
        self._grants: OrderedDict[str, str] = OrderedDict()

    def check_path(self, route: str, grant: str) -> None:
        if match := _BY_ID.fullmatch(route):
            self._check(match[1], grant)

    def check_fields(self, fields: dict[str, Any], grant: str) -> None:
        # One lets a client pick the id that it stores under, and the other names a shared store.
        found = [field for field in ("request_id", "conversation") if fields.get(field) is not None]
        if isinstance(items := fields.get("input"), list) and any(map(_is_reference, items)):
            found.append("item_reference")
        if found:
            message = f"`{found[0]}` is not accepted here, since it could name another's response."
            raise Rejected(Rejection.invalid(400, "unsupported_field", message))
        if (previous := fields.get("previous_response_id")) is not None:
            self._check(previous, grant)

    def recording(self, send: Send, grant: str) -> Send:
        """A `send` that notes whose the new response is, before the client can learn its id."""
        opening: bytearray | None = bytearray()

        async def record(message: Message) -> None:
            nonlocal opening
            if message["type"] == "http.response.body" and opening is not None:
                opening += message.get("body", b"")
                event = _FIRST_EVENT.search(opening)
                if event or not message.get("more_body"):
                    self._remember(bytes(event[1] if event else opening), grant)
                    opening = None
            await send(message)

        return record

    def _remember(self, document: bytes, grant: str) -> None:
        try:
            fields = json.loads(document)
            self._grants.setdefault(fields.get("response", fields)["id"], grant)
        except (ValueError, LookupError, TypeError, AttributeError):
            # An error, which stores nothing.
            return
        if len(self._grants) > MAX_OWNERS:
            self._grants.popitem(last=False)

    def _check(self, response: object, grant: str) -> None:
        if not isinstance(response, str) or self._grants.get(response) != grant:
            message = "This grant has no response with that id."
            raise Rejected(Rejection.invalid(404, "not_found", message))


def _is_reference(item: object) -> bool:
    """A reference may leave its type out."""
    return (
        isinstance(item, dict)
        and "id" in item
        and (item.get("type") or item.get("role")) in (None, "item_reference")
    )
