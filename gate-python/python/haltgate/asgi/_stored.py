"""Keeps each grant to its own stored responses, on a server whose store we cannot reach into.

A client sees a response's id with a signature over it and the grant. So any worker can tell whose
it is, and none has to remember.
"""

import contextlib
import hmac
import json
import re
from typing import Any
from urllib.parse import quote

from haltgate._native import Permit
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._rewriting import rewriting, uncompressed, without
from haltgate.asgi._types import Scope, Send

CREATE = "POST /v1/responses"
BY_ID = re.compile(r"\w+ /v1/responses/([^/]+)(?:/.*)?", re.DOTALL)

_SIGNATURE = re.compile(r"-[0-9a-f]{24}$")
_FIRST_EVENT = re.compile(rb"^data:(.*)", re.MULTILINE)


class StoredResponses:
    """The ids in one request, and in its answer."""

    def __init__(self, permit: Permit) -> None:
        self._permit = permit
        self._ids: set[str] = set()
        self._is_first_seen = False

    def open_path(self, scope: Scope, signed: str) -> Scope:
        path = scope["path"].replace(f"/responses/{signed}", f"/responses/{self._open(signed)}", 1)
        return {**uncompressed(scope), "path": path, "raw_path": quote(path).encode()}

    def open_body(self, scope: Scope, fields: dict[str, Any], body: bytes) -> tuple[Scope, bytes]:
        # One lets a client pick the id that it stores under, and the other names a shared store.
        found = [field for field in ("request_id", "conversation") if fields.get(field) is not None]
        if isinstance(items := fields.get("input"), list) and any(map(_is_reference, items)):
            found.append("item_reference")
        if found and self._permit.gate.is_observing:
            self._permit.enforce_scope()
        elif found:
            message = f"`{found[0]}` is not accepted here, since it could name another's response."
            raise Rejected(Rejection.invalid(400, "unsupported_field", message))
        if (previous := fields.get("previous_response_id")) is not None:
            body = json.dumps(fields | {"previous_response_id": self._open(previous)}).encode()
            length = (b"content-length", str(len(body)).encode())
            scope = {**scope, "headers": [*without(scope["headers"], length[0]), length]}
        return uncompressed(scope), body

    def signing(self, send: Send) -> Send:
        return rewriting(send, self._sign_all)

    def _sign_all(self, text: bytes) -> bytes:
        if not self._is_first_seen:
            event = _FIRST_EVENT.search(text)
            # The server's own fields only: a client can have any text echoed elsewhere.
            with contextlib.suppress(ValueError, AttributeError):
                fields = json.loads(event[1] if event else text)
                ids = map(fields.get("response", fields).get, ("id", "previous_response_id"))
                self._ids.update(id_ for id_ in ids if isinstance(id_, str))
                self._is_first_seen = True
        for id_ in self._ids:
            text = text.replace(json.dumps(id_).encode(), json.dumps(self._signed(id_)).encode())
        return text

    def _signed(self, id_: str) -> str:
        signed = json.dumps(["response", self._permit.grant_id, id_]).encode()
        signature = self._permit.gate.sign(signed)
        return id_ if signature is None else f"{id_}-{signature}"

    def _open(self, signed: object) -> str:
        if isinstance(signed, str) and signed.isascii():
            id_ = signed.rpartition("-")[0]
            if hmac.compare_digest(self._signed(id_), signed):
                return id_
            # It may have been signed before its key was known.
            if self._permit.gate.is_observing:
                self._permit.enforce_scope()
                return _SIGNATURE.sub("", signed)
        message = "This grant has no response with that id."
        raise Rejected(Rejection.invalid(404, "not_found", message))


def _is_reference(item: object) -> bool:
    """A reference may leave its type out."""
    return (
        isinstance(item, dict)
        and "id" in item
        and (item.get("type") or item.get("role")) in (None, "item_reference")
    )
