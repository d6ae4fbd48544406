"""The middleware in front of a small Starlette app, on a real uvicorn."""

import asyncio
import json

import pytest
import websockets
from asgi_app import (
    CHAT,
    bearer,
    chat_scope,
    code,
    last_event,
    rest_of,
    serving,
    streaming,
    whole_body,
)
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route
from starlette.websockets import WebSocket

import haltgate
from haltgate import asgi


async def test_a_token_and_a_key_that_is_not_text_are_unknown_keys(plane, client):
    for key in (b"\xff\xfe", plane.admin_token.encode()):
        assert code(await client.get("/v1/models", headers={"x-api-key": key})) == (
            401,
            "unknown_key",
        )


async def test_a_route_on_no_list_opens_to_the_admin_key_alone(plane, client):
    grant, admin = plane.grant(), {"x-api-key": "root"}
    assert (await client.head("/health")).is_success
    for path in ("/reload", "/health/", "/health%0A", "/metrics/x", "/v1/modelsx", "/HEALTH"):
        assert code(await client.get(path)) == (401, "unknown_key")
        assert code(await client.get(path, headers=bearer(grant))) == (403, "out_of_scope")
        assert (await client.get(path, headers=admin)).text in ("ok", "Not Found")
    assert code(await client.post("/health")) == (401, "unknown_key")
    assert code(await client.post(CHAT, headers=admin, json={})) == (401, "unknown_key")


async def test_without_an_admin_key_no_key_is_not_it(engine, gate):
    async with serving(
        asgi.Middleware(engine.app, gate, admin_key=" "), root_path="/llm"
    ) as client:
        assert (await client.get("/health")).is_success
        assert code(await client.get("/reload")) == (401, "unknown_key")


def test_a_mistyped_route_is_named(engine):
    for routes in (["/health"], "GET /health"):
        with pytest.raises(haltgate.SetupError, match="/health"):
            asgi.Middleware(engine.app, open_routes=routes)


async def test_scope_is_tested_against_the_body(plane, client):
    async def embed(grant, body, kind="application/json"):
        headers = bearer(grant) | {"Content-Type": kind}
        return await client.post("/v1/embeddings", headers=headers, content=body)

    scoped, unlimited = plane.grant(models=["m"]), plane.grant()
    assert (await embed(scoped, '{"model": "m"}')).text == '{"model": "m"}'
    for body in ('{"model": "x"}', "{}", '{"model": ["m"]}', '{"model": "\\ud800"}'):
        assert code(await embed(scoped, body)) == (403, "out_of_scope")
        assert (await embed(unlimited, body)).is_success
    assert code(await embed(scoped, '{"model": "m"}', "text/plain")) == (403, "out_of_scope")
    for body in ('{"model": "x", "model": "m"}', "[]", "{", b"\xff", "[" * 100_000):
        assert code(await embed(scoped, body)) == (400, "invalid_json")


async def test_a_fixed_model_overrules_the_body_and_a_long_body_is_refused(plane, engine, gate):
    async with serving(asgi.Middleware(engine.app, gate, model="m", max_body_bytes=20)) as client:
        headers = bearer(plane.grant(models=["x"]))
        response = await client.post("/v1/embeddings", headers=headers, json={"model": "x"})
        assert code(response) == (403, "out_of_scope")
        response = await client.post("/v1/responses", headers=headers, json={"input": "x" * 20})
        assert code(response) == (413, "too_large")


async def test_an_app_that_spends_gets_budgets(plane, client):
    headers = bearer(plane.grant(budget=15))
    assert (await client.post("/v1/embeddings", headers=headers, json={})).is_success
    response = await client.post("/v1/embeddings", headers=headers, json={})
    assert (*code(response), response.headers["x-should-retry"]) == (429, "exhausted", "false")


@pytest.mark.parametrize("kind", [None, "text/event-stream", "audio/wav"])
@pytest.mark.parametrize("budget", ["its own", "an ancestor's"])
async def test_an_app_that_charges_nothing_serves_no_budgeted_grant(
    plane, client, engine, caplog, kind, budget
):
    grant = plane.grant(budget=0)
    if budget == "an ancestor's":
        grant = plane.grant(parent=plane.grant(parent=grant.name).name)
    for token in ("data: secret\n\n", None):
        engine.tokens.put_nowait(token)
    response = await client.post(CHAT, headers=bearer(grant), json={"stream": kind})
    assert (response.status_code, "secret" in response.text) == (500, False)
    assert code(response) == (500, "internal")
    assert "permit_of(scope).spend" in caplog.text
    assert grant.key not in caplog.text


async def test_a_budget_set_meanwhile_ends_a_stream_that_charges_nothing(plane, client, engine):
    parent = plane.grant()
    async with streaming(client, engine, plane.grant(parent=parent.name)) as chunks:
        haltgate.Client(plane.url, plane.admin_token).set_budget(parent.name, 1000)
        for token in ("data: secret\n\n", None):
            engine.tokens.put_nowait(token)
        rest = await rest_of(chunks)
    assert "secret" not in rest
    assert last_event(rest) == ("event: error", "internal")


