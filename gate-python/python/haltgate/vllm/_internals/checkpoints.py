"""Keeps gates out of a process checkpoint, whose every restore would share their leases and slices.

An engine closes its gate once it has drained. Each API server then closes its own and tells the
engine, and the checkpoint is reported as prepared only when all of them have.
"""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.engine import CheckpointState
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from haltgate._native import Gate
from haltgate.asgi._middleware import CONNECT_TIMEOUT_S
from haltgate.vllm._internals import channel
from haltgate.vllm._internals.expected import require

#: How soon an API server hears of a checkpoint that another was asked for.
POLL_S = 0.5

_log = logging.getLogger("vllm.haltgate")


# The engine's process

require(EngineCore, "_finish_pause")
require(EngineCoreProc, "checkpoint_restore")
_finish_pause = EngineCore._finish_pause
_checkpoint_restore = EngineCoreProc.checkpoint_restore
#: For each engine that is prepared, the API servers that have closed their gates.
_closed_servers: WeakKeyDictionary[EngineCore, set[int]] = WeakKeyDictionary()


def hook_engine() -> None:
    EngineCore._finish_pause = _finish_pause_and_close
    EngineCoreProc.checkpoint_restore = _connect_and_restore
    setattr(EngineCore, channel.CHECKPOINT, _count_closed)


@functools.wraps(_finish_pause)
def _finish_pause_and_close(engine: EngineCore, *args: Any, **kwargs: Any) -> None:
    # This thread also answers for the state, so nobody sees it before the gate is closed.
    _finish_pause(engine, *args, **kwargs)
    if engine._checkpoint_state == CheckpointState.PREPARED and hasattr(engine.scheduler, "gate"):
        engine.scheduler.gate.close()
        _closed_servers.setdefault(engine, set())


@functools.wraps(_checkpoint_restore)
def _connect_and_restore(engine: EngineCoreProc) -> None:
    if engine in _closed_servers:
        # First, so that the engine stays prepared if this fails, and can be asked again.
        engine.scheduler.replace_gate(Gate.connect(timeout=CONNECT_TIMEOUT_S))
        del _closed_servers[engine]
    _checkpoint_restore(engine)


def _count_closed(engine: EngineCore, server: int, is_closed: bool) -> int | None:
    """How many API servers have closed their gates, or None unless the engine is prepared."""
    if (closed := _closed_servers.get(engine)) is None:
        return None
    if is_closed:
        closed.add(server)
    return len(closed)


# An API server's process


class Follower:
    """Closes an API server's gate while its engines are prepared, and has a new one connected."""

    def __init__(
        self,
        app: Any,
        close: Callable[[], Awaitable[None]],
        connect: Callable[[], Awaitable[None]],
    ) -> None:
        client = app.state.engine_client
        require(client, "checkpoint_state")
        require(client.engine_core, "client_index", "client_count")
        self._engines = client.engine_core
        self._close, self._connect = close, connect
        self._is_closed = False
        self._lock = asyncio.Lock()
        self._vllms_state = client.checkpoint_state
        client.checkpoint_state = self._state
        self._is_possible = client.model_config.enable_sleep_mode

    async def run(self) -> None:
        while self._is_possible:
            try:
                await self._catch_up()
            except Exception as error:
                _log.warning("cannot follow the engine's checkpoint, and will retry: %r", error)
            await asyncio.sleep(POLL_S)

    async def _state(self) -> tuple[CheckpointState, str | None]:
        """Every route for checkpoints answers with this."""
        state, error = await self._vllms_state()
        all_closed = await self._catch_up()
        if state == CheckpointState.PREPARED and not all_closed:
            state = CheckpointState.PREPARING
        return state, error

    async def _catch_up(self) -> bool:
        """Returns whether every gate of the server is closed."""
        async with self._lock:
            closed = await self._count_closed()
            if closed is None and self._is_closed:
                await self._connect()
                self._is_closed = False
            elif closed is not None and not self._is_closed:
                await self._close()
                self._is_closed = True
                closed = await self._count_closed()
            return bool(closed == self._engines.client_count)

    async def _count_closed(self) -> int | None:
        counts: list[int | None] = await self._engines.call_utility_all_async(
            channel.CHECKPOINT, self._engines.client_index, self._is_closed
        )
        prepared = [count for count in counts if count is not None]
        return min(prepared) if len(prepared) == len(counts) else None
