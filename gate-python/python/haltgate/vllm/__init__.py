"""Gates vLLM, with no fork of it.

    vllm serve MODEL --middleware haltgate.vllm.Middleware --scheduler-cls haltgate.vllm.Scheduler

`_internals` has every use of vLLM's private names. It is imported on first use, which is when
vLLM's version and hooks are checked, so a vLLM that does not ask for gating runs as it would alone.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from haltgate._connect import connect_gate
from haltgate._errors import Denied, SetupError
from haltgate._kit.calls import Call, in_call
from haltgate._native import Permit
from haltgate.vllm import _setups
from haltgate.vllm._middleware import Middleware

__all__ = ["Middleware", "Scheduler", "gated"]


def Scheduler(*args: Any, **kwargs: Any) -> Any:
    """For `--scheduler-cls`: a gated form of the scheduler that vLLM would have picked."""
    from haltgate.vllm import _internals

    # Connected here, in the engine's own process, since vLLM may fork to start it.
    return _internals.engine_core.scheduler.gated(connect_gate(), *args, **kwargs)


@contextlib.contextmanager
def gated(llm: Any, permit: Permit) -> Iterator[None]:
    """Runs the block's calls on `llm`, an `LLM(scheduler_cls="haltgate.vllm.Scheduler")`, under
    the grant of `permit`.

    A stopped sequence keeps the tokens that were allowed, with the finish reason "error", and the
    end of the block then raises `Denied`.
    """
    from haltgate.vllm import _internals

    _internals.front_end.startup.gate_offline(llm)
    call = Call(permit)
    try:
        with in_call(call):
            yield
    except Exception as error:
        # Beam search and scoring trip over a sequence that was stopped.
        if call.refusal is None:
            raise
        raise Denied(call.refusal) from error
    if call.refusal is not None:
        raise Denied(call.refusal)


def install_plugin() -> None:
    """Run by vLLM in each of its processes, so that a set-up that cannot be gated fails to start.

    No verdict depends on it, since `VLLM_PLUGINS` can turn it off.
    """
    # Loaded wherever a command line is read, and too slow to import anywhere else.
    if arguments := sys.modules.get("vllm.engine.arg_utils"):
        _check_command_lines(arguments.EngineArgs)
    if _setups.has_token():
        _setups.pass_settings_to_ray()
        # A server that does ask for gating meets this error again.
        with contextlib.suppress(SetupError):
            from haltgate.vllm import _internals

            _internals.front_end.requests.hook()


def _check_command_lines(engine_args: Any) -> None:
    """Every command of vLLM's calls `from_cli_args` before it starts an engine."""
    from_cli_args = engine_args.from_cli_args.__func__

    def check_and_read(cls: type, args: Any) -> Any:
        _setups.check_command(args, Middleware)
        return from_cli_args(cls, args)

    engine_args.from_cli_args = classmethod(check_and_read)
