"""Starts the server, with the middleware in front and a gated scheduler in each rank."""

import functools
import multiprocessing
import os
import types

import requests

from haltgate.sglang import _setups
from haltgate.sglang._internals import SGLANG
from haltgate.sglang._middleware import Middleware, WarmUp

try:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.entrypoints import http_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    from haltgate.sglang._internals import front_end, scheduler
except ImportError as error:
    raise SGLANG.unexpected(error) from error


def launch(arguments: list[str]) -> None:
    # First, so that no plugin replaces a hook.
    load_plugins()
    server_args = prepare_server_args(arguments)
    server_args.resolve_once()
    args = resolving_view(server_args)
    _setups.check(args)
    scheduler.check()
    front_end.hook()

    warm_up, (ours, theirs) = WarmUp(), multiprocessing.Pipe()
    _let_warm_up(warm_up)
    http_server.app.add_middleware(Middleware, args.served_model_name, ours, warm_up)
    try:
        http_server.launch_server(
            server_args,
            run_scheduler_process_func=functools.partial(scheduler.run, theirs),
            launch_callback=warm_up.end,
        )
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _let_warm_up(warm_up: WarmUp) -> None:
    SGLANG.require(http_server, "requests")

    def call(method: str, url: str, **options: object) -> requests.Response:
        options["headers"] = {WarmUp.HEADER: warm_up.secret}
        return requests.request(method, url, **options)

    own = {method: functools.partial(call, method) for method in ("get", "post")}
    http_server.requests = types.SimpleNamespace(**vars(requests) | own)
