"""Decides who may call which route, and keeps the gate."""

import asyncio
import functools
import hmac
import logging
from collections.abc import Iterable

from haltgate._connect import connect_gate, log_changes
from haltgate._errors import Denied, HaltgateError, SetupError
from haltgate._native import Gate, Permit
from haltgate.asgi import _cors, _models, _stored
from haltgate.asgi._body import Recording, fields_of, read_body, replaying
from haltgate.asgi._exchange import SCOPE_KEY, Exchange
from haltgate.asgi._rejection import Rejected, Rejection
from haltgate.asgi._routes import (
    INFERENCE_ROUTES,
    KEYED_ROUTES,
    OPEN_ROUTES,
    READINESS,
    Routes,
    route_of,
)
from haltgate.asgi._types import App, Message, Receive, Scope, Send
from haltgate.asgi._watcher import Watchers

_BODIES_THAT_NAME = (_models.JSON, _models.MULTIPART, _models.URL_ENCODED)

_log = logging.getLogger("haltgate")


class Middleware:
    """Admits by `Authorization: Bearer` or `x-api-key`, and checks before every write.

    Without `gate`, it connects from the environment when the server starts. Scope is tested
    against `model`, or else against each "model" that the request names. A route that is on no
    list opens only to `admin_key`.
    """

    #: Whether the app itself must charge for its output.
    _expects_charges = True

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
        self._with_cors = _cors.around(self._answer, app)
        self._watchers = Watchers()
        self._gate: Gate | None = None
        self._starting: asyncio.Task[Gate] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
        elif scope["type"] not in ("http", "websocket"):
            raise SetupError(f"cannot gate an ASGI connection of type {scope['type']!r}")
        elif self._with_cors and any(name == b"origin" for name, _ in scope["headers"]):
            await self._with_cors(scope, receive, send)
        else:
            await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._route(scope, receive, send)
        except Rejected as rejected:
            if scope["type"] == "websocket":
                await receive()
            await rejected.rejection.answer(scope, send)

    async def _prepare(self, scope: Scope) -> None:
        """Runs before anything is served. Raise `SetupError` to refuse."""

    def _covers(self, permit: Permit, model: str) -> bool:
        """Whether the grant can run the model that the server lists under that name."""
        return permit.covers(model)

    async def _answer_readiness(
        self, gate: Gate, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """An app that lists the route as open has the last word."""
        if not gate.status().is_ready:
            raise Rejected(Rejection.refusing("stale"))
        if READINESS in self._open:
            return await self.app(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        return await send({"type": "http.response.body", "body": b"ok\n"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs an admitted request, once its model and any stored response are found to be its."""
        exchange: Exchange = scope[SCOPE_KEY]
        if not exchange.permit.gate.is_observing:
            scope, receive, send = await self._inspect(exchange, scope, receive, send)
        else:
            recording = Recording(receive)
            try:
                scope, receive, send = await self._inspect(exchange, scope, recording.receive, send)
                recording.stop()
            except Rejected:
                exchange.permit.enforce_scope()
                receive = recording.replay
        if not exchange.permit.check():
            await exchange.wait_to_begin()
        await self.app(scope, receive, send)

    async def _inspect(
        self, exchange: Exchange, scope: Scope, receive: Receive, send: Send
    ) -> tuple[Scope, Receive, Send]:
        """Returns what to call the app with."""
        permit, route = exchange.permit, route_of(scope)
        stored = _stored.StoredResponses(permit) if "/v1/responses" in route else None
        if stored and (by_id := _stored.BY_ID.fullmatch(route)):
            scope, send = stored.open_path(scope, by_id[1]), stored.signing(send)
        if route not in self._inference:
            return scope, receive, send

        names: list[object] = []
        content_type = _models.content_type_of(scope)
        kind = content_type.partition(b";")[0].strip().lower()
        if route == _stored.CREATE or (self._model is None and kind in _BODIES_THAT_NAME):
            body = await read_body(receive, self._max_body_bytes)
            if route == _stored.CREATE or kind == _models.JSON:
                fields = fields_of(body)
                names, exchange.wants_events = (
                    [fields.get("model")],
                    fields.get("stream") is True or None,
                )
                if stored and route == _stored.CREATE:
                    (scope, body), send = (
                        stored.open_body(scope, fields, body),
                        stored.signing(send),
                    )
            elif kind == _models.MULTIPART:
                names += _models.in_multipart(content_type, body)
            # Many apps read JSON whatever its type, and JSON can look like a form.
            elif not _models.may_be_json(body):
                names += _models.in_query(body)
            receive = replaying(body, receive)
        if self._model is not None:
            names = [self._model]
        elif scope["type"] == "websocket":
            names += _models.in_query(scope.get("query_string", b""))
            receive = _models.claiming(permit, receive)
        elif query := scope.get("query_string"):
            # An app that ignores it runs its default, so it stands in for no other name.
            names = [*(names or [""]), *_models.in_query(query)]
        for name in names or [""]:
            _models.claim(permit, name)
        return scope, receive, send

    async def _show_models(self, scope: Scope, receive: Receive, send: Send) -> None:
        covers = functools.partial(self._covers, scope[SCOPE_KEY].permit)
        await _models.show(self.app, route_of(scope), covers, scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self._gate or await self._start_on_demand(scope)
        route = route_of(scope)
        if route == READINESS:
            return await self._answer_readiness(gate, scope, receive, send)
        if route in self._open:
            return await self.app(scope, receive, send)
        keys = keys_of(scope)
        for_grants = route in self._inference or route in self._keyed
        if not for_grants and self._is_admin(keys):
            return await self.app(scope, receive, send)
        watcher = self._watchers.of(gate)
        try:
            permit = gate.admit_one_of(keys)
        except Denied as denied:
            raise Rejected(Rejection.refusing(denied.reason)) from None
        if not for_grants:
            try:
                permit.enforce_scope()
            except Denied as denied:
                permit.close()
                message = "No grant opens this route."
                raise Rejected(Rejection.refusing(denied.reason, message)) from None
        is_listing = f"{route}/".startswith(f"{_models.LIST}/")
        runs_model = self._expects_charges and route in self._inference and not is_listing
        exchange = Exchange(permit, watcher, scope, receive, send, runs_model=runs_model)
        return await exchange.run(
            self._show_models if is_listing and not gate.is_observing else self._serve
        )

    def _is_admin(self, keys: list[bytes]) -> bool:
        return any(hmac.compare_digest(key, self._admin_key) for key in keys)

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
        if gate is self._given_gate:
            log_changes(gate)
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


def keys_of(scope: Scope) -> list[bytes]:
    """None of them is empty."""
    keys: list[bytes] = []
    for name, value in scope["headers"]:
        if name.lower() == b"x-api-key":
            keys.append(value.strip())
        elif name.lower() == b"authorization":
            scheme, _, key = value.strip().partition(b" ")
            if scheme.lower() == b"bearer":
                keys.append(key.strip())
    return list(filter(None, keys))
