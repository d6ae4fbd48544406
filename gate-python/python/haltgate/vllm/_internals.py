"""Every use of vLLM's private names. Importing this checks that they are as expected.

vLLM offers no public interface for any of it, and changes it often: to support a new version,
read this file beside vLLM's source, run `make test-engines`, and add it to `TESTED`.
"""

import contextlib
import inspect
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import Any

from haltgate._errors import SetupError
from haltgate._native import Gate
from haltgate.vllm._calls import Call, Stamp, current_call
from haltgate.vllm._stores import GrantStore
from haltgate.vllm._warden import BRIEF, Warden

TESTED = ("0.35.0",)
#: The engine's loop also takes in new requests, so with all of its own held it rests only so long.
REST_S = 0.02

_STAMP = "haltgate"
_ERROR_CODE = "haltgate"
_REFUSED = "haltgate:"
_HANDSHAKE = "haltgate_is_gated"
_METRICS = "haltgate_metrics"
_MIDDLEWARE_FLAG = "`--middleware haltgate.vllm.Middleware`"
_UNSTAMPED = (
    f"Haltgate refused a request that no gate had admitted: serve with {_MIDDLEWARE_FLAG}, "
    "or offline use `haltgate.vllm.gated`"
)
_UNGATED = "the engine is not gated: add `--scheduler-cls haltgate.vllm.Scheduler`"

_log = logging.getLogger("vllm.haltgate")


def _unexpected(what: object) -> SetupError:
    found, tested = version("vllm"), ", ".join(TESTED)
    return SetupError(f"cannot gate vLLM {found}, since {what}. Tested versions: {tested}")


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise _unexpected(f"{getattr(owner, '__name__', type(owner))} has no `{name}`")


def _require_hook(owner: type, name: str, *parameters: str, uses: Iterable[str] = ()) -> None:
    """`owner.name` must begin with these parameters, and still use the names that we replace."""
    _require(owner, name)
    function = inspect.unwrap(getattr(owner, name))
    found = [each for each in inspect.signature(function).parameters if each != "self"]
    if found[: len(parameters)] != list(parameters):
        raise _unexpected(f"`{owner.__name__}.{name}` takes ({', '.join(found)})")
    for used in set(uses) - set(function.__code__.co_names):
        raise _unexpected(f"`{owner.__name__}.{name}` does not use `{used}`")


if version("vllm").partition("+")[0] not in TESTED and (
    os.environ.get("HALTGATE_ALLOW_UNTESTED_VLLM") != "1"
):
    raise _unexpected("it is untested, and HALTGATE_ALLOW_UNTESTED_VLLM is not 1")

try:
    import torch
    from vllm.outputs import RequestError
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, async_llm
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
    from vllm.v1.request import Request, RequestStatus
except ImportError as error:
    raise _unexpected(error) from error


def check_hooks() -> None:
    holds = ["_handle_blocked_waiting_request", "next_decode_eligible_step"]
    _require_hook(Scheduler, "schedule", uses=holds)
    _require_hook(Scheduler, "add_request", "request")
    _require_hook(Scheduler, "update_from_output", "scheduler_output", "model_runner_output")
    _require_hook(Scheduler, "finish_requests", "request_ids", "finished_status")
    _require_hook(Scheduler, "_handle_blocked_waiting_request", "request")
    _require_hook(Scheduler, "_preempt_request", "request", "timestamp", "drop_stale_output")
    _require_hook(EngineCore, "step", uses=["has_requests", "schedule", "update_from_output"])
    _require_hook(EngineCore, "step_with_batch_queue", uses=["schedule", "update_from_output"])
    _require_hook(InputProcessor, "assign_request_id", "request")
    _require_hook(LLMEngine, "add_request", uses=["assign_request_id"])
    _require_hook(OutputProcessor, "process_outputs", "engine_core_outputs")
    _require_hook(LLMEngine, "step", uses=["process_outputs"])
    submits = ["assign_request_id", "RequestOutputCollector"]
    _require_hook(async_llm.AsyncLLM, "add_request", uses=submits)
    _require_hook(async_llm.AsyncLLM, "generate", uses=["get_nowait", "get"])
    _require(EngineCoreOutput, "error", "new_token_ids", "new_logprobs", "new_sampling_mask")


check_hooks()


# The engine's process


