"""The ASGI middleware, with vLLM's routes and hooks."""

import asyncio

from haltgate._errors import SetupError
from haltgate._kit.middleware import EngineMiddleware
from haltgate._kit.salts import are_shared
from haltgate._native import Gate
from haltgate.asgi._types import App, Scope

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


class Middleware(EngineMiddleware):
    """For `--middleware`, which passes no arguments: its settings are in the environment."""

    def __init__(self, app: App) -> None:
        super().__init__(
            app, open_routes=OPEN_ROUTES, grant_routes=GRANT_ROUTES, logger="vllm.haltgate"
        )
        self._watching: asyncio.Task[None] | None = None

    async def _prepare(self, scope: Scope) -> None:
        from haltgate.vllm._internals.front_end import startup

        if "app" not in scope:
            raise SetupError("give this middleware to `vllm serve --middleware`")
        # A mistyped setting would otherwise fail every request.
        are_shared()
        self._aliases = await startup.gate_server(scope["app"])
        self._process = startup.process_name(scope["app"])
        self._exporter.poll_engines(lambda: startup.read_engine_gates(scope["app"]))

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
