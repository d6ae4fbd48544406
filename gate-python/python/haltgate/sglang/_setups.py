"""The ways to run SGLang that cannot be gated soundly, each with the reason that it is refused."""

import os
from collections.abc import Iterator
from typing import Any

from haltgate._errors import SetupError
from haltgate._kit.salts import SHARE_VARIABLE, are_shared
from haltgate._native import has_observer_token

_BYPASSES = "its requests do not pass the middleware"
_ONE_LEADER = "one rank must see every request and its output. Gate several servers behind a router"
_RUNS_TOOLS = "the server would start tools with no check"


def check(args: Any) -> None:
    for setting, is_set, why in _settings(args):
        if is_set:
            raise SetupError(f"cannot gate SGLang with {setting}, since {why}")


def _settings(args: Any) -> Iterator[tuple[str, object, str]]:
    is_rust = os.environ.get("SGLANG_RUST_SERVER", "0").strip().lower() not in (
        "0",
        "false",
        "no",
        "n",
        "",
    )
    yield "SGLANG_RUST_SERVER", is_rust, _BYPASSES
    yield "--grpc-port", args.grpc_port or args.grpc_mode, _BYPASSES
    yield "--sidecar", args.sidecar, _BYPASSES
    yield "--encoder-only or --language-only", args.encoder_only or args.language_only, _BYPASSES
    yield "--use-ray", args.use_ray, "Ray starts schedulers that have no gate"
    yield "--tokenizer-worker-num", args.tokenizer_worker_num > 1, "those workers have no gate"
    yield "--dp-size", args.dp_size > 1 or (args.attn_dp_size or 1) > 1, _ONE_LEADER
    yield "--pp-size", args.pp_size > 1, _ONE_LEADER
    yield "--disaggregation-mode", args.disaggregation_mode != "null", _ONE_LEADER
    yield "--elastic-ep-backend", args.elastic_ep_backend, _ONE_LEADER
    yield "--dllm-algorithm", args.dllm_algorithm, "a diffusion model rewrites its tokens"
    yield "--enable-hisparse", args.enable_hisparse, "a staged request cannot be paused"
    yield "--tool-server", args.tool_server, _RUNS_TOOLS
    yield "EXA_API_KEY", os.environ.get("EXA_API_KEY"), _RUNS_TOOLS
    yield (
        "--api-key or --admin-api-key",
        (args.api_key or args.admin_api_key) and not has_observer_token(),
        "clients present grants' keys. Use HALTGATE_ADMIN_KEY for other routes",
    )
    yield (
        "--checkpoint-prepare-on-startup",
        args.checkpoint_prepare_on_startup,
        "clones would share their loans",
    )
    is_ngram = str(args.speculative_algorithm).upper() == "NGRAM"
    yield (
        "NGRAM speculation",
        not are_shared() and is_ngram,
        f"it drafts from every tree's responses. Set {SHARE_VARIABLE}=1 to allow that",
    )