class _Gating(Scheduler):
    """Goes in front of either of vLLM's schedulers."""

    def __init__(self, gate: Gate, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _require(self, "requests", "running", "current_step", "requires_kv_delivery")
        if self.vllm_config.model_config.is_diffusion:
            raise SetupError("cannot gate a diffusion model, which needs a scheduler of its own")
        self._warden: Warden[Request, EngineCoreOutput] = Warden(gate, _shortened)
        self.gate_metrics = gate.metrics
        self._errors: list[tuple[Request, EngineCoreOutput]] = []
        # Ranks that step together would all wait for one that rests.
        self._rest_s = REST_S if self.parallel_config.data_parallel_size == 1 else 0

    def add_request(self, request: Request) -> None:
        headers = dict(request.trace_headers or {})
        stamp = headers.pop(_STAMP, None)
        # The engine would send the stamp back with every token.
        request.trace_headers = headers or None
        super().add_request(request)
        try:
            if stamp is None or request.resumable:
                raise ValueError(_UNSTAMPED)
            self._open(request, Stamp.decode(stamp))
        except (ValueError, TypeError) as error:
            _log.error("%s", error)
            self._end([(request, _UNSTAMPED)])

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        warden = self._warden
        warden.finished(filter(self._is_over, self.finished_req_ids))
        if not (self._errors or self.finished_req_ids):
            warden.rest(self._rest_s)
        warden.survey()
        self._end_refused()
        for id_, reason in warden.held.items():
            if (request := self.requests.get(id_)) and request.status == RequestStatus.RUNNING:
                self._hold(request, keep_memory=reason in BRIEF)
        step = super().schedule(*args, **kwargs)
        warden.started(new.req_id for new in step.scheduled_new_reqs)
        return step

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        # First, so that vLLM itself drops the tokens that were in flight for a stopped request.
        self._warden.recheck()
        self._end_refused()
        replies = super().update_from_output(scheduler_output, model_runner_output)
        for reply in replies.values():
            reply.outputs = self._warden.charge(reply.outputs)
        late = self._warden.collect()
        self._end_refused()
        for request, output in late + self._errors:
            replies.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        self._errors.clear()
        return replies

    def finish_requests(self, request_ids: Any, finished_status: RequestStatus) -> Any:
        named = [request_ids] if isinstance(request_ids, str) else list(request_ids or ())
        finished = super().finish_requests(None if request_ids is None else named, finished_status)
        if finished_status == RequestStatus.FINISHED_ABORTED:
            self._warden.close(named + [request.request_id for request in finished])
        return finished

    def has_requests(self) -> bool:
        # vLLM's own pause waits for this to be false, and a debt can last as long as ours.
        owing = self._warden.has_debts and self.pause_state == PauseState.UNPAUSED
        return bool(super().has_requests() or self._errors or owing)

    def shutdown(self) -> None:
        self._warden.shut_down()
        super().shutdown()

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        ready = super()._handle_blocked_waiting_request(request)
        return bool(ready) and self._warden.may_start(request.request_id)

    def _is_over(self, id_: str) -> bool:
        """False if a new request has taken the id, which vLLM can be set to allow."""
        return id_ not in self.requests or self.requests[id_].is_finished()

    def _open(self, request: Request, stamp: Stamp) -> None:
        base = stamp.alias or self.vllm_config.model_config.served_model_name
        adapter = request.lora_request
        self._warden.open(request, stamp, base if adapter is None else adapter.lora_name)

    def _hold(self, request: Request, *, keep_memory: bool) -> None:
        if keep_memory:
            # `schedule` is about to advance the step, so this skips exactly one.
            skip = self.current_step + 2
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, skip)
        else:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), self.requires_kv_delivery)

    def _end_refused(self) -> None:
        refused, self._warden.refused = self._warden.refused, []
        self._end([(request, _REFUSED + reason) for request, reason in refused])

    def _end(self, endings: list[tuple[Request, str]]) -> None:
        """Frees the requests, and owes each client an error: without one it would wait for ever."""
        if endings:
            # Not as aborted, which vLLM reports as a success.
            ids = [request.request_id for request, _ in endings]
            self.finish_requests(ids, RequestStatus.FINISHED_ERROR)
            self._errors += [(request, _error(request, message)) for request, message in endings]


class _GatedAsyncScheduler(_Gating, AsyncScheduler):
    pass


def gated_scheduler(gate: Gate, vllm_config: Any, *args: Any, **kwargs: Any) -> Scheduler:
    def confirm_gated(engine: EngineCore) -> None:
        if not isinstance(engine.scheduler, _Gating):
            raise SetupError(_UNGATED)

    setattr(EngineCore, _HANDSHAKE, confirm_gated)
    setattr(EngineCore, _METRICS, lambda engine: engine.scheduler.gate_metrics())
    kind = _GatedAsyncScheduler if vllm_config.scheduler_config.async_scheduling else _Gating
    return kind(gate, vllm_config, *args, **kwargs)


def _error(request: Request, message: str) -> EngineCoreOutput:
    return EngineCoreOutput(
        request.request_id,
        [],
        finish_reason=FinishReason.ERROR,
        stop_reason=message,
        error=RequestError(_ERROR_CODE, message),
        # Offline, vLLM tells a pooling request's output by this field, and crashes without it.
        pooling_output=torch.empty(0) if request.pooling_params else None,
    )


def _shortened(output: EngineCoreOutput, tokens: int) -> EngineCoreOutput:
    output.new_token_ids = output.new_token_ids[:tokens]
    output.finish_reason = output.stop_reason = None
    for name in ("new_logprobs", "new_sampling_mask"):
        if (rows := getattr(output, name)) is not None:
            setattr(output, name, rows.slice_request(0, tokens))
    return output


