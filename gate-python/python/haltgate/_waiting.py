"""The asyncio forms of a permit's waits.

The waiters of one gate on one loop share a descriptor, which exists only while someone waits.
"""

import asyncio
import math
from collections.abc import Callable

from haltgate._native import Gate, Permit, Verdict
from haltgate._truth import must_be_awaited


@must_be_awaited
async def ready(permit: Permit, timeout: float | None) -> Verdict:
    def is_settled() -> bool:
        verdict = permit.wait(0)
        return bool(verdict) or verdict.final

    loop = asyncio.get_running_loop()
    deadline = loop.time() + (math.inf if timeout is None else timeout)
    while not is_settled() and (left := deadline - loop.time()) > 0:
        await _until(permit.gate, is_settled, left)
    return permit.wait(0)


@must_be_awaited
async def ended(permit: Permit) -> Verdict:
    def is_denied() -> bool:
        verdict = permit.check()
        return not (verdict or verdict.held)

    while True:
        await _until(permit.gate, is_denied, math.inf)
        verdict = permit.check()
        if permit.must_end(verdict):
            return verdict
        # No wake-up marks the end of the grace.
        if (grace := permit.grace_remaining) is not None:
            await _until(permit.gate, lambda: permit.check().reason != "stale", grace)


async def _until(gate: Gate, condition: Callable[[], bool], timeout: float) -> None:
    """Returns once `condition` has held, or after `timeout`."""
    loop = asyncio.get_running_loop()
    watcher = _watchers.get((loop, gate)) or _Watcher(loop, gate)
    met = watcher.add(condition)
    try:
        # Looked at once the watcher is listening, so that no change falls in between.
        if not condition():
            await asyncio.wait([met], timeout=None if timeout == math.inf else timeout)
    finally:
        watcher.remove(met)


class _Watcher:
    def __init__(self, loop: asyncio.AbstractEventLoop, gate: Gate) -> None:
        self._loop = loop
        self._gate = gate
        self._wakeups = gate.wakeups()
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        loop.add_reader(self._wakeups.fileno(), self._on_wakeup)
        _watchers[loop, gate] = self

    def add(self, condition: Callable[[], bool]) -> asyncio.Future[None]:
        met: asyncio.Future[None] = self._loop.create_future()
        self._waiters[met] = condition
        return met

    def remove(self, met: asyncio.Future[None]) -> None:
        del self._waiters[met]
        if not self._waiters:
            del _watchers[self._loop, self._gate]
            self._loop.remove_reader(self._wakeups.fileno())

    def _on_wakeup(self) -> None:
        self._wakeups.clear()
        for met, condition in self._waiters.items():
            if not met.done() and condition():
                met.set_result(None)


_watchers: dict[tuple[asyncio.AbstractEventLoop, Gate], _Watcher] = {}
