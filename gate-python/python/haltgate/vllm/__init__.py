"""Gates vLLM, with no fork of it.

    vllm serve MODEL --middleware haltgate.vllm.Middleware --scheduler-cls haltgate.vllm.Scheduler

`_internals` alone touches vLLM. It is imported on first use, which is when vLLM's version and
hooks are checked, so installing this package does nothing to a vLLM that does not ask for it.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from haltgate._errors import Denied, SetupError
from haltgate._native import Gate, Permit
from haltgate.asgi._middleware import CONNECT_TIMEOUT_S
from haltgate.vllm._calls import Call, making
from haltgate.vllm._middleware import Middleware

__all__ = ["Middleware", "Scheduler", "gated"]


def Scheduler(*args: Any, **kwargs: Any) -> Any:
    """For `--scheduler-cls`: a gated form of the scheduler that vLLM would have picked."""
    from haltgate.vllm import _internals

    # Connected here, in the engine's own process, since vLLM may fork to start it.
    return _internals.gated_scheduler(Gate.connect(timeout=CONNECT_TIMEOUT_S), *args, **kwargs)


@contextlib.contextmanager
def gated(llm: Any, permit: Permit) -> Iterator[None]:
    """Runs the block's calls on `llm`, an `LLM(scheduler_cls="haltgate.vllm.Scheduler")`, under
    the grant of `permit`.

    A stopped sequence keeps the tokens that were allowed, with the finish reason "error", and the
    end of the block then raises `Denied`.
    """
    from haltgate.vllm import _internals

    call = Call(permit)
    with _internals.offline(llm, call), making(call):
        yield
    if call.refusal is not None:
        raise Denied(call.refusal)


def install_plugin() -> None:
    """Run by vLLM in each of its processes, to stop a server that lacks the middleware.

    Nothing else depends on it, since `VLLM_PLUGINS` can turn it off.
    """
    if os.environ.get("HALTGATE_TOKEN") or os.environ.get("HALTGATE_TOKEN_FILE"):
        # A server that does ask for gating meets this error again.
        with contextlib.suppress(SetupError):
            from haltgate.vllm import _internals

            _internals.require_middleware(Middleware)