# The front end's process

_assign_request_id = InputProcessor.assign_request_id
_process_outputs = OutputProcessor.process_outputs


def _stamp_and_assign(request: Any) -> None:
    """Stamps into `trace_headers`, the one field that reaches the scheduler and no client sets."""
    headers = {name: text for name, text in (request.trace_headers or {}).items() if name != _STAMP}
    if (call := current_call.get()) is not None:
        params, tokens = request.sampling_params, request.prompt_token_ids
        if params is None:
            stamp = call.stamp(1)
        elif tokens is not None and _is_like_a_beam(params):
            stamp = call.stamp_beam(tokens)
        else:
            stamp = call.stamp(params.n)
        headers[_STAMP] = stamp.encode()
    request.trace_headers = headers or None
    _assign_request_id(request)


def _is_like_a_beam(params: Any) -> bool:
    ranks_tokens = params.logprobs or params.logprob_token_ids
    return bool(ranks_tokens) and params.max_tokens == params.n == 1 and not params.detokenize


def _process_with_refusals(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Does for our errors what vLLM leaves undone, since its own come before any work."""
    errors = {}
    for output in outputs:
        if output.error is None or output.error.code != _ERROR_CODE:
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
    return message.removeprefix(_REFUSED) if message.startswith(_REFUSED) else None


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


def hook_front_end() -> None:
    """Changes nothing for a request that is outside any call and that no scheduler refuses."""
    InputProcessor.assign_request_id = staticmethod(_stamp_and_assign)
    OutputProcessor.process_outputs = _process_with_refusals
    async_llm.RequestOutputCollector = _Collector


async def gate_front_end(app: Any) -> list[str]:
    """Hooks an API server, if all of its engines are gated. Returns the base model's names."""
    _require(app.state, "args", "engine_client")
    args = app.state.args
    engines: Any = getattr(app.state.engine_client, "engine_core", None)
    if args.api_key or os.environ.get("VLLM_API_KEY"):
        raise SetupError(
            "remove `--api-key` and VLLM_API_KEY: clients present grants' keys instead"
        )
    _require(engines, "call_utility_all_async", "client_index")
    with _as_ungated():
        await engines.call_utility_all_async(_HANDSHAKE)
    hook_front_end()
    if any(getattr(route, "path", "") == "/v1/responses" for route in app.routes):
        _require(app.state, "openai_serving_responses")
        _separate_stores(app.state.openai_serving_responses)
    return list(args.served_model_name or [args.model])


def front_end_name(app: Any) -> str:
    """Tells apart the API servers that share a port."""
    return f"api-{app.state.engine_client.engine_core.client_index}"


async def read_engine_gates(app: Any) -> dict[str, str]:
    """The metrics of each engine's gate. An engine answers between its steps."""
    texts = await app.state.engine_client.engine_core.call_utility_all_async(_METRICS)
    return {f"engine-{index}": text for index, text in enumerate(texts)}


def require_middleware(middleware: type) -> None:
    """In an API server, makes the building of an app fail if only its scheduler is gated."""
    launcher: Any = sys.modules.get("vllm.entrypoints.launchers.app")
    if launcher is None:
        return
    _require(launcher, "init_entrypoints_middleware")
    add_all = launcher.init_entrypoints_middleware

    def add_all_and_check(args: Any, app: Any, *rest: Any) -> None:
        add_all(args, app, *rest)
        added = [each.cls for each in app.user_middleware if inspect.isclass(each.cls)]
        if any(issubclass(each, middleware) for each in added):
            return
        if str(args.scheduler_cls).startswith("haltgate."):
            raise SetupError(f"only the scheduler is gated: add {_MIDDLEWARE_FLAG}")
        _log.warning("A Haltgate token is set, but this server is NOT gated: it has neither flag.")

    launcher.init_entrypoints_middleware = add_all_and_check


def _separate_stores(serving: Any) -> None:
    def fail_with_call(response: Any, call: Call) -> None:
        # vLLM leaves a background response as queued when the engine ends it.
        if response.status == "queued":
            call.on_refusal(lambda _: setattr(response, "status", "failed"))

    if serving is not None:
        _require(serving, "response_store", "msg_store", "event_store", "background_tasks")
        serving.response_store = GrantStore(stored=fail_with_call)
        serving.event_store = GrantStore(read=lambda owner, reader: owner.on_refusal(reader.refuse))
        serving.msg_store = GrantStore()
        serving.background_tasks = GrantStore()


def gate_offline(llm: Any) -> None:
    """Hooks an `LLM`, if its engine is gated."""
    client = llm.llm_engine.engine_core
    with _as_ungated():
        if hasattr(client, "call_utility"):
            client.call_utility(_HANDSHAKE)
        else:
            getattr(client.engine_core, _HANDSHAKE)()
    hook_front_end()


@contextlib.contextmanager
def _as_ungated() -> Iterator[None]:
    """Only a gated engine answers the handshake."""
    try:
        yield
    except Exception as error:
        raise SetupError(_UNGATED) from error
