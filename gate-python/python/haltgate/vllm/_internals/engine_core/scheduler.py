"""A scheduler that runs only allowed requests, and releases only paid tokens."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from haltgate._errors import SetupError
from haltgate._kit.scheduler_gate import Refusal, SchedulerGate
from haltgate._kit.stamps import Stamp
from haltgate._native import Gate
from haltgate.vllm._internals.engine_core import checkpoints, grammars
from haltgate.vllm._internals.shared import channel, vouchers
from haltgate.vllm._internals.shared.expected import require
from haltgate.vllm._internals.shared.versions import Output, outputs_of, set_outputs
from haltgate.vllm._setups import MIDDLEWARE_FLAG, UNGATED_ENGINE, check_engine

#: The engine's loop also takes in new requests, so with all of its own held it waits only so long.
IDLE_WAIT_S = 0.02

_UNSTAMPED = (
    f"Haltgate refused a request that no gate had admitted: serve with {MIDDLEWARE_FLAG}, "
    "or offline use `haltgate.vllm.gated`"
)

_log = logging.getLogger("vllm.haltgate")


def gated(gate: Gate, vllm_config: Any, *args: Any, **kwargs: Any) -> Scheduler:
    """A gated form of the scheduler that vLLM would have picked. It also hooks the engine."""
    check_engine(vllm_config)

    def confirm_gated(engine: EngineCore) -> None:
        if not isinstance(engine.scheduler, _GatedScheduler):
            raise SetupError(UNGATED_ENGINE)

    setattr(EngineCore, channel.HANDSHAKE, confirm_gated)
    setattr(EngineCore, channel.METRICS, lambda engine: engine.scheduler.gate.metrics())
    checkpoints.hook()
    kind = (
        _GatedAsyncScheduler if vllm_config.scheduler_config.async_scheduling else _GatedScheduler
    )
    return kind(gate, vllm_config, *args, **kwargs)


class _GatedScheduler(Scheduler):
    """Goes in front of either of vLLM's schedulers."""

    def __init__(self, gate: Gate, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require(self, "requests", "running", "current_step", "requires_kv_delivery")
        grammars.separate(self.structured_output_manager)
        self.gate = gate
        self._scheduler_gate = SchedulerGate[str, Request, Output](gate, _truncated)
        self._redeemed = vouchers.Redeemed()
        self._errors: list[tuple[Request, Output]] = []
        # Ranks that step together would all wait for one that is idle.
        self._idle_wait_s = IDLE_WAIT_S if self.parallel_config.data_parallel_size == 1 else 0

    def replace_gate(self, gate: Gate) -> None:
        """Ends the requests of the old gate, which has been closed."""
        self._scheduler_gate.check()
        self._end_refused()
        self.gate, self._scheduler_gate = gate, SchedulerGate(gate, _truncated)

    def add_request(self, request: Request) -> None:
        headers = dict(request.trace_headers or {})
        stamp = headers.pop(channel.STAMP, None)
        # The engine would send the stamp back with every token.
        request.trace_headers = headers or None
        super().add_request(request)
        # vLLM's way to tell a KV connector of a refusal. It never runs.
        if getattr(request, "abort_immediately", False):
            return
        try:
            if stamp is None or request.resumable:
                raise ValueError(_UNSTAMPED)
            self._open(request, Stamp.decode(stamp))
        except (ValueError, TypeError) as error:
            _log.error("%s", error)
            self._end([(request, None)])

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._scheduler_gate.finished(filter(self._has_finished, self.finished_req_ids))
        if not (self._errors or self.finished_req_ids):
            self._scheduler_gate.wait_if_all_held(self._idle_wait_s)
        self._scheduler_gate.check()
        self._end_refused()
        for id_ in list(self._scheduler_gate.held):
            if (request := self.requests.get(id_)) is None:
                continue
            if request.status == RequestStatus.RUNNING:
                self._hold(request, keep_memory=self._scheduler_gate.keeps_memory(id_))
            elif _awaits_handover(request) and not self._scheduler_gate.is_held_briefly(id_):
                # It would keep blocks on both engines. Its client's next try waits at the prefill.
                self._end([(request, Refusal(self._scheduler_gate.held[id_]))])
                self._scheduler_gate.close([id_])
        step = super().schedule(*args, **kwargs)
        self._scheduler_gate.started(new.req_id for new in step.scheduled_new_reqs)
        return step

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        # First, so that vLLM itself drops the tokens that were in flight for a stopped request.
        self._scheduler_gate.recheck()
        self._end_refused()
        replies = super().update_from_output(scheduler_output, model_runner_output)
        for reply in replies.values():
            self._withhold_unpaid(reply)
        released = self._scheduler_gate.release_deferred()
        self._end_refused()
        if released or self._errors:
            _append(replies, released + self._errors)
            self._errors.clear()
        return replies

    def finish_requests(self, request_ids: Any, finished_status: RequestStatus) -> Any:
        named = [request_ids] if isinstance(request_ids, str) else list(request_ids or ())
        finished = super().finish_requests(None if request_ids is None else named, finished_status)
        if finished_status == RequestStatus.FINISHED_ABORTED:
            self._scheduler_gate.close(named + [request.request_id for request in finished])
        return finished

    def has_requests(self) -> bool:
        # vLLM's own pause waits for this to be false, and a grant's pause can defer an output.
        deferring = self._scheduler_gate.has_deferred and self.pause_state == PauseState.UNPAUSED
        return bool(super().has_requests() or self._errors or deferring)

    def shutdown(self) -> None:
        self.gate.close()
        super().shutdown()

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        ready = super()._handle_blocked_waiting_request(request)
        return bool(ready) and self._scheduler_gate.may_start(request.request_id)

    def _can_start_waiting(self, request: Request) -> bool:
        """Only an estimate, so it charges nothing."""
        held = request.request_id in self._scheduler_gate.held
        return not held and bool(super()._can_start_waiting(request))

    def _has_finished(self, id_: str) -> bool:
        """False if a new request has taken the id, which vLLM can be set to allow."""
        return id_ not in self.requests or self.requests[id_].is_finished()

    def _open(self, request: Request, stamp: Stamp) -> None:
        base = stamp.alias or self.vllm_config.model_config.served_model_name
        adapter = request.lora_request
        model = base if adapter is None else adapter.lora_name
        if self.connector is not None and request.kv_transfer_params and request.prompt_token_ids:
            stamp = self._note_transfer(request, stamp)
        self._scheduler_gate.open(
            request.request_id, request, stamp, model=model, prompt_tokens=request.num_prompt_tokens
        )

    def _note_transfer(self, request: Request, stamp: Stamp) -> Stamp:
        with self.gate.attach(stamp.ticket) as permit:
            subject = vouchers.subject(permit.grant_id, request.prompt_token_ids)
        voucher = vouchers.genuine_in(self.gate, request.kv_transfer_params)
        request.haltgate_is_handover = bool(request.kv_transfer_params.get("do_remote_prefill"))
        if voucher and self._redeemed.add(voucher, subject):
            return stamp._replace(paid=request.num_prompt_tokens)
        # Only a prompt that is paid for here earns a voucher, or one could be passed on for ever.
        request.haltgate_subject = None if voucher else subject
        return stamp

    def _connector_finished(self, request: Request) -> Any:
        keeps_blocks, transfer = super()._connector_finished(request)
        subject = getattr(request, "haltgate_subject", None)
        if transfer and transfer.get("do_remote_prefill") and subject and request.num_output_tokens:
            transfer = transfer | {vouchers.FIELD: vouchers.issue(self.gate, subject)}
        return keeps_blocks, transfer

    def _hold(self, request: Request, *, keep_memory: bool) -> None:
        if keep_memory:
            # `schedule` is about to advance the step, so this skips exactly one.
            skip = self.current_step + 2
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, skip)
        else:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), self.requires_kv_delivery)

    def _withhold_unpaid(self, reply: EngineCoreOutputs) -> None:
        ids = [core.request_id for core in reply.outputs]
        if unpaid := self._scheduler_gate.charge(
            ids, [core.new_token_ids for core in reply.outputs]
        ):
            paid = []
            for id_, output in zip(ids, outputs_of(reply), strict=True):
                if id_ in unpaid:
                    self._scheduler_gate.defer(id_, output, len(output.core.new_token_ids))
                else:
                    paid.append(output)
            set_outputs(reply, paid)

    def _end_refused(self) -> None:
        self._end(self._scheduler_gate.take_refused())

    def _end(self, endings: Sequence[tuple[Request, Refusal | None]]) -> None:
        """Frees the requests, and owes each client an error: without one it would wait for ever."""
        if endings:
            # Not as aborted, which vLLM reports as a success.
            ids = [request.request_id for request, _ in endings]
            self.finish_requests(ids, RequestStatus.FINISHED_ERROR)
            self._errors += [(request, _error(request, why)) for request, why in endings]


