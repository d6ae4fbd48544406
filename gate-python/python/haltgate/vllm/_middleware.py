"""The ASGI middleware, with vLLM's routes and hooks."""

import asyncio

from haltgate._errors import Denied, SetupError
from haltgate._kit.middleware import EngineMiddleware
from haltgate._kit.salts import are_shared
from haltgate._native import Gate
from haltgate.asgi._body import read_body, replaying
from haltgate.asgi._middleware import keys_of
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._routes import route_of
from haltgate.asgi._types import App, Receive, Scope, Send

OPEN_ROUTES = (
    "GET /health",
    "GET /health_generate",
    "GET /load",
    "GET /metrics",
    "GET /ping",
    "POST /ping",
)

GRANT_ROUTES = (
    "GET /v1/models",
    "GET /v1/models/{id:path}",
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


class Middleware(EngineMiddleware):
    """For `--middleware`, which passes no arguments: its settings are in the environment."""

    def __init__(self, app: App) -> None:
        super().__init__(
            app,
            open_routes=OPEN_ROUTES,
            grant_routes=GRANT_ROUTES,
            health="/health",
            logger="vllm.haltgate",
        )
        self._watching: asyncio.Task[None] | None = None
        self._takes_handovers = False

    async def _prepare(self, scope: Scope) -> None:
        from haltgate.vllm._internals.front_end import handovers, startup

        if "app" not in scope:
            raise SetupError("give this middleware to `vllm serve --middleware`")
        # A mistyped setting would otherwise fail every request.
        are_shared()
        self._aliases = await startup.gate_server(scope["app"])
        self._takes_handovers = handovers.are_possible(scope["app"])
        self._process = startup.process_name(scope["app"])
        self._exporter.poll_engines(lambda: startup.read_engine_gates(scope["app"]))

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._takes_handovers and self._gate and route_of(scope).startswith("POST /v1/"):
            receive = await self._turn_away_handover(self._gate, scope, receive)
        await super()._route(scope, receive, send)

    async def _turn_away_handover(self, gate: Gate, scope: Scope, receive: Receive) -> Receive:
        """One that is held does not wait here, since its prefill's blocks would wait with it."""
        from haltgate.vllm._internals.front_end import handovers

        try:
            with gate.admit_one_of(keys_of(scope)) as permit:
                reason = permit.check().reason
        except Denied as denied:
            reason = denied.reason
        if reason in (None, "unknown_key"):
            return receive
        body = await read_body(receive, self._max_body_bytes)
        if await handovers.release(scope["app"], gate, body):
            raise Rejected(Rejection.refusing(reason or "internal"))
        return replaying(body, receive)

    async def _start(self, scope: Scope) -> Gate:
        from haltgate.vllm._internals.front_end.checkpoints import CheckpointWatcher

        gate = await super()._start(scope)
        watcher = CheckpointWatcher(scope["app"], self._close_gate, self._replace_gate)
        self._watching = asyncio.create_task(watcher.run())
        return gate

    async def _shut_down(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
        await super()._shut_down()
