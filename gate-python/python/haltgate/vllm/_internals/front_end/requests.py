"""Stamps each request with its call, and hands refusals back to that call."""

import functools
from typing import Any

from vllm.v1.engine import async_llm
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from haltgate._kit.calls import Call, current_call
from haltgate._kit.stamps import Stamp
from haltgate.vllm._internals.front_end import caches
from haltgate.vllm._internals.shared import channel

_assign_request_id = InputProcessor.assign_request_id
_process_outputs = OutputProcessor.process_outputs


def hook() -> None:
    """Changes nothing for a request that is outside any call and that no scheduler refuses."""
    InputProcessor.assign_request_id = staticmethod(_stamp_and_assign)
    OutputProcessor.process_outputs = _process_with_refusals
    async_llm.RequestOutputCollector = _Collector


def _stamp_and_assign(request: Any) -> None:
    headers = dict(request.trace_headers or {})
    headers.pop(channel.STAMP, None)
    if (call := current_call.get()) is not None:
        call.name(request.request_id, request.lora_request and request.lora_request.lora_name)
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
        if output.error is None or not channel.is_ours(output.error.code):
            continue
        if (state := processor.request_states.get(output.request_id)) is None:
            continue
        reason = channel.reason_in(output.error.code)
        if state.queue is not None:
            if reason is not None and isinstance(state.queue, _Collector):
                state.queue.expect_refusal(reason, channel.reset_in(output.error.message))
            processor.lora_states.request_finished(output.request_id, state.lora_name)
        else:
            # Offline, where this runs within the call, and where vLLM would drop the error.
            errors[state.external_req_id] = output.error
            if (call := current_call.get()) is not None:
                call.refuse(reason or "internal")
    processed = _process_outputs(processor, outputs, *args, **kwargs)
    for result in processed.request_outputs if errors else ():
        # Only a pooling result has the field, and it has no finish reason to show a failure.
        if result.request_id in errors and hasattr(result, "error"):
            result.error = errors[result.request_id]
    return processed


class _Collector(RequestOutputCollector):
    """Hands the scheduler's refusal to the call, once the tokens paid for have been taken."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._call = current_call.get()
        self._reason: str | None = None
        self._resets_at: int | None = None
        self._refusal: Exception | None = None

    def expect_refusal(self, reason: str, resets_at: int | None) -> None:
        """vLLM is about to `put` it, as an exception that has lost the error's code."""
        self._reason, self._resets_at = reason, resets_at
        # Only now, so that no token pays for an override.
        self.put = self._put_refusal

    def _put_refusal(self, output: Any) -> None:
        if isinstance(output, Exception):
            # vLLM would let an error overwrite an output that has yet to be read.
            self._refusal = output
            self.ready.set()
        else:
            super().put(output)

    async def get(self) -> Any:
        while self.output is None:
            if self._refusal is not None:
                if self._call is not None:
                    self._call.refuse(self._reason or "internal", self._resets_at)
                raise self._refusal
            await self.ready.wait()
        return self.get_nowait()
