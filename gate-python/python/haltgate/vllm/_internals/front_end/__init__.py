"""The process that takes requests: an API server, or a program that has an `LLM`."""

from haltgate.vllm._internals.front_end import checkpoints, hooks, requests, startup

__all__ = ["checkpoints", "hooks", "requests", "startup"]