async def test_only_keep_alives_go_ahead_of_the_first_charge(plane, client, engine):
    async with streaming(client, engine, plane.grant(budget=9), first=": ping\n\n") as chunks:
        for token in (": ping\ndata: secret\n\n", None):
            engine.tokens.put_nowait(token)
        rest = await rest_of(chunks)
    assert "secret" not in rest
    assert last_event(rest) == ("event: error", "internal")


async def test_a_websocket_that_charges_nothing_sends_nothing_under_a_budget(plane, client):
    url = str(client.base_url.copy_with(scheme="ws")) + "/v1/realtime"
    async with websockets.connect(url, additional_headers=bearer(plane.grant(budget=9))) as talk:
        await talk.send('{"error": {"code": "an echo"}}')
        assert json.loads(await talk.recv())["error"]["code"] == "internal"
        await talk.wait_closed()


async def test_a_failure_a_keyed_route_and_a_ticket_need_no_charge(plane, gate):
    async def answer(request):
        if request.method == "GET":
            return PlainTextResponse("models")
        permit, what = asgi.permit_of(request.scope), await request.json()
        if what == "fail":
            return StreamingResponse(iter(["bad ", "request"]), 400)
        if what == "name the grant":
            permit.spend(0)
            return PlainTextResponse(f"{permit!r} {permit.grant_id} {permit.tree}")
        with gate.attach(permit.ticket(), "m") as engines:
            while engines.spend(3).held:
                await engines.wait_async()
        return PlainTextResponse("text")

    app = Starlette(routes=[Route("/{any:path}", answer, methods=["GET", "POST"])])
    grant = plane.grant(budget=3)
    async with serving(asgi.Middleware(app, gate, model="m")) as client:
        client.headers.update(bearer(grant))
        assert (await client.get("/v1/models")).text == "models"
        assert (await client.post(CHAT, json="fail")).text == "bad request"
        assert (await client.post(CHAT, json="hand on")).text == "text"
        assert (await client.post(CHAT, json="name the grant")).status_code == 500
    gate.close()
    assert grant.spent() == 3


async def test_an_app_refuses_by_raising_and_its_own_failures_still_show(plane, gate):
    async def fail(request):
        group = ExceptionGroup("tasks", [haltgate.Denied("out_of_scope")])  # noqa: F821
        raise [haltgate.Denied("out_of_scope"), group, KeyError()][await request.json()]

    app = asgi.Middleware(Starlette(routes=[Route(CHAT, fail, methods=["POST"])]), gate, model="m")
    async with serving(app) as client:
        headers = bearer(plane.grant())
        plain, grouped, crash = [await client.post(CHAT, headers=headers, json=n) for n in range(3)]
    assert code(plain) == code(grouped) == (403, "out_of_scope")
    assert (crash.status_code, crash.text) == (500, "Internal Server Error")


async def test_a_paused_websocket_can_start_no_work(plane, client, engine, monkeypatch):
    grant, url = plane.grant(), str(client.base_url.copy_with(scheme="ws"))
    heard, receive_text = [], WebSocket.receive_text

    async def note(websocket):
        heard.append(await receive_text(websocket))
        return heard[-1]

    monkeypatch.setattr(WebSocket, "receive_text", note)
    async with websockets.connect(url + "/v1/realtime", additional_headers=bearer(grant)) as talk:
        grant.act("pause")
        await talk.send("work")
        # Another request's round trip, behind that message on the same loop.
        await client.get("/health")
        assert heard == []
        grant.act("resume")
        assert await talk.recv() == "work"
        engine.tokens.put_nowait(None)


async def test_a_revoke_ends_an_idle_stream_and_frees_its_producer(plane, client, engine):
    grant = plane.grant()
    async with streaming(client, engine, grant) as chunks:
        grant.act("revoke")
        assert last_event(await rest_of(chunks)) == ("event: error", "revoked")
    await engine.freed.wait()


async def test_a_write_is_checked_even_if_nothing_wakes_the_loop(
    plane, client, engine, monkeypatch
):
    monkeypatch.setattr("haltgate._waiting.ended", lambda _: asyncio.Event().wait())
    grant = plane.grant()
    async with streaming(client, engine, grant, first="data: half an ev") as chunks:
        grant.act("revoke")
        engine.tokens.put_nowait("secret\n\n")
        rest = await rest_of(chunks)
    assert "secret" not in rest
    assert last_event(rest) == ("event: error", "revoked")


async def test_a_request_that_is_never_refused_runs_in_the_servers_task_alone(plane, gate):
    tasks, written = [], []

    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        for more in (True, True, False):
            await send({"type": "http.response.body", "body": b".", "more_body": more})
        tasks.append((asyncio.current_task(), asyncio.all_tasks()))

    async def note(message):
        written.append(message)

    before = asyncio.all_tasks()
    await asgi.Middleware(app, gate, model="m")(chat_scope(plane.grant()), whole_body, note)
    assert (tasks, len(written)) == ([(asyncio.current_task(), before)], 4)


