"""Puts the server's own CORS settings around the gate, for preflights and for refusals."""

import copy
from typing import Any

from haltgate.asgi._types import App

_DEEPEST = 32


def around(inner: App, server: Any) -> App | None:
    """`inner`, behind a copy of the Starlette CORS middleware that `server` has, if it has one."""
    for _ in range(_DEEPEST):
        if _is_cors(type(server)):
            twin = copy.copy(server)
            twin.app = inner
            return twin  # type: ignore[no-any-return]
        # An app builds its stack only when it is first called.
        for kind, args, options in getattr(server, "user_middleware", ()):
            if _is_cors(kind):
                return kind(inner, *args, **options)  # type: ignore[no-any-return]
        server = getattr(server, "app", None)
    return None


def _is_cors(kind: Any) -> bool:
    return any(each.__name__ == "CORSMiddleware" for each in getattr(kind, "__mro__", ()))
