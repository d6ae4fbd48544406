"""Salts the keys of the caches for prompts and media, so that one tree cannot time another's."""

import contextvars
import functools
from typing import Any

from vllm.multimodal.media import connector
from vllm.multimodal.processing.inputs import ProcessorInputs

from haltgate._kit.calls import current_call
from haltgate._kit.salts import salted, salted_for_prompt
from haltgate.vllm._internals.shared.expected import require

require(ProcessorInputs, "get_mm_hashes")
require(connector, "global_thread_pool")
require(connector.MediaConnector, "_media_cache_path")

_get_mm_hashes = ProcessorInputs.get_mm_hashes
_media_cache_path = connector.MediaConnector._media_cache_path


def salt_request(request: Any, salt: str) -> None:
    """For the engine's caches of prefixes and of encoded media."""
    request.cache_salt = salted_for_prompt(salt, request.cache_salt)
    for feature in request.mm_features or ():
        feature.identifier = salted(salt, feature.identifier)


def separate_media(renderer: Any) -> None:
    """For the caches of downloaded and of processed media, which are read before any stamp."""
    require(renderer, "_executor", "_mm_executor")
    ProcessorInputs.get_mm_hashes = lambda *args, **kwargs: _salted_keys(
        _get_mm_hashes(*args, **kwargs)
    )
    connector.MediaConnector._media_cache_path = lambda self, url: _media_cache_path(
        self, salted(_current_salt(), url)
    )
    for pool in (renderer._executor, renderer._mm_executor, connector.global_thread_pool):
        pool.submit = functools.partial(_submit_in_context, pool)


def separate_named_media(serving: Any) -> None:
    """`/inference/v1/generate` lets a client name cached media by its key."""
    require(serving, "serve_tokens")
    serve_tokens = serving.serve_tokens

    async def serve_salted(request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.features is not None:
            request.features.mm_hashes = _salted_keys(request.features.mm_hashes)
        return await serve_tokens(request, *args, **kwargs)

    serving.serve_tokens = serve_salted


def _salted_keys(keys: dict[str, list[str]]) -> dict[str, list[str]]:
    return {kind: [salted(_current_salt(), key) for key in each] for kind, each in keys.items()}


def _current_salt() -> str:
    call = current_call.get()
    return "" if call is None else call.salt


def _submit_in_context(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's thread would not know which call it works for."""
    return type(pool).submit(pool, contextvars.copy_context().run, *args, **kwargs)
