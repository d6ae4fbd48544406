"""The front end's side: stamps each request with its call, and hands refusals back to that call."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from vllm.v1.engine import async_llm
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from haltgate._errors import SetupError
from haltgate.vllm._calls import Call, Stamp, current_call
from haltgate.vllm._internals import caches, channel, responses
from haltgate.vllm._internals.expected import require
from haltgate.vllm._setups import UNGATED_ENGINE

_assign_request_id = InputProcessor.assign_request_id
_process_outputs = OutputProcessor.process_outputs


async def gate_server(app: Any) -> list[str]:
    """Hooks an API server, if all of its engines are gated. Returns the base model's names."""
    require(app.state, "args", "engine_client")
    args, client = app.state.args, app.state.engine_client
    if args.api_key or os.environ.get("VLLM_API_KEY"):
        raise SetupError(
            "remove `--api-key` and VLLM_API_KEY: clients present grants' keys instead"
        )
    require(client, "engine_core", "renderer")
    require(client.engine_core, "call_utility_all_async", "client_index")
    with _as_ungated():
        await client.engine_core.call_utility_all_async(channel.HANDSHAKE)
    hook()
    caches.separate_media(client.renderer)
    if serving := _behind(app, "/inference/v1/generate", "serving_tokens"):
        caches.separate_named_media(serving)
    if serving := _behind(app, "/v1/responses", "openai_serving_responses"):
        responses.gate(serving)
    return list(args.served_model_name or [args.model])


def gate_offline(llm: Any) -> None:
    """Hooks an `LLM`, if its engine is gated."""
    client = llm.llm_engine.engine_core
    with _as_ungated():
        if hasattr(client, "call_utility"):
            client.call_utility(channel.HANDSHAKE)
        else:
            getattr(client.engine_core, channel.HANDSHAKE)()
    hook()
    caches.separate_media(llm.llm_engine.renderer)


def hook() -> None:
    """Changes nothing for a request that is outside any call and that no scheduler refuses."""
    InputProcessor.assign_request_id = staticmethod(_stamp_and_assign)
    OutputProcessor.process_outputs = _process_with_refusals
    async_llm.RequestOutputCollector = _Collector


def name_of(app: Any) -> str:
    """Tells apart the API servers that share a port."""
    return f"api-{app.state.engine_client.engine_core.client_index}"


async def read_engine_gates(app: Any) -> dict[str, str]:
    """The metrics of each engine's gate. An engine answers between its steps."""
    texts = await app.state.engine_client.engine_core.call_utility_all_async(channel.METRICS)
    return {f"engine-{index}": text for index, text in enumerate(texts)}


def _behind(app: Any, path: str, name: str) -> Any:
    """The object that serves a route, or None if the server does not have it."""
    if not any(getattr(route, "path", "") == path for route in app.routes):
        return None
    require(app.state, name)
    return getattr(app.state, name)


@contextlib.contextmanager
def _as_ungated() -> Iterator[None]:
    """Only a gated engine answers the handshake."""
    try:
        yield
    except Exception as error:
        raise SetupError(UNGATED_ENGINE) from error


def _stamp_and_assign(request: Any) -> None:
    headers = dict(request.trace_headers or {})
    headers.pop(channel.STAMP, None)
    if (call := current_call.get()) is not None:
        headers[channel.STAMP] = _stamp_for(request, call).encode()
        caches.salt_request(request, call.salt)
    request.trace_headers = headers or None
    _assign_request_id(request)


def _stamp_for(request: Any, call: Call) -> Stamp:
    params, tokens = request.sampling_params, request.prompt_token_ids
    if params is None:
        return call.stamp(1)
    if tokens is not None and _is_like_a_beam(params):
        return call.stamp_beam(tokens)
    return call.stamp(params.n)


def _is_like_a_beam(params: Any) -> bool:
    ranks_tokens = params.logprobs or params.logprob_token_ids
    return bool(ranks_tokens) and params.max_tokens == params.n == 1 and not params.detokenize


@functools.wraps(_process_outputs)
def _process_with_refusals(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Does for our errors what vLLM leaves undone, since its own come before any work."""
    errors = {}
    for output in outputs:
        if output.error is None or output.error.code != channel.ERROR_CODE:
            continue
        if (state := processor.request_states.get(output.request_id)) is None:
            continue
        if state.queue is not None:
            processor.lora_states.request_finished(output.request_id, state.lora_name)
        else:
            # Offline, where this runs within the call, and where vLLM would drop the error.
            errors[state.external_req_id] = output.error
            if (call := current_call.get()) is not None:
                call.refuse(_reason(output.error.message) or "internal")
    processed = _process_outputs(processor, outputs, *args, **kwargs)
    for result in processed.request_outputs if errors else ():
        # Only a pooling result has the field, and it has no finish reason to show a failure.
        if result.request_id in errors and hasattr(result, "error"):
            result.error = errors[result.request_id]
    return processed


def _reason(message: str) -> str | None:
    return message.removeprefix(channel.REFUSED) if message.startswith(channel.REFUSED) else None


class _Collector(RequestOutputCollector):
    """Hands the scheduler's refusal to the call, once the tokens paid for have been taken."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._call = current_call.get()
        self._refusal: Exception | None = None

    def put(self, output: Any) -> None:
        if isinstance(output, Exception) and _reason(str(output)):
            # vLLM would let an error overwrite an output that has yet to be read.
            self._refusal = output
            self.ready.set()
        else:
            super().put(output)

    async def get(self) -> Any:
        while self.output is None:
            if self._refusal is not None:
                if self._call is not None:
                    self._call.refuse(_reason(str(self._refusal)) or "internal")
                raise self._refusal
            await self.ready.wait()
        return await super().get()
