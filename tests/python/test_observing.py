"""The middleware under an observer's token, and its readiness route."""

import asyncio

import pytest
from asgi_app import CHAT, bearer, code, serving
from harness import Plane, until

import haltgate
from haltgate import asgi


@pytest.fixture
def plane(tmp_path):
    # Its own, since no stop is complete while an observer is enrolled.
    with Plane(tmp_path / "data", lease_s=0.5) as plane:
        yield plane


def observer(plane):
    token = plane.call("tokens", {"name": "observer", "role": "observer"})["key"]
    return haltgate.Gate.connect(plane.url, token)


async def test_an_observer_passes_on_whatever_a_gate_would_refuse(plane, engine, caplog):
    grant, revoked = plane.grant(models=["m"], budget=1), plane.grant()
    revoked.act("revoke")
    large = b'{"model": "m", "input": "' + b"x" * 300_000 + b'"}'
    with observer(plane) as gate:
        async with serving(asgi.Middleware(engine.app, gate, max_body_bytes=1000)) as client:
            for headers, body in [
                ({}, b"{}"),
                (bearer(revoked), b"{}"),
                (bearer(grant), b'{"model": "other"}'),
                (bearer(grant), b'{"model": "m", "model": "m"}'),
                (bearer(grant), large),
            ]:
                response = await client.post("/v1/embeddings", headers=headers, content=body)
                assert (response.status_code, response.content) == (200, body)
            assert (await client.get("/closed", headers=bearer(grant))).text == "ok"

        def counts():
            totals = {}
            for row in plane.call("gates")["gates"][0]["would_refuse"]:
                totals[row["reason"]] = totals.get(row["reason"], 0) + row["requests"]
            return totals

        until(lambda: counts() == {"unknown_key": 1, "revoked": 1, "out_of_scope": 4}, "its counts")
        with pytest.raises(haltgate.client.Incomplete, match="enforce nothing"):
            haltgate.Client(plane.url, plane.admin_token).pause(grant.name)
    assert "enforces nothing" in caplog.text


async def test_a_conversation_goes_on_once_an_observer_learns_its_key(plane, engine):
    with observer(plane) as gate:
        async with serving(asgi.Middleware(engine.app, gate)) as client:
            first = (await client.post("/v1/responses", json={})).json()["id"]
            fields = {"previous_response_id": first}
            second = await client.post("/v1/responses", headers=bearer(plane.grant()), json=fields)
    assert (second.status_code, engine.continued) == (200, first.rpartition("-")[0])


@pytest.mark.parametrize("observes", [False, True])
async def test_readiness_follows_the_lease_and_the_log_says_why_once(
    plane, engine, caplog, observes
):
    async def until_logged(words):
        await asyncio.to_thread(until, lambda: words in caplog.text, words)

    with (
        observer(plane) if observes else haltgate.Gate.connect(plane.url, plane.gate_token) as gate
    ):
        async with serving(asgi.Middleware(engine.app, gate)) as client:
            assert (await client.get("/readyz")).status_code == 200
            caplog.clear()
            plane.kill()
            await until_logged("has no lease")

            assert (await client.get("/readyz")).status_code == (200 if observes else 503)
            assert (await client.get("/health")).status_code == 200
            if not observes:
                assert code(await client.post(CHAT, json={})) == (503, "stale")
            plane.start()
            await until_logged("has a lease again")
            assert (await client.get("/readyz")).status_code == 200
    assert caplog.text.count("has no lease") == 1


def test_the_client_edits_models_labels_and_purpose(plane):
    client, name = (
        haltgate.Client(plane.url, plane.admin_token),
        plane.grant(labels={"a": "1"}).name,
    )
    client.edit(name, models={"m", "n"}, labels={"a": None, "b": "2"}, purpose="why")
    edited = client.grant(name)
    assert (edited.models, edited.labels, edited.purpose) == (("m", "n"), {"b": "2"}, "why")
    client.edit(name, models=[])
    assert client.grant(name).models == ()
