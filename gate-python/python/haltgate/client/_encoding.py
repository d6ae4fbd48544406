"""A request as bytes. One that is too long, or has a secret in its URL, is never sent."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import msgspec

from haltgate.client._errors import Invalid, LimitExceeded
from haltgate.client._settings import SECRET

#: Those that are None are left out.
Fields = Mapping[str, object]
#: The names and sizes of the control plane's limits.
BODY_BYTES = ("body_bytes", 64 << 10)
RUN_BYTES = ("run_bytes", 8 << 20)


def segment(name: str) -> str:
    """A name as one segment of a path. Dots are encoded too, or ".." would climb the route."""
    if not name:
        raise Invalid("the name is empty; give one")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


@dataclass(frozen=True)
class Encoded:
    """A request, for any replica."""

    target: str
    content: bytes | None
    extra_s: float
    key: str | None = None

    @classmethod
    def of(
        cls,
        route: str,
        query: Fields,
        body: Fields | None,
        extra_s: float = 0,
        limit: tuple[str, int] = BODY_BYTES,
    ) -> "Encoded":
        content = None if body is None else _encode(body, limit)
        return cls(_target(route, query), content, extra_s)


def checked_key(idempotency_key: str | None) -> str:
    key = secrets.token_hex(16) if idempotency_key is None else idempotency_key
    if not re.fullmatch(r"[!-~]+", key) or SECRET.search(key):
        raise Invalid("an idempotency key is printable ASCII with no space or secret in it")
    return key


def _target(route: str, query: Fields) -> str:
    target = f"{route}?{urlencode(_present(query), errors='replace')}".removesuffix("?")
    if SECRET.search(target):
        raise Invalid("a key or token was given as a name or filter; it was not sent")
    return target


def _present(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _encode(body: Fields, limit: tuple[str, int]) -> bytes:
    try:
        # Sorted, since a repeat under one idempotency key must have the same bytes.
        content = msgspec.json.encode(_present(body), order="sorted")
    except UnicodeError:
        raise Invalid("some text is not valid Unicode") from None
    # The control plane would hang up on a long upload, which leaves the outcome in doubt.
    name, max_bytes = limit
    if len(content) > max_bytes:
        raise LimitExceeded(f"the request is over the limit {name}, of {max_bytes}")
    return content
