"""The ways to run vLLM that cannot be gated soundly, each with the reason that it is refused."""

import logging
import os
import pkgutil
import sys
from argparse import Namespace
from typing import Any

from haltgate._errors import SetupError
from haltgate._kit.salts import SHARE_VARIABLE, are_shared

MIDDLEWARE_FLAG = "`--middleware haltgate.vllm.Middleware`"
UNGATED_ENGINE = "the engine is not gated: add `--scheduler-cls haltgate.vllm.Scheduler`"

_log = logging.getLogger("vllm.haltgate")


def check_command(args: Namespace, middleware: type) -> None:
    """Refuses a command line that asks for gating, where requests would not meet `middleware`."""
    command = _command_of(args)
    is_server = hasattr(args, "middleware") and command != "vllm launch"
    has_middleware = any(_is_path_of(each, middleware) for each in getattr(args, "middleware", ()))
    if not has_middleware and not str(getattr(args, "scheduler_cls", "")).startswith("haltgate."):
        if is_server and has_token():
            _log.warning(
                "A Haltgate token is set, but this server is NOT gated: it has neither flag."
            )
        return
    _check_executor(getattr(args, "distributed_executor_backend", None))
    if is_server:
        _check_server(args, has_middleware)
    # A user's own program can use `gated`, and `preload` runs no request.
    elif command not in (None, "vllm preload"):
        raise SetupError(
            f"cannot gate `{command}`, which admits no request by a grant's key: "
            "use `vllm serve`, or `haltgate.vllm.gated` in a program"
        )


def check_engine(config: Any) -> None:
    """Refuses an engine's configuration, whether or not a command line made it."""
    _check_front_end()
    _check_executor(config.parallel_config.distributed_executor_backend)
    if config.model_config.is_diffusion or config.diffusion_config is not None:
        raise SetupError("cannot gate a diffusion model, which needs a scheduler of its own")
    if not are_shared() and _drafts_from_other_requests(config.speculative_config):
        raise SetupError(
            "cannot keep trees apart under suffix decoding, which drafts from every grant's "
            "responses, so that its speed gives them away. Set "
            f"`suffix_decoding_max_cached_requests` to 0, or {SHARE_VARIABLE}=1"
        )


def pass_settings_to_ray() -> None:
    """Ray starts each data-parallel engine with only the variables that are listed."""
    variable = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
    ours = {name for name in os.environ if name.startswith("HALTGATE_")} - {"HALTGATE_ADMIN_KEY"}
    listed = set(os.environ.get(variable, "").split(",")) - {""}
    os.environ[variable] = ",".join(sorted(listed | ours))


def has_token() -> bool:
    return bool(os.environ.get("HALTGATE_TOKEN") or os.environ.get("HALTGATE_TOKEN_FILE"))


def _command_of(args: Namespace) -> str | None:
    """Which of vLLM's own commands is running, if any is."""
    if subcommand := getattr(args, "subparser", None):
        return f"vllm {subcommand}"
    module: str = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return f"python -m {module}" if module.startswith("vllm.") else None


def _check_server(args: Namespace, has_middleware: bool) -> None:
    if getattr(args, "grpc", False):
        raise SetupError("cannot gate `--grpc`, whose requests do not pass the middleware")
    _check_front_end()
    # A headless engine is served by the API server of another node.
    is_headless = getattr(args, "headless", False) or getattr(args, "api_server_count", None) == 0
    if not has_middleware and not is_headless:
        raise SetupError(f"only the scheduler is gated: add {MIDDLEWARE_FLAG}")


def _check_executor(backend: str | type | None) -> None:
    if _has_a_scheduler_per_rank(backend):
        raise SetupError(
            "cannot gate `external_launcher`: each rank has a scheduler of its own, so their gates "
            "would hear of a stop at different steps, and each would charge every token. "
            "Use `--distributed-executor-backend mp`"
        )


def _check_front_end() -> None:
    # vLLM sets this itself when it picks that front end, before it starts an engine.
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip().lower() not in ("0", "auto"):
        raise SetupError(
            "cannot gate vLLM's Rust front end, which runs no middleware: "
            "set VLLM_USE_RUST_FRONTEND=0, and leave out `--grpc-port`"
        )


def _is_path_of(path: str, middleware: type) -> bool:
    try:
        named = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        # vLLM reports it.
        return False
    return isinstance(named, type) and issubclass(named, middleware)


def _has_a_scheduler_per_rank(backend: str | type | None) -> bool:
    """An executor can be given by its short name, its class, or its class's path."""
    if isinstance(backend, str) and "." in backend:
        backend = pkgutil.resolve_name(backend)
    if isinstance(backend, type):
        return any(each.__name__ == "ExecutorWithExternalLauncher" for each in backend.__mro__)
    return backend == "external_launcher"


def _drafts_from_other_requests(speculation: Any) -> bool:
    return bool(
        speculation is not None
        and speculation.method == "suffix"
        and speculation.suffix_decoding_max_cached_requests
        and speculation.suffix_decoding_corpus_tokens
    )
