"""Keeps gates out of a process checkpoint, whose every restore would share their leases and slices.

An engine closes its gate once it has drained. Each API server then closes its own and tells the
engine, and the checkpoint is reported as prepared only when all of them have.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.engine import CheckpointState
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from haltgate._connect import connect_gate
from haltgate.vllm._internals.shared import channel
from haltgate.vllm._internals.shared.expected import require

require(EngineCore, "_finish_pause")
require(EngineCoreProc, "checkpoint_restore")
_finish_pause = EngineCore._finish_pause
_checkpoint_restore = EngineCoreProc.checkpoint_restore
#: For each engine that is prepared, the API servers that have closed their gates.
_closed_servers: WeakKeyDictionary[EngineCore, set[int]] = WeakKeyDictionary()


def hook() -> None:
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
        engine.scheduler.replace_gate(connect_gate())
        del _closed_servers[engine]
    _checkpoint_restore(engine)


def _count_closed(engine: EngineCore, server: int, is_closed: bool) -> int | None:
    """How many API servers have closed their gates, or None unless the engine is prepared."""
    if (closed := _closed_servers.get(engine)) is None:
        return None
    if is_closed:
        closed.add(server)
    return len(closed)
