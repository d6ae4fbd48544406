"""What the middleware does with a request while its grant or its model is held."""

import asyncio
from datetime import datetime

import pytest
from asgi_app import (
    CHAT,
    bearer,
    code,
    last_event,
    rest_of,
    serving,
    streaming,
    taken,
)

from haltgate import asgi


@pytest.fixture(autouse=True)
def brisk_keep_alives(monkeypatch):
    monkeypatch.setattr("haltgate.asgi._watcher.KEEP_ALIVE_S", 0.01)


def ask(client, grant, **body):
    return asyncio.create_task(client.post(CHAT, headers=bearer(grant), json=body))


async def test_a_pause_holds_output_and_keeps_the_connection_alive(plane, client, engine):
    grant = plane.grant()
    async with streaming(client, engine, grant) as chunks:
        grant.act("pause")
        engine.tokens.put_nowait("data: 2\n\n")
        await taken(engine)
        assert "".join([await anext(chunks) for _ in range(5)]).strip(":\n") == ""
        grant.act("resume")
        engine.tokens.put_nowait(None)
        assert (await rest_of(chunks)).lstrip(":\n") == "data: 2\n\n"


async def test_a_client_that_leaves_during_a_pause_is_let_go(plane, gate):
    grant, left = plane.grant(), asyncio.Event()

    async def deaf(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        try:
            while True:
                await send({"type": "http.response.body", "body": b".", "more_body": True})
                await asyncio.sleep(0.001)
        except OSError:
            left.set()

    async with serving(asgi.Middleware(deaf, gate, model="m"), lifespan="off") as client:
        async with client.stream("POST", CHAT, headers=bearer(grant)):
            grant.act("pause")
        await left.wait()


@pytest.mark.parametrize("held", ["grant", "model"])
async def test_a_held_request_starts_no_work_and_runs_after_the_resume(plane, client, engine, held):
    grant = plane.grant()
    path, body = (f"grants/{grant.name}", {}) if held == "grant" else ("fleet", {"model": "m"})
    plane.call(f"{path}/pause", body)
    headers = bearer(grant) | {"Accept": "text/event-stream"}
    fields = {"stream": "text/event-stream", "model": "m"}
    async with client.stream("POST", CHAT, headers=headers, json=fields) as response:
        chunks = response.aiter_text()
        assert "".join([await anext(chunks) for _ in range(5)]).strip(":\n") == ""
        assert not engine.working.is_set()
        plane.call(f"{path}/resume", body)
        engine.tokens.put_nowait("data: 1\n\n")
        engine.tokens.put_nowait(None)
        assert (await rest_of(chunks)).lstrip(":\n") == "data: 1\n\n"


@pytest.mark.parametrize(("action", "status"), [("resume", 200), ("revoke", 403)])
async def test_a_plain_request_waits_for_its_own_status_and_a_crowd_is_refused(
    plane, client, engine, monkeypatch, action, status
):
    monkeypatch.setattr("haltgate.asgi._waiters.WAITERS_PER_GRANT", 1)
    grant = plane.grant()
    grant.act("pause")
    (crowded,), (waiting,) = await asyncio.wait(
        [ask(client, grant), ask(client, grant)], return_when="FIRST_COMPLETED"
    )
    assert (*code(crowded.result()), crowded.result().headers["retry-after"]) == (
        503,
        "paused",
        "1",
    )
    engine.tokens.put_nowait(None)
    grant.act(action)
    assert (await waiting).status_code == status
    assert engine.working.is_set() == (action == "resume")


async def test_a_wait_that_is_too_long_is_refused_and_frees_its_place(plane, client, monkeypatch):
    monkeypatch.setattr("haltgate.asgi._waiters.WAITERS", 1)
    monkeypatch.setattr("haltgate.asgi._waiters.LONGEST_WAIT_S", 0.05)
    grant = plane.grant()
    grant.act("pause")
    for _ in range(2):
        response = await ask(client, grant)
        assert code(response) == (503, "paused")
        assert "too many" not in response.text


@pytest.mark.parametrize(("action", "reason"), [("resume", "too_long"), ("revoke", "revoked")])
async def test_a_stream_that_was_begun_for_a_waiter_ends_in_an_error_event(
    plane, gate, action, reason
):
    async def failing(scope, receive, send):
        await send({"type": "http.response.start", "status": 400, "headers": []})
        await send({"type": "http.response.body", "body": b'{"error":\n{"code": "too_long"}}'})

    grant = plane.grant()
    grant.act("pause")
    async with (
        serving(asgi.Middleware(failing, gate), lifespan="off") as client,
        client.stream("POST", CHAT, headers=bearer(grant), json={"stream": True}) as response,
    ):
        grant.act(action)
        assert last_event(await rest_of(response.aiter_text())) == ("event: error", reason)


async def test_a_refusal_by_a_period_says_when_it_resets(plane, client):
    grant = plane.grant(budget=15, per="month")
    first, second = [
        await client.post("/v1/embeddings", headers=bearer(grant), json={}) for _ in range(2)
    ]
    assert (first.status_code, code(second)[1]) == (200, "exhausted")
    resets_at = grant.show()["resets_at"]
    assert second.json()["error"]["resets_at"] == resets_at
    left = datetime.fromisoformat(resets_at).timestamp() - datetime.now().timestamp()
    assert 0 <= int(second.headers["retry-after"]) - left < 60
