"""Decides who may call which route, and keeps the gate."""

import asyncio
import hmac
import logging
from collections.abc import Iterable

from haltgate._connect import connect_gate
from haltgate._errors import Denied, HaltgateError, SetupError
from haltgate._native import Gate
from haltgate.asgi import _stored
from haltgate.asgi._body import read_fields
from haltgate.asgi._exchange import SCOPE_KEY, Exchange
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._routes import INFERENCE_ROUTES, KEYED_ROUTES, OPEN_ROUTES, Routes, route_of
from haltgate.asgi._types import App, Message, Receive, Scope, Send
from haltgate.asgi._watcher import Watchers

_log = logging.getLogger("haltgate")


class Middleware:
    """Admits by `Authorization: Bearer` or `x-api-key`, and checks before every write.

    Without `gate`, it connects from the environment when the server starts. Scope is tested
    against `model`, or else against the "model" of each JSON body. A route that is on no list
    opens only to `admin_key`.
    """

    def __init__(
        self,
        app: App,
        gate: Gate | None = None,
        *,
        model: str | None = None,
        open_routes: Iterable[str] = OPEN_ROUTES,
        inference_routes: Iterable[str] = INFERENCE_ROUTES,
        keyed_routes: Iterable[str] = KEYED_ROUTES,
        admin_key: str | None = None,
        max_body_bytes: int = 64 * 1024 * 1024,
    ) -> None:
        self.app = app
        self._given_gate = gate
        self._model = model
        self._open = Routes(open_routes)
        self._inference = Routes(inference_routes)
        self._keyed = Routes(keyed_routes)
        self._admin_key = (admin_key or "").strip().encode()
        self._max_body_bytes = max_body_bytes
        self._owners = _stored.Owners()
        self._watchers = Watchers()
        self._gate: Gate | None = None
        self._starting: asyncio.Task[Gate] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
        elif scope["type"] not in ("http", "websocket"):
            raise SetupError(f"cannot gate an ASGI connection of type {scope['type']!r}")
        else:
            try:
                await self._route(scope, receive, send)
            except Rejected as rejected:
                if scope["type"] == "websocket":
                    await receive()
                await rejected.rejection.answer(scope, send)

    async def _prepare(self, scope: Scope) -> None:
        """Runs before anything is served. Raise `SetupError` to refuse."""

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs an admitted request, once its model and any stored response are found to be its."""
        exchange: Exchange = scope[SCOPE_KEY]
        permit, route = exchange.permit, route_of(scope)
        self._owners.check_path(route, permit.grant_id)
        if route not in self._inference:
            return await self.app(scope, receive, send)
        model = self._model
        if route == _stored.CREATE or (model is None and _has_json_body(scope)):
            fields, receive = await read_fields(receive, self._max_body_bytes)
            model = model or fields.get("model")
            exchange.wants_events = fields.get("stream") is True or None
            if route == _stored.CREATE:
                self._owners.check_fields(fields, permit.grant_id)
                send = self._owners.recording(send, permit.grant_id)
        # No grant lists the empty name, so with no usable name only an unlimited scope passes.
        permit.set_model(model if isinstance(model, str) and model.isprintable() else "")
        if not permit.check():
            await exchange.wait_to_begin()
        return await self.app(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self._gate or await self._start_on_demand(scope)
        route = route_of(scope)
        if route in self._open:
            return await self.app(scope, receive, send)
        key = _key_of(scope)
        for_grants = route in self._inference or route in self._keyed
        if not for_grants and self._admin_key and hmac.compare_digest(key, self._admin_key):
            return await self.app(scope, receive, send)
        watcher = self._watchers.of(gate)
        try:
            permit = gate.admit_or_hold(key)
        except Denied as denied:
            raise Rejected(Rejection.refusing(denied.reason)) from None
        if not for_grants:
            permit.close()
            raise Rejected(Rejection.refusing("out_of_scope", "No grant opens this route."))
        exchange = Exchange(
            permit, watcher, scope, receive, send, runs_model=route in self._inference
        )
        return await exchange.run(self._serve)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            gate = await self._start(scope)
        except Exception as error:
            # Raising would only tell the server that this app has no lifespan.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"Haltgate: {error}"})
            return

        async def close_at_shutdown(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                if gate is not self._given_gate:
                    self._gate = None
                    await asyncio.to_thread(gate.close)
                self._watchers.close()
            await send(message)

        await self.app(scope, receive, close_at_shutdown)

    async def _start(self, scope: Scope) -> Gate:
        await self._prepare(scope)
        gate = self._given_gate or await asyncio.to_thread(connect_gate)
        self._gate = gate
        return gate

    async def _start_on_demand(self, scope: Scope) -> Gate:
        """For a server that sends no lifespan events."""
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._start(scope))
        try:
            return await asyncio.shield(self._starting)
        except HaltgateError as error:
            _log.error("refusing every request: %s", error)
            message = "The gate could not start; the server's log says why."
            raise Rejected(Rejection.refusing("internal", message)) from None


def _key_of(scope: Scope) -> bytes:
    """The one key that the request presents, or nothing."""
    keys: set[bytes] = set()
    for name, value in scope["headers"]:
        if name.lower() == b"x-api-key":
            keys.add(value.strip())
        elif name.lower() == b"authorization":
            scheme, _, key = value.strip().partition(b" ")
            if scheme.lower() == b"bearer":
                keys.add(key.strip())
    keys.discard(b"")
    if len(keys) > 1:
        raise Rejected(Rejection.refusing("unknown_key", "The request presents different keys."))
    return keys.pop() if keys else b""


def _has_json_body(scope: Scope) -> bool:
    types = [value for name, value in scope["headers"] if name.lower() == b"content-type"]
    is_json = [value.partition(b";")[0].strip().lower() == b"application/json" for value in types]
    return scope.get("method") == "POST" and all(is_json)
