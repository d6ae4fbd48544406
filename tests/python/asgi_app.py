"""A small Starlette app on a real uvicorn, for the tests of the middleware."""

import asyncio
import contextlib
import json
import socket
import uuid

import httpx
import uvicorn
from harness import TIMEOUT_S
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

import haltgate
from haltgate import asgi

CHAT = "/v1/chat/completions"


class Engine:
    """Writes whatever the test puts in `tokens`, and ends at `None`."""

    def __init__(self):
        self.tokens = asyncio.Queue()
        self.working, self.freed = asyncio.Event(), asyncio.Event()
        self.app = Starlette(
            routes=[
                Route(CHAT, self.chat, methods=["POST"]),
                Route("/v1/embeddings", self.embed, methods=["POST"]),
                Route("/v1/responses", self.respond, methods=["POST"]),
                WebSocketRoute("/v1/realtime", self.converse),
                Route("/{anything:path}", lambda _: PlainTextResponse("ok")),
            ]
        )

    async def generate(self):
        self.working.set()
        try:
            while (token := await self.tokens.get()) is not None:
                yield token
        finally:
            self.freed.set()

    async def chat(self, request):
        if kind := (await request.json()).get("stream"):
            return StreamingResponse(self.generate(), media_type=kind)
        return PlainTextResponse("".join([token async for token in self.generate()]))

    async def embed(self, request):
        permit = asgi.permit_of(request.scope)
        while (verdict := permit.spend(10)).held:
            await permit.wait_async()
        if not verdict:
            raise haltgate.Denied(verdict.reason)
        return PlainTextResponse(await request.body())

    async def respond(self, request):
        fields = await request.json()
        response = {"metadata": fields.get("metadata"), "id": uuid.uuid4().hex}
        self.continued = response["previous_response_id"] = fields.get("previous_response_id")
        if not fields.get("stream"):
            return JSONResponse(response)
        event = f"event: response.created\ndata: {json.dumps({'response': response})}\n\n"
        return StreamingResponse(iter([event[:40], event[40:]]), media_type="text/event-stream")

    async def converse(self, websocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())
        async for token in self.generate():
            await websocket.send_text(token)


@contextlib.asynccontextmanager
async def serving(app, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=TIMEOUT_S) as client:
            yield client
        server.should_exit = True
        await running


def bearer(grant):
    return {"Authorization": f"Bearer {grant.key}"}


def chat_scope(grant):
    headers = [(b"x-api-key", grant.key.encode())]
    return {"type": "http", "method": "POST", "path": CHAT, "headers": headers}


async def whole_body():
    return {"type": "http.request", "body": b"{}"}


def code(response):
    return response.status_code, response.json()["error"]["code"]


@contextlib.asynccontextmanager
async def streaming(client, engine, grant, kind="text/event-stream", first="data: 1\n\n"):
    """The rest of a stream whose first chunk has arrived."""
    engine.tokens.put_nowait(first)
    async with client.stream(
        "POST", CHAT, headers=bearer(grant), json={"stream": kind}
    ) as response:
        chunks = response.aiter_text()
        assert await anext(chunks) == first
        yield chunks


async def rest_of(chunks):
    return "".join([chunk async for chunk in chunks])


def last_event(text):
    name, data = text.split("\n\n")[-2].split("\n")
    return name, json.loads(data.removeprefix("data: "))["error"]["code"]


async def taken(engine):
    while not engine.tokens.empty():
        await asyncio.sleep(0.001)
