"""Tells open requests when the gate refuses them, with one batch check for each change."""

import asyncio
from collections.abc import Callable

from haltgate._native import Batch, Gate


class Watcher:
    """For the requests of one gate on one loop. It must exist before they are admitted."""

    def __init__(self, loop: asyncio.AbstractEventLoop, gate: Gate) -> None:
        self.gate = gate
        #: By what to call while it is refused.
        self.permits: Batch[Callable[[], None]] = gate.batch()
        self._loop = loop
        self._wakeups = gate.wakeups()
        loop.add_reader(self._wakeups.fileno(), self._look)

    def close(self) -> None:
        self._loop.remove_reader(self._wakeups.fileno())
        self._look()

    def _look(self) -> None:
        self._wakeups.clear()
        for on_refusal in self.permits.check():
            on_refusal()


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
