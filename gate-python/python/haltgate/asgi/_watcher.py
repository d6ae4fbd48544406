"""Tells open requests when the gate refuses them, with one batch check for each change."""

import asyncio
from collections.abc import Hashable
from typing import Protocol

from haltgate._native import Batch, Gate, Permit
from haltgate.asgi._waiters import Waiters

#: An event stream that has been silent for this long, or at most twice that, is sent a comment.
KEEP_ALIVE_S = 5.0


class Watched(Hashable, Protocol):
    permit: Permit

    def on_refusal(self) -> None: ...
    def on_tick(self) -> None: ...


class Watcher:
    """For the requests of one gate on one loop. It must exist before they are admitted."""

    def __init__(self, loop: asyncio.AbstractEventLoop, gate: Gate) -> None:
        self.gate = gate
        self.waiters = Waiters()
        self._permits: Batch[Watched] = gate.batch()
        self._requests: set[Watched] = set()
        self._ticking: asyncio.TimerHandle | None = None
        self._loop = loop
        self._wakeups = gate.wakeups()
        loop.add_reader(self._wakeups.fileno(), self._look)

    def add(self, request: Watched) -> None:
        self._permits[request] = request.permit
        self._requests.add(request)
        self._ticking = self._ticking or self._loop.call_later(KEEP_ALIVE_S, self._tick)

    def remove(self, request: Watched) -> None:
        del self._permits[request]
        self._requests.remove(request)

    def close(self) -> None:
        self._loop.remove_reader(self._wakeups.fileno())
        self._look()

    def _look(self) -> None:
        self._wakeups.clear()
        for request in self._permits.check():
            request.on_refusal()

    def _tick(self) -> None:
        self._ticking = self._loop.call_later(KEEP_ALIVE_S, self._tick) if self._requests else None
        for request in self._requests:
            request.on_tick()


class Watchers:
    """One for each loop that is serving."""

    def __init__(self) -> None:
        self._by_loop: dict[asyncio.AbstractEventLoop, Watcher] = {}

    def of(self, gate: Gate) -> Watcher:
        loop = asyncio.get_running_loop()
        watcher = self._by_loop.get(loop)
        if watcher is None or watcher.gate is not gate:
            self.close()
            watcher = self._by_loop[loop] = Watcher(loop, gate)
        return watcher

    def close(self) -> None:
        """Ends this loop's watcher, and forgets those of loops that have ended."""
        if watcher := self._by_loop.pop(asyncio.get_running_loop(), None):
            watcher.close()
        for loop in list(self._by_loop):
            if loop.is_closed():
                self._by_loop.pop(loop, None)
