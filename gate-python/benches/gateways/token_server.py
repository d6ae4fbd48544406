"""An OpenAI-style server that streams made-up tokens, with and without the middleware."""

import asyncio
import json

from haltgate import asgi
from haltgate.asgi._types import Receive, Scope, Send

TOKEN_S = 0.02


def event(text: str, finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    return f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n".encode()


async def bare(scope: Scope, receive: Receive, send: Send) -> None:
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for number in range(json.loads(body or "{}").get("max_tokens", 0)):
        # They differ, since a gateway may take a repeated one for a loop.
        token = event(f" word{number}", None)
        await send({"type": "http.response.body", "body": token, "more_body": True})
        await asyncio.sleep(TOKEN_S)
    await send({"type": "http.response.body", "body": event("", "length") + b"data: [DONE]\n\n"})


gated = asgi.Middleware(bare)
