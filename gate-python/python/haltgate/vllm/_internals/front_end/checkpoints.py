"""An API server's part in a process checkpoint. `engine_core.checkpoints` has the protocol."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.v1.engine import CheckpointState

from haltgate.vllm._internals.shared import channel
from haltgate.vllm._internals.shared.expected import require

#: How soon an API server hears of a checkpoint that another was asked for.
POLL_S = 0.5

_log = logging.getLogger("vllm.haltgate")


class CheckpointWatcher:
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
        self._stock_state = client.checkpoint_state
        client.checkpoint_state = self._state
        self._can_checkpoint = client.model_config.enable_sleep_mode

    async def run(self) -> None:
        while self._can_checkpoint:
            try:
                await self._sync_gate()
            except Exception as error:
                _log.warning("cannot follow the engine's checkpoint, and will retry: %r", error)
            await asyncio.sleep(POLL_S)

    async def _state(self) -> tuple[CheckpointState, str | None]:
        """Every route for checkpoints answers with this."""
        state, error = await self._stock_state()
        all_closed = await self._sync_gate()
        if state == CheckpointState.PREPARED and not all_closed:
            state = CheckpointState.PREPARING
        return state, error

    async def _sync_gate(self) -> bool:
        """Closes or connects this gate, as the engines have. Returns whether all are closed."""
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
