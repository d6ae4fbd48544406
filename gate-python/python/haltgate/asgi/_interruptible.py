"""Ends a block early by cancelling the task that is in it, so that the block needs no task."""

import asyncio
import sys
from typing import Any


class Interruptible:
    """A `with` block that `interrupt` leaves quietly. Anyone else's cancellation goes on."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._interruptions = 0

    @property
    def is_running(self) -> bool:
        return self._task is not None

    def interrupt(self) -> None:
        """Call from outside the block. It does nothing once the block has been left."""
        if self._task is not None:
            self._interruptions += self._task.cancel()

    def __enter__(self) -> None:
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        interruptions, self._interruptions = self._interruptions, 0
        if task is None or not interruptions:
            return False
        others = 0
        # Python 3.10 does not count a task's cancellations.
        if sys.version_info >= (3, 11):
            others = min(task.uncancel() for _ in range(interruptions))
        return kind is asyncio.CancelledError and not others
