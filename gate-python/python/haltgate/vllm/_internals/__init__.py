"""Every use of vLLM's private names. Importing this checks that they are as expected.

vLLM offers no public interface for any of it, and changes it often. To support a new release, read
these files beside its source, add it to `expected.WINDOW`, put what differs in `versions`, and run
`make test-engines VLLM=...`.
"""

from haltgate.vllm._internals import expected

expected.check_version()
try:
    from haltgate.vllm._internals import checkpoints, front_end, hooks, scheduler
except ImportError as error:
    raise expected.unexpected(error) from error

hooks.check()

__all__ = ["checkpoints", "front_end", "scheduler"]
