"""Checks that the engines behind a front end are gated, and only then hooks it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from haltgate._errors import SetupError
from haltgate._native import has_observer_token
from haltgate.vllm._internals.front_end import caches, media, requests, responses
from haltgate.vllm._internals.shared import channel
from haltgate.vllm._internals.shared.expected import require
from haltgate.vllm._setups import UNGATED_ENGINE


async def gate_server(app: Any) -> list[str]:
    """Hooks an API server, if all of its engines are gated. Returns the base model's names."""
    require(app.state, "args", "engine_client")
    args, client = app.state.args, app.state.engine_client
    # An observer turns nobody away, so the server may keep its own check.
    if (args.api_key or os.environ.get("VLLM_API_KEY")) and not has_observer_token():
        raise SetupError(
            "remove `--api-key` and VLLM_API_KEY: clients present grants' keys instead"
        )
    require(client, "engine_core", "renderer")
    require(client.engine_core, "call_utility_all_async", "client_index")
    with _requiring_a_gated_engine():
        await client.engine_core.call_utility_all_async(channel.HANDSHAKE)
    requests.hook()
    caches.separate_media(client.renderer)
    require(app.state, "openai_serving_models")
    media.hook(app.state.openai_serving_models.lora_requests)
    if serving := _handler_of(app, "/inference/v1/generate", "serving_tokens"):
        caches.separate_named_media(serving)
    if serving := _handler_of(app, "/v1/responses", "openai_serving_responses"):
        responses.gate(serving)
    return list(args.served_model_name or [args.model])


def gate_offline(llm: Any) -> None:
    """Hooks an `LLM`, if its engine is gated."""
    client = llm.llm_engine.engine_core
    with _requiring_a_gated_engine():
        if hasattr(client, "call_utility"):
            client.call_utility(channel.HANDSHAKE)
        else:
            getattr(client.engine_core, channel.HANDSHAKE)()
    requests.hook()
    caches.separate_media(llm.llm_engine.renderer)


def process_name(app: Any) -> str:
    """Tells apart the API servers that share a port."""
    return f"api-{app.state.engine_client.engine_core.client_index}"


async def read_engine_gates(app: Any) -> dict[str, str]:
    """The metrics of each engine's gate. An engine answers between its steps."""
    texts = await app.state.engine_client.engine_core.call_utility_all_async(channel.METRICS)
    return {f"engine-{index}": text for index, text in enumerate(texts)}


def _handler_of(app: Any, path: str, name: str) -> Any:
    """The object that serves a route, or None if the server does not have it."""
    if not any(getattr(route, "path", "") == path for route in app.routes):
        return None
    require(app.state, name)
    return getattr(app.state, name)


@contextlib.contextmanager
def _requiring_a_gated_engine() -> Iterator[None]:
    """Only a gated engine answers the handshake."""
    try:
        yield
    except Exception as error:
        raise SetupError(UNGATED_ENGINE) from error