@pytest.mark.parametrize("listens", [False, True])
async def test_a_stop_leaves_the_servers_task_uncancelled_and_the_servers_own_cancel_goes_on(
    plane, gate, listens
):
    working, written = asyncio.Event(), []

    async def app(scope, receive, send):
        working.set()
        await (receive() if listens else asyncio.Event().wait())

    async def note(message):
        written.append(message)

    async def serve(grant):
        middleware = asgi.Middleware(app, gate, model="m")
        await middleware(chat_scope(grant), asyncio.Event().wait, note)
        return asyncio.current_task().cancelling()

    grant = plane.grant()
    stopped = asyncio.create_task(serve(grant))
    await working.wait()
    grant.act("revoke")
    assert (await stopped, written[0]["status"]) == (0, 403)

    working.clear()
    cancelled = asyncio.create_task(serve(plane.grant()))
    await working.wait()
    cancelled.cancel()
    with pytest.raises(asyncio.CancelledError):
        await cancelled


async def test_a_head_that_follows_an_early_hint_through_a_pause_is_not_lost(plane, gate):
    grant, written = plane.grant(), []

    async def app(scope, receive, send):
        await send({"type": "http.response.early_hint", "links": []})
        grant.act("pause")
        await send({"type": "http.response.start", "status": 200})
        grant.act("resume")
        await send({"type": "http.response.body"})

    async def note(message):
        written.append(message["type"].rpartition(".")[2])

    await asgi.Middleware(app, gate, model="m")(chat_scope(grant), asyncio.Event().wait, note)
    assert written == ["early_hint", "start", "body"]


async def test_a_request_with_no_output_yet_gets_its_status(plane, client, engine):
    for body in ({}, {"stream": "text/event-stream"}):
        grant = plane.grant()
        engine.working.clear()
        engine.freed.clear()
        request = asyncio.create_task(client.post(CHAT, headers=bearer(grant), json=body))
        await engine.working.wait()
        grant.act("revoke")
        assert code(await request) == (403, "revoked")
        await engine.freed.wait()


async def test_an_outage_holds_output_and_ends_it_after_the_grace(plane, engine, monkeypatch):
    for name, value in (plane.gate_env | {"HALTGATE_OUTAGE_GRACE": "1s"}).items():
        monkeypatch.setenv(name, value)
    grant = plane.grant()
    async with serving(asgi.Middleware(engine.app)) as client:
        async with streaming(client, engine, grant) as chunks:
            plane.kill()
            while (probe := await client.get("/v1/models", headers=bearer(grant))).is_success:
                await asyncio.sleep(0.01)
            engine.tokens.put_nowait("data: secret\n\n")
            rest = await rest_of(chunks)
        assert (*code(probe), probe.headers["retry-after"]) == (503, "stale", "1")
        assert "secret" not in rest
        assert last_event(rest) == ("event: error", "stale")


async def test_a_gate_that_cannot_start_serves_nothing(plane, engine, monkeypatch, caplog):
    monkeypatch.setenv("HALTGATE_URL", plane.url)
    monkeypatch.setenv("HALTGATE_TOKEN", "wrong")
    async with serving(asgi.Middleware(engine.app), lifespan="off") as client:
        assert code(await client.get("/health")) == (500, "internal")
    assert "refused the token" in caplog.text

    events, replies = asyncio.Queue(), asyncio.Queue()
    events.put_nowait({"type": "lifespan.startup"})
    await asgi.Middleware(engine.app)({"type": "lifespan"}, events.get, replies.put)
    reply = replies.get_nowait()
    assert reply["type"] == "lifespan.startup.failed"
    assert "refused the token" in reply["message"]


async def test_a_websocket_is_admitted_and_cut_like_any_request(plane, client, engine):
    grant, url = plane.grant(), str(client.base_url.copy_with(scheme="ws"))
    for path, headers, status in [
        ("/v1/realtime", {}, 401),
        ("/health", {}, 401),
        ("/admin", bearer(grant), 403),
        ("/v1/realtime", bearer(plane.grant(models=["m"])), 403),
    ]:
        with pytest.raises(websockets.InvalidStatus) as raised:
            await websockets.connect(url + path, additional_headers=headers)
        assert raised.value.response.status_code == status

    async with websockets.connect(url + "/v1/realtime", additional_headers=bearer(grant)) as talk:
        await talk.send("hello")
        assert await talk.recv() == "hello"
        grant.act("revoke")
        engine.tokens.put_nowait("secret")
        assert json.loads(await talk.recv())["error"]["code"] == "revoked"
        await talk.wait_closed()
        assert (talk.close_code, talk.close_reason) == (1008, "revoked")
