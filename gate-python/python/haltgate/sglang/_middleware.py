"""The ASGI middleware, with SGLang's routes."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection

from haltgate._errors import SetupError
from haltgate._kit.metrics import Readings
from haltgate._kit.middleware import EngineMiddleware
from haltgate.asgi._middleware import keys_of
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._routes import route_of
from haltgate.asgi._types import App, Receive, Scope, Send

OPEN_ROUTES = ("GET /health", "GET /health_generate", "GET /metrics", "GET /ping", "GET /ready")

GRANT_ROUTES = (
    "GET /v1/models",
    "GET /v1/models/{id:path}",
    "GET /v1/responses/{id}",
    "POST /api/chat",
    "POST /api/generate",
    "POST /classify",
    "POST /detokenize",
    "POST /encode",
    "POST /generate",
    "POST /invocations",
    "POST /tokenize",
    "POST /v1/audio/transcriptions",
    "POST /v1/chat/completions",
    "POST /v1/classify",
    "POST /v1/completions",
    "POST /v1/decisions",
    "POST /v1/detokenize",
    "POST /v1/embeddings",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    "POST /v1/rerank",
    "POST /v1/responses",
    "POST /v1/responses/{id}/cancel",
    "POST /v1/score",
    "POST /v1/systemone",
    "POST /v1/tokenize",
)

_HANDSHAKE_S = 60.0

#: Whether the server itself is submitting, to warm up. No client gets that output.
is_warming_up: ContextVar[bool] = ContextVar("haltgate_warm_up", default=False)


class WarmUp:
    """SGLang warms up by calling its own routes. It shows a secret, which is then forgotten."""

    HEADER = "x-haltgate-warm-up"

    def __init__(self) -> None:
        self.secret: str | None = secrets.token_hex()

    def end(self) -> None:
        self.secret = None

    def made(self, scope: Scope) -> bool:
        if (secret := self.secret) is None:
            return False
        shown = (value for name, value in scope["headers"] if name == self.HEADER.encode())
        return any(hmac.compare_digest(value, secret.encode()) for value in shown)


class Middleware(EngineMiddleware):
    """`scheduler` answers each message with the metrics of the leading rank's gate."""

    def __init__(self, app: App, model: str, scheduler: Connection, warm_up: WarmUp) -> None:
        super().__init__(
            app,
            open_routes=OPEN_ROUTES,
            grant_routes=GRANT_ROUTES,
            health="/ready",
            logger="haltgate",
        )
        self._aliases, self._process = [model], "api-0"
        self._scheduler = scheduler
        self._warm_up = warm_up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # `--warmups` run as the app starts.
        with _warming_up(scope["type"] == "lifespan" or self._warm_up.made(scope)):
            await super().__call__(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_warming_up.get():
            return await self.app(scope, receive, send)
        if route_of(scope).startswith("POST /checkpoint/") and self._is_admin(keys_of(scope)):
            message = "A gated server takes no checkpoint, since clones would share their loans."
            raise Rejected(Rejection.refusing("out_of_scope", message))
        return await super()._route(scope, receive, send)

    async def _prepare(self, scope: Scope) -> None:
        await self._read_scheduler()
        self._exporter.poll_engines(self._read_scheduler)

    async def _read_scheduler(self) -> Readings:
        def ask() -> str:
            self._scheduler.send(None)
            if not self._scheduler.poll(_HANDSHAKE_S):
                raise SetupError("the scheduler has no gate")
            return str(self._scheduler.recv())

        return {"engine-0": await asyncio.to_thread(ask)}


@contextlib.contextmanager
def _warming_up(is_so: bool) -> Iterator[None]:
    token = is_warming_up.set(is_so)
    try:
        yield
    finally:
        is_warming_up.reset(token)
