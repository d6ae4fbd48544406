"""Fetches no media for a key that is out of scope or of budget."""

from collections.abc import Collection
from typing import Any

from vllm.multimodal.media.connector import MediaConnector

from haltgate._kit.calls import current_call
from haltgate.vllm._internals.shared.expected import require

require(MediaConnector, "load_from_url", "load_from_url_async")

_load, _load_async = MediaConnector.load_from_url, MediaConnector.load_from_url_async


def hook(adapters: Collection[str]) -> None:
    """vLLM fetches before it picks an adapter, so a grant that covers any of them will do."""

    def pay_and_load(*args: Any, **kwargs: Any) -> Any:
        if (call := current_call.get()) is not None:
            call.pay_for_media_in_a_thread(adapters)
        return _load(*args, **kwargs)

    async def pay_and_load_async(*args: Any, **kwargs: Any) -> Any:
        if (call := current_call.get()) is not None:
            await call.pay_for_media(adapters)
        return await _load_async(*args, **kwargs)

    MediaConnector.load_from_url = pay_and_load
    MediaConnector.load_from_url_async = pay_and_load_async
