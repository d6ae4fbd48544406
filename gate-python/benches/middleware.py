"""What the ASGI middleware adds to a write and to a request, beside a read of the clock.

There is no socket: the server is a pair of coroutines that do nothing. So an app's time, bare and
behind the middleware, differs by just what is measured.
"""

import asyncio
import json
import statistics
import tempfile
import time
import timeit

from harness import Plane

import haltgate
from haltgate import asgi
from haltgate.asgi._types import App, Message, Receive, Scope, Send

ROUNDS = 101
WRITES = 2000
REQUESTS = 100
BODY = json.dumps({"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]})
HEAD = {"status": 200, "headers": [(b"content-type", b"text/event-stream")]}


def streaming(writes: int) -> App:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "http.response.start", **HEAD})
        for _ in range(writes):
            await send({"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    return app


async def time_requests(app: App, key: str, requests: int) -> float:
    """The seconds that each takes, in a task of its own as on a server."""
    headers = [(b"authorization", f"Bearer {key}".encode()), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": headers}
    last: Message = {}

    async def receive() -> Message:
        return {"type": "http.request", "body": BODY.encode()}

    async def send(message: Message) -> None:
        nonlocal last
        last = message

    start = time.perf_counter()
    for _ in range(requests):
        await asyncio.ensure_future(app(scope, receive, send))
    if b"[DONE]" not in last["body"]:
        raise SystemExit(f"the request was refused, so this measured the wrong path: {last}")
    return (time.perf_counter() - start) / requests


async def measure(gate: haltgate.Gate, key: str) -> None:
    short, long = streaming(0), streaming(WRITES)
    apps = [(asgi.Middleware(short, gate), short), (asgi.Middleware(long, gate), long)]
    clock = timeit.Timer("time.monotonic_ns()", globals={"time": time})
    rounds = []
    for _ in range(ROUNDS):
        request, stream = [
            await time_requests(gated, key, requests) - await time_requests(bare, key, requests)
            for (gated, bare), requests in zip(apps, (REQUESTS, 1), strict=True)
        ]
        rounds.append(((stream - request) / WRITES, request, clock.timeit(20_000) / 20_000))
    print(f"time.monotonic_ns()  {statistics.median(each[2] for each in rounds) * 1e9:8.0f} ns")
    for index, (what, target) in enumerate([("a write", 6), ("a request", 800)]):
        added = statistics.median(each[index] for each in rounds) * 1e9
        ratio = statistics.median(each[index] / each[2] for each in rounds)
        outcome = f"at most {target}x: {'met' if ratio <= target else 'MISSED'}"
        print(f"added to {what:12}{added:8.0f} ns {ratio:7.1f}x the clock; {outcome}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Plane(f"{folder}/data") as plane:
        key = plane.grant().key
        with haltgate.Gate.connect(plane.url, plane.gate_token) as gate:
            asyncio.run(measure(gate, key))


if __name__ == "__main__":
    main()
