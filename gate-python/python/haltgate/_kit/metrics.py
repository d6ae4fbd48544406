"""Adds the metrics of a server's gates to the engine's own `/metrics`.

An engine answers only between steps, and load balancers poll this route, so a scrape never waits
for one: it shows the last reading. A reading that has grown old is left out, since it would show a
lease that may have run out.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from haltgate.asgi._rewriting import uncompressed, without
from haltgate.asgi._routes import route_of
from haltgate.asgi._types import App, Message, Receive, Scope, Send

POLL_S = 1.0
MAX_AGE_S = 10.0

#: Prometheus's text, by the process whose gate it describes.
Readings = Mapping[str, str]


class Exporter:
    """Wraps the server's app. Appending works however that has set up its registries."""

    def __init__(self, app: App, read_own: Callable[[], Readings], logger: str) -> None:
        self.app = app
        self._log = logging.getLogger(logger)
        self._read_own = read_own
        self._engines: Readings = {}
        self._read_at = -math.inf
        self._polling: asyncio.Task[None] | None = None

    def poll_engines(self, read_engines: Callable[[], Awaitable[Readings]]) -> None:
        """Polls the engines for as long as the event loop runs."""
        if self._polling is not None:
            self._polling.cancel()
        self._polling = asyncio.create_task(self._poll(read_engines))

    def are_engines_ready(self) -> bool:
        """By their gates' last readings. Whether the engines themselves answer is not asked."""
        return all("\nhaltgate_gate_ready 1" in text for text in self._engines.values())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_of(scope) != "GET /metrics":
            return await self.app(scope, receive, send)
        addition = b""

        async def append(message: Message) -> None:
            nonlocal addition
            if message["type"] == "http.response.start" and message["status"] == 200:
                addition = self._text().encode()
                message = {**message, "headers": without(message["headers"], b"content-length")}
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message = {**message, "body": message.get("body", b"") + addition}
            await send(message)

        # Nothing can be added to a compressed body.
        return await self.app(uncompressed(scope), receive, append)

    async def _poll(self, read_engines: Callable[[], Awaitable[Readings]]) -> None:
        while True:
            try:
                self._engines, self._read_at = await read_engines(), time.monotonic()
            except Exception:
                # The server reports a dead engine itself.
                self._log.debug("cannot read the engines' gates", exc_info=True)
            await asyncio.sleep(POLL_S)

    def _text(self) -> str:
        is_fresh = time.monotonic() - self._read_at < MAX_AGE_S
        return _merged({**self._read_own(), **(self._engines if is_fresh else {})})


def _merged(readings: Readings) -> str:
    """Labels each sample with its process. Prometheus wants a family's lines together."""
    families: dict[str, list[str]] = {}
    for process, text in readings.items():
        for family in text.split("# HELP ")[1:]:
            help_, type_, *samples = family.splitlines()
            lines = families.setdefault(type_, [f"# HELP {help_}", type_])
            for sample in samples:
                series, _, value = sample.rpartition(" ")
                opening = series[:-1] + "," if series.endswith("}") else series + "{"
                lines.append(f'{opening}process="{process}"}} {value}')
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
