"""The ASGI middleware, with vLLM's routes. The scheduler tests scope and applies budgets."""

import asyncio
import os

from haltgate import asgi
from haltgate._errors import SetupError
from haltgate._native import Gate
from haltgate.asgi._exchange import SCOPE_KEY
from haltgate.asgi._middleware import CONNECT_TIMEOUT_S
from haltgate.asgi._rejection import Rejection
from haltgate.asgi._types import App, Message, Receive, Scope, Send
from haltgate.vllm._calls import Call, making
from haltgate.vllm._metrics import Exporter, Readings
from haltgate.vllm._salts import are_shared

OPEN_ROUTES = ("GET /health", "GET /metrics", "GET /ping", "POST /ping")

GRANT_ROUTES = (
    "GET /v1/models",
    "GET /v1/responses/{id}",
    "GET /version",
    "POST /classify",
    "POST /cohere/v2/chat",
    "POST /detokenize",
    "POST /generative_scoring",
    "POST /inference/v1/generate",
    "POST /invocations",
    "POST /pooling",
    "POST /rerank",
    "POST /score",
    "POST /tokenize",
    "POST /v1/audio/transcriptions",
    "POST /v1/audio/translations",
    "POST /v1/chat/completions",
    "POST /v1/chat/completions/batch",
    "POST /v1/completions",
    "POST /v1/decisions",
    "POST /v1/embeddings",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    "POST /v1/rerank",
    "POST /v1/responses",
    "POST /v1/responses/{id}/cancel",
    "POST /v1/score",
    "POST /v1/systemone",
    "POST /v2/embed",
    "POST /v2/rerank",
)


class Middleware(asgi.Middleware):
    """For `--middleware`, which passes no arguments: its settings are in the environment."""

    def __init__(self, app: App) -> None:
        self._exporter = Exporter(app, self._read_gate)
        super().__init__(
            self._exporter,
            open_routes=_routes("HALTGATE_OPEN_ROUTES", OPEN_ROUTES),
            inference_routes=[*GRANT_ROUTES, *_routes("HALTGATE_EXTRA_GRANT_ROUTES", ())],
            keyed_routes=(),
            admin_key=os.environ.get("HALTGATE_ADMIN_KEY"),
        )
        self._aliases: list[str] = []
        self._process = "api"
        self._following: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A server can hand a request the context of the one before it on the same connection.
        with making(None):
            await super().__call__(scope, receive, send)

    async def _prepare(self, scope: Scope) -> None:
        from haltgate.vllm._internals import front_end

        if "app" not in scope:
            raise SetupError("give this middleware to `vllm serve --middleware`")
        # A mistyped setting would otherwise fail every request.
        are_shared()
        self._aliases = await front_end.gate_server(scope["app"])
        self._process = front_end.name_of(scope["app"])
        self._exporter.follow(lambda: front_end.read_engine_gates(scope["app"]))

    async def _start(self, scope: Scope) -> Gate:
        from haltgate.vllm._internals import checkpoints

        gate = await super()._start(scope)
        follower = checkpoints.Follower(scope["app"], self._close_gate, self._replace_gate)
        self._following = asyncio.create_task(follower.run())
        return gate

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def close_at_shutdown() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown" and self._following is not None:
                self._following.cancel()
                # After a restore, it is not the gate that the server started with.
                await self._close_gate()
            return message

        await super()._live(scope, close_at_shutdown, send)

    async def _close_gate(self) -> None:
        """The gate stays in place, where it denies every key."""
        if self._gate is not None:
            await asyncio.to_thread(self._gate.close)

    async def _replace_gate(self) -> None:
        self._gate = await asyncio.to_thread(Gate.connect, timeout=CONNECT_TIMEOUT_S)

    def _read_gate(self) -> Readings:
        return {} if self._gate is None else {self._process: self._gate.metrics()}

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[SCOPE_KEY]

        def reject(reason: str) -> None:
            exchange.reject(Rejection.refusing(reason))

        call = Call(exchange.permit, self._aliases)
        call.on_refusal(reject)
        try:
            with making(call):
                await self.app(scope, receive, send)
        finally:
            call.forget(reject)


def _routes(variable: str, default: tuple[str, ...]) -> tuple[str, ...]:
    listed = os.environ.get(variable)
    if listed is None:
        return default
    return tuple(route for route in listed.replace("\n", ",").split(",") if route.strip())
