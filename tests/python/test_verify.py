"""`haltgate verify`, on small servers that are sound and that are not."""

import asyncio
import json

import pytest
from asgi_app import CHAT, serving
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import haltgate
from haltgate import asgi

PROMPT_TOKENS = 9
PIECE = f"data: {json.dumps({'choices': [{'delta': {'content': 'a'}}]})}\n\n"


def server(gate, fault):
    async def pay(permit, tokens):
        while (verdict := permit.spend(tokens)).held:
            await permit.wait_async()
        if not verdict:
            raise haltgate.Denied(verdict.reason)

    def error(denied):
        return json.dumps({"error": {"code": denied.reason}})

    async def pieces(permit, count):
        try:
            for _ in range(count):
                await asyncio.sleep(0.02)
                if fault == "checks only at the start":
                    yield PIECE
                    continue
                await pay(permit, 1)
                yield PIECE
        except haltgate.Denied as denied:
            yield PIECE * (fault == "leaks one token")
            yield f"data: {error(denied)}\n\n" * (fault != "ends without an error")
        else:
            yield "data: [DONE]\n\n"

    async def chat(request):
        fields, key = await request.json(), request.headers.get("authorization", "")
        if fault == "is not gated":
            return JSONResponse({})
        try:
            permit = gate.admit(key.removeprefix("Bearer "), "m")
            await pay(permit, PROMPT_TOKENS)
            if fault == "checks only at the start" and fields.get("stream"):
                await pay(permit, fields["max_tokens"])
        except haltgate.Denied as denied:
            return Response(error(denied), 403, {"x-haltgate-reason": denied.reason})
        if fields.get("stream"):
            return StreamingResponse(pieces(permit, fields["max_tokens"]))
        return JSONResponse({"usage": {"prompt_tokens": PROMPT_TOKENS}})

    extra = [Route("/generate", lambda _: Response(), methods=["POST"])]
    return Starlette(
        routes=[Route(CHAT, chat, methods=["POST"]), *extra * (fault == "has an open route")]
    )


async def verify(plane, app, *options):
    async with serving(app) as client:
        status, checks = await asyncio.to_thread(plane.verify, str(client.base_url), *options)
    return status, {name for name, check in checks.items() if check["outcome"] != "passed"}


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (None, set()),
        ("is not gated", {"gated"}),
        ("has an open route", {"routes"}),
        ("leaks one token", {"revoke", "budget"}),
        ("ends without an error", {"revoke", "budget"}),
        ("checks only at the start", {"revoke", "pause"}),
    ],
)
async def test_it_finds_each_fault_and_leaves_no_grant_behind(plane, gate, fault, failed):
    outcome = await verify(plane, server(gate, fault), "--model=m", "--max-tokens=200")
    assert outcome == (1 if failed else 0, failed)
    assert {grant["state"] for grant in plane.call("grants")["grants"]} == {"revoked"}


async def test_a_server_that_does_not_serve_it_proves_nothing(plane, gate):
    assert await verify(plane, asgi.Middleware(Starlette(), gate)) == (4, {"gated"})
