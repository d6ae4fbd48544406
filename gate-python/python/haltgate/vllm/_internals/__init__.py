"""Every use of vLLM's private names. Importing this checks that they are as expected.

`front_end` runs where requests are taken: in an API server, or in a program that has an `LLM`.
`engine_core` runs beside the scheduler. Both use `shared`, and neither imports the other.

vLLM offers no public interface for any of it, and changes it often. To support a new release, read
these files beside its source, add it to `shared.expected.WINDOW`, put what differs in
`shared.versions`, and run `make test-engines VLLM=...`.
"""

from haltgate.vllm._internals.shared import expected

expected.check_version()
try:
    from haltgate.vllm._internals import engine_core, front_end
except ImportError as error:
    raise expected.unexpected(error) from error

engine_core.hooks.check()
front_end.hooks.check()

__all__ = ["engine_core", "front_end"]
