"""Lists of routes. Whatever is on none of them is closed."""

import re
from collections.abc import Iterable

from haltgate._errors import SetupError
from haltgate.asgi._types import Scope

#: Fails while the gate has no lease, so that a load balancer moves on. It needs no key.
READINESS = "GET /readyz"

#: Need no key.
OPEN_ROUTES = ("GET /health", "GET /healthz", "GET /metrics")

#: Need a grant that covers the model.
INFERENCE_ROUTES = (
    "POST /v1/audio/speech",
    "POST /v1/audio/transcriptions",
    "POST /v1/audio/translations",
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /v1/embeddings",
    "POST /v1/messages",
    "POST /v1/rerank",
    "POST /v1/responses",
    "WS /v1/realtime",
)

#: Need a grant, and run no model.
KEYED_ROUTES = (
    "GET /v1/models",
    "GET /v1/models/{id:path}",
    "POST /v1/messages/count_tokens",
    "GET /v1/responses/{id}",
    "DELETE /v1/responses/{id}",
    "GET /v1/responses/{id}/input_items",
    "POST /v1/responses/{id}/cancel",
)

_ROUTE = re.compile(r"(GET|POST|PUT|PATCH|DELETE|OPTIONS|WS)\s+(/\S*)", re.IGNORECASE)
_PARAMETER = re.compile(r"\{\w+\}")
_REST = re.compile(r"\{\w+:path\}$")


class Routes:
    """Patterns such as "GET /v1/responses/{id}", where a parameter is one segment of the path.

    A last one that is written `{name:path}` is all the rest.
    """

    def __init__(self, routes: Iterable[str]) -> None:
        if isinstance(routes, str):
            raise SetupError(f"give a list of routes, not the one string {routes!r}")
        self._patterns = re.compile("|".join(map(_pattern, routes)))

    def __contains__(self, route: str) -> bool:
        return self._patterns.fullmatch(route) is not None


def route_of(scope: Scope) -> str:
    """A request's method and path, as the app's router will see them."""
    method = scope["method"] if scope["type"] == "http" else "WS"
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    if root and path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    return f"{'GET' if method == 'HEAD' else method} {path}"


def _pattern(route: str) -> str:
    match = _ROUTE.fullmatch(route.strip())
    if match is None:
        raise SetupError(f"{route!r} is not a route: give a method and a path, as in 'GET /load'")
    method, path = match.groups()
    path, has_rest = _REST.subn("", path)
    segments = "[^/]+".join(map(re.escape, _PARAMETER.split(path)))
    return f"{method.upper()} {segments}{'.+' * has_rest}"
