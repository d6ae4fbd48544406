"""The ASGI middleware of an engine whose gated scheduler tests scope and applies budgets."""

import asyncio
import os
from collections.abc import Sequence

from haltgate import asgi
from haltgate._connect import connect_gate
from haltgate._kit.calls import Call, in_call
from haltgate._kit.metrics import Exporter, Readings
from haltgate._native import Gate, Permit
from haltgate.asgi._exchange import SCOPE_KEY
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._types import App, Message, Receive, Scope, Send


class EngineMiddleware(asgi.Middleware):
    """Runs each admitted request as a `Call`. Its settings are in the environment.

    An adapter gives its engine's routes, and hooks the engine in `_prepare`. `health` is the path
    on which the engine says whether it is ready itself.
    """

    _expects_charges = False

    def __init__(
        self,
        app: App,
        *,
        open_routes: Sequence[str],
        grant_routes: Sequence[str],
        health: str,
        logger: str,
    ) -> None:
        self._exporter = Exporter(app, self._read_gate, logger)
        super().__init__(
            self._exporter,
            open_routes=_routes("HALTGATE_OPEN_ROUTES", open_routes),
            inference_routes=[*grant_routes, *_routes("HALTGATE_EXTRA_GRANT_ROUTES", ())],
            keyed_routes=(),
            admin_key=os.environ.get("HALTGATE_ADMIN_KEY"),
        )
        self._health = health
        #: The base model's names.
        self._aliases: list[str] = []
        #: Labels this process's metrics.
        self._process = "api"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A server can hand a request the context of the one before it on the same connection.
        with in_call(None):
            await super().__call__(scope, receive, send)

    def _covers(self, permit: Permit, model: str) -> bool:
        return any(map(permit.covers, self._aliases if model in self._aliases else [model]))

    async def _answer_readiness(
        self, gate: Gate, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not (gate.status().is_ready and self._exporter.are_engines_ready()):
            raise Rejected(Rejection.refusing("stale"))
        path = scope["path"].removesuffix("/readyz") + self._health
        await self.app(
            {**scope, "method": "GET", "path": path, "raw_path": path.encode()}, receive, send
        )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[SCOPE_KEY]

        def reject(reason: str) -> None:
            exchange.refuse(reason, call.resets_at)

        call = Call(exchange.permit, self._aliases, exchange.join_waiters)
        call.on_refusal(reject)
        try:
            with in_call(call):
                await self.app(scope, receive, send)
        finally:
            call.remove_observer(reject)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def shut_down_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await self._shut_down()
            return message

        await super()._run_lifespan(scope, shut_down_first, send)

    async def _shut_down(self) -> None:
        # After `_replace_gate`, it is not the gate that the server started with.
        await self._close_gate()

    async def _close_gate(self) -> None:
        """The gate stays in place, where it denies every key."""
        if self._gate is not None:
            await asyncio.to_thread(self._gate.close)

    async def _replace_gate(self) -> None:
        self._gate = await asyncio.to_thread(connect_gate)

    def _read_gate(self) -> Readings:
        return {} if self._gate is None else {self._process: self._gate.metrics()}


def _routes(variable: str, default: Sequence[str]) -> Sequence[str]:
    listed = os.environ.get(variable)
    if listed is None:
        return default
    return [route for route in listed.replace("\n", ",").split(",") if route.strip()]
