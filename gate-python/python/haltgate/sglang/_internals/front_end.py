"""Stamps each request with its call, and hands refusals back to that call."""

from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.managers.utils import is_health_check_generate_req

from haltgate._errors import Denied
from haltgate._kit.calls import current_call
from haltgate._kit.salts import salted_for_prompt
from haltgate._kit.stores import GrantStore, separate_responses
from haltgate.sglang._internals import SGLANG
from haltgate.sglang._internals.channel import Admission, refusal_in
from haltgate.sglang._middleware import is_warming_up


def hook() -> None:
    SGLANG.require_hook(TokenizerManager, "generate_request", uses=["_health_check_rids"])
    SGLANG.require_hook(TokenizerManager, "_wait_one_response", uses=["_stream_one_response"])
    SGLANG.require_hook(TokenizerManager, "_stream_one_response", "obj")
    SGLANG.require_hook(TokenizerManager, "_create_tokenized_object", "obj")
    SGLANG.require_hook(TokenizerManager, "abort_request", "rid", "abort_all")
    SGLANG.require_hook(TokenizerManager, "_tokenize_one_request", "obj")
    tokenize, create = (
        TokenizerManager._tokenize_one_request,
        TokenizerManager._create_tokenized_object,
    )
    stream, init_responses = TokenizerManager._stream_one_response, OpenAIServingResponses.__init__

    abort = TokenizerManager.abort_request

    def create_stamped(manager: Any, *args: Any, **kwargs: Any) -> Any:
        message = _stamped(create(manager, *args, **kwargs))
        if (call := current_call.get()) is not None:
            manager.rid_to_state[message.rid].grant = call.grant
        return message

    def abort_own(manager: Any, rid: str = "", abort_all: bool = False) -> None:
        """A request that is refused for taking another's id would go on to abort that one."""
        call, state = current_call.get(), manager.rid_to_state.get(rid)
        if call is None or getattr(state, "grant", call.grant) == call.grant:
            abort(manager, rid, abort_all)

    async def pay_and_tokenize(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := current_call.get()) is not None and obj.contains_mm_input():
            try:
                await call.pay_for_media([obj.lora_path] if obj.lora_path else [])
            except Denied as denied:
                raise _quiet(denied.reason) from None
        return await tokenize(manager, obj, *args, **kwargs)

    def init_separated(serving: Any, *args: Any, **kwargs: Any) -> None:
        init_responses(serving, *args, **kwargs)
        SGLANG.require(serving, "response_store", "msg_store", "call_store", "background_tasks")
        separate_responses(serving)
        serving.call_store = GrantStore()

    TokenizerManager._tokenize_one_request = pay_and_tokenize
    TokenizerManager._create_tokenized_object = create_stamped
    TokenizerManager.abort_request = abort_own
    TokenizerManager._stream_one_response = lambda manager, obj, **others: _with_refusals(
        obj, stream(manager, obj, **others)
    )
    OpenAIServingResponses.__init__ = init_separated


def _stamped(message: Any) -> Any:
    """The copies that SGLang makes of it for `n` samples share its prompt."""
    call, params = current_call.get(), message.sampling_params
    if call is None:
        # SGLang refuses that kind of id from a client.
        admission = Admission(is_own=is_warming_up.get() or is_health_check_generate_req(message))
    elif (getattr(params, "beam_width", None) or 1) > 1:
        raise ValueError("Beam search is not served here, since its beams cannot be counted.")
    else:
        call.name(message.rid, message.lora_name)
        admission = Admission(call.stamp(params.n), call.salt)
        if hasattr(message, "cache_salt"):
            message.cache_salt = salted_for_prompt(call.salt, message.cache_salt)
    admission.attach_to(message)
    return message


async def _with_refusals(request: Any, outputs: AsyncIterator[Any]) -> AsyncIterator[Any]:
    async for output in outputs:
        about = output["meta_info"]
        if about.get("finish_reason") is None or not (
            refusal := refusal_in(about["finish_reason"])
        ):
            yield output
            continue
        if (
            refusal.reason == "exhausted"
            and getattr(request, "stream", False)
            and output.get("output_ids")
        ):
            yield output | {"meta_info": about | {"finish_reason": None}}
        if (call := current_call.get()) is not None:
            call.refuse(*refusal)
        raise _quiet(refusal.reason)


def _quiet(reason: str) -> ValueError:
    """The middleware answers the client. SGLang logs no traceback for this kind of error."""
    return ValueError(f"Haltgate refused this request ({reason})")
