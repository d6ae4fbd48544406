"""What real clients send and expect. The tower layer passes the same shared table."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest
import websockets
from asgi_app import CHAT, bearer, code, serving
from openai.types.responses import ResponseErrorEvent
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse

import haltgate
from haltgate import asgi

CASES = json.loads((Path(__file__).parents[1] / "http_edge.json").read_text())


async def test_keys_are_read_as_the_shared_table_says(plane, client):
    good, other = plane.grant().key, plane.grant().key
    for case in CASES["keys"]:
        headers = json.dumps(case["headers"]).replace("GOOD", good).replace("OTHER", other)
        response = await client.get("/v1/models", headers=list(map(tuple, json.loads(headers))))
        assert response.status_code == (200 if case["is_served"] else 401), case


@pytest.mark.parametrize("case", CASES["revoked_streams"], ids=str)
async def test_a_revoked_stream_ends_as_the_shared_table_says(plane, gate, case):
    grant, written = plane.grant(), "".join(case["written"]).encode()

    async def app(scope, receive, send):
        headers = {"content-type": "text/event-stream"} | case.get("headers", {})
        headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for part in case["written"]:
            await send({"type": "http.response.body", "body": part.encode(), "more_body": True})
        await asyncio.Future()

    async with (
        serving(asgi.Middleware(app, gate), lifespan="off") as client,
        client.stream("POST", case.get("path", CHAT), headers=bearer(grant), json={}) as response,
    ):
        chunks, read = response.aiter_raw(), b""
        while read != written:
            read += await anext(chunks)
        grant.act("revoke")
        if case.get("is_broken_off"):
            with pytest.raises(httpx.RemoteProtocolError):
                await anext(chunks)
            return
        gap, data = (
            b"".join([chunk async for chunk in chunks]).decode().split("event: error\ndata: ")
        )
    event = json.loads(data)
    assert (gap, event["error"]["code"], event.get("sequence_number")) == (
        case["gap"],
        "revoked",
        case.get("sequence_number"),
    )
    if "sequence_number" in case:
        assert ResponseErrorEvent.model_validate(event).code == "revoked"


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_browser_meets_the_servers_own_cors_settings(plane, engine, gate, is_wrapped):
    settings = {"allow_origins": ["https://ours.example"], "allow_methods": ["*"]}
    if is_wrapped:
        engine.app = CORSMiddleware(engine.app, **settings)
    else:
        engine.app.add_middleware(CORSMiddleware, **settings)
    async with serving(asgi.Middleware(engine.app, gate)) as client:
        for origin, is_allowed in [("https://ours.example", True), ("https://else.example", False)]:
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert (await client.options(CHAT, headers=asking)).is_success == is_allowed
            for headers, status in [({}, 401), (bearer(plane.grant()), 200)]:
                response = await client.get("/v1/models", headers=headers | {"Origin": origin})
                allowed = response.headers.get("access-control-allow-origin")
                assert (response.status_code, allowed) == (status, origin if is_allowed else None)


async def test_a_preflight_reaches_no_app_that_has_no_cors(client):
    asking = {"Origin": "https://ours.example", "Access-Control-Request-Method": "POST"}
    assert (await client.options(CHAT, headers=asking)).status_code == 401


async def test_scope_is_tested_against_a_form_and_a_query(plane, client):
    grant, audio = plane.grant(models=["m"]), {"file": ("a.wav", b"RIFF")}
    for options, is_served in [
        ({"data": {"model": "m"}, "files": audio}, True),
        ({"data": {"model": "m"}}, True),
        ({"data": {"model": "x"}, "files": audio}, False),
        ({"data": {"model": ["m", "x"]}, "files": audio}, False),
        ({"data": {"model": "m"}, "files": {"model": ("name", b"x")}}, False),
        ({"files": audio}, False),
        ({"json": {"model": "m"}, "params": {"model": "m"}}, True),
        ({"json": {"model": "m"}, "params": {"model": "x"}}, False),
        ({"json": {}, "params": {"model": "m"}}, False),
    ]:
        response = await client.post("/v1/embeddings", headers=bearer(grant), **options)
        assert response.status_code == (200 if is_served else 403), options


async def test_json_that_passes_for_a_form_names_no_model(plane, client):
    headers = bearer(plane.grant(models=["m"])) | {
        "Content-Type": "application/x-www-form-urlencoded"
    }
    for mark in (b"", b"\xef\xbb\xbf"):
        body = mark + b'{"model": "x", "pad": "&model=m&"}'
        assert code(await client.post("/v1/embeddings", headers=headers, content=body)) == (
            403,
            "out_of_scope",
        )


async def test_scope_is_tested_against_a_websockets_url_and_its_messages(plane, engine, client):
    def connect(model):
        url = client.base_url.copy_with(scheme="ws", path="/v1/realtime", params={"model": model})
        return websockets.connect(str(url), additional_headers=bearer(plane.grant(models=["m"])))

    with pytest.raises(websockets.InvalidStatus, match="403"):
        await connect("x")
    engine.tokens.put_nowait(None)
    for model, is_text, answer in [
        ("m", True, "session.update"),
        ("x", True, "error"),
        ("x", False, "error"),
    ]:
        async with connect("m") as websocket:
            event = json.dumps({"type": "session.update", "session": {"model": model}})
            await websocket.send(event, text=is_text)
            assert json.loads(await websocket.recv())["type"] == answer


async def test_a_grant_sees_only_the_models_that_it_covers(plane, gate):
    listing = JSONResponse({"object": "list", "data": [{"id": "org/m"}, {"id": "x"}]})
    headers = bearer(plane.grant(models=["org/m"], budget=5))
    async with serving(asgi.Middleware(listing, gate), lifespan="off") as client:
        assert (await client.get("/v1/models", headers=headers)).json()["data"] == [{"id": "org/m"}]
        assert (await client.get("/v1/models/org/m", headers=headers)).is_success
        assert code(await client.get("/v1/models/x", headers=headers)) == (404, "model_not_found")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_opens_to_its_own_grant_on_any_worker(
    plane, engine, client, stream
):
    owner, other = bearer(plane.grant()), bearer(plane.grant())

    async def create(worker, headers, **fields):
        return await worker.post("/v1/responses", headers=headers, json={"stream": stream} | fields)

    def document(response):
        fields = json.loads(response.text.split("data: ")[-1])
        return fields.get("response", fields)

    id_ = document(await create(client, owner))["id"]
    unsigned = id_.rpartition("-")[0]
    assert (
        document(await create(client, other, metadata={"id": unsigned}))["metadata"]["id"]
        == unsigned
    )
    with haltgate.Gate.connect(plane.url, plane.gate_token) as gate:
        async with serving(asgi.Middleware(engine.app, gate)) as worker:
            for headers, named, status in [
                (owner, id_, 200),
                (other, id_, 404),
                (other, unsigned, 404),
            ]:
                for path in (f"/v1/responses/{named}", f"/v1/responses/{named}/input_items"):
                    assert (await worker.get(path, headers=headers)).status_code == status
                assert (
                    await create(worker, headers, previous_response_id=named)
                ).status_code == status
            continued = await create(worker, owner, previous_response_id=id_)
    assert (engine.continued, document(continued)["previous_response_id"]) == (unsigned, id_)
    for fields in ({"request_id": id_}, {"input": [{"id": id_}]}, {"conversation": "shared"}):
        assert code(await create(client, other, **fields)) == (400, "unsupported_field")