class _GatedAsyncScheduler(_GatedScheduler, AsyncScheduler):
    pass


def _awaits_handover(request: Request) -> bool:
    return getattr(request, "haltgate_is_handover", False) and not request.num_output_tokens


def _append(replies: dict[int, EngineCoreOutputs], outputs: list[tuple[Request, Output]]) -> None:
    by_client: defaultdict[int, list[Output]] = defaultdict(list)
    for request, output in outputs:
        by_client[request.client_index].append(output)
    for client, additions in by_client.items():
        reply = replies.setdefault(client, EngineCoreOutputs())
        set_outputs(reply, outputs_of(reply) + additions)


def _error(request: Request, refusal: Refusal | None) -> Output:
    reason, resets_at = refusal or (None, None)
    code = channel.error_code(reason)
    message = _UNSTAMPED if reason is None else code
    core = EngineCoreOutput(
        request.request_id,
        [],
        finish_reason=FinishReason.ERROR,
        stop_reason=message,
        error=RequestError(code, channel.with_reset(message, resets_at)),
        # Offline, vLLM tells a pooling request's output by this field, and crashes without it.
        pooling_output=torch.empty(0) if request.pooling_params else None,
    )
    return Output(core)


def _truncated(output: Output, tokens: int) -> Output:
    """Leaves nothing that tells of the tokens after these."""
    core, logprobs = output
    dropped = len(core.new_token_ids) - tokens
    core.new_token_ids = core.new_token_ids[:tokens]
    core.finish_reason = core.stop_reason = None
    if core.new_sampling_mask is not None:
        core.new_sampling_mask = core.new_sampling_mask.slice_request(0, tokens)
    if core.routed_experts is not None:
        core.routed_experts = core.routed_experts[:-dropped]
    return Output(core, None if logprobs is None else logprobs.slice_request(0, tokens))
