"""Refuses a tool's result that is unfinished work, which would run after its claim."""

import asyncio
import concurrent.futures
import inspect
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager

_FUTURES = (asyncio.Future, concurrent.futures.Future)
_LAZY = (Iterator, AsyncIterator, AbstractContextManager, AbstractAsyncContextManager)
# Context managers that have nothing left to start, though they have no `close`.
_STARTED = (os.PathLike, subprocess.Popen, tempfile.TemporaryDirectory, memoryview)


class StillRunning(TypeError):
    """The work that a tool returned had begun, so its outcome is not known."""


def refuse_unfinished(tool: str, result: object) -> None:
    """Raises `TypeError` if `result` is work still to be done, and stops that work."""
    if not _is_unfinished(result):
        return
    problem = (
        f"{tool} returned a {type(result).__name__} object, whose work could start after a stop. "
        "Finish the work before returning, or guard the function that does it: an async one with "
        "an AsyncClient, beneath any plain decorator"
    )
    if isinstance(result, _FUTURES) and not (result.cancel() or result.done()):
        raise StillRunning(problem)
    if isinstance(result, Coroutine | Generator):
        result.close()
    raise TypeError(problem)


def _is_unfinished(result: object) -> bool:
    if inspect.isawaitable(result) or isinstance(result, _FUTURES):
        return True
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        return True
    # What can be closed is open already, as a file, a cursor or an HTTP response is.
    is_open = hasattr(result, "close") or hasattr(result, "aclose")
    return isinstance(result, _LAZY) and not (is_open or isinstance(result, _STARTED))
