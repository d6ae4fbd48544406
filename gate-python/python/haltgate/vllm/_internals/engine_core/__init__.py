"""The engine core's process, which has the scheduler and a gate of its own."""

from haltgate.vllm._internals.engine_core import hooks, scheduler

__all__ = ["hooks", "scheduler"]
