"""SGLang's scheduler, with a gate on the leading rank. Every rank carries out that rank's orders.

Two gates would hear of a stop at different steps. Their ranks would then run different batches,
and hang. So orders ride SGLang's own broadcast of new requests.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from sglang.srt.managers import scheduler as module
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.schedule_batch import retract_all
from sglang.srt.managers.scheduler_components.request_list import IndexedReqList, ListKind, move
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel, get_serving

from haltgate._connect import connect_gate
from haltgate._native import Gate
from haltgate.sglang._internals import SGLANG
from haltgate.sglang._internals.channel import Admission
from haltgate.sglang._internals.leader import Leader, Orders
from haltgate.sglang._internals.outputs import Outputs

#: A kind of list that holds no memory, and that keeps SGLang neither from idling nor from a probe.
_PARKED = ListKind.UOCR_PARKED


def check() -> None:
    scheduler, hook = module.Scheduler, SGLANG.require_hook
    hook(scheduler, "ingest_requests", uses=["_poll_timeout_aborts"])
    hook(scheduler, "process_input_requests", uses=["_process_input_request"])
    hook(scheduler, "event_loop_overlap", uses=["should_process_last_batch_early"])
    hook(scheduler, "get_next_batch_to_run", "running_batch", "last_batch")
    hook(scheduler, "init_output_streamer", uses=["get_output_streamer_class"])
    hook(scheduler, "_handle_generate_request", uses=["_create_generation_req"])
    hook(scheduler, "_handle_embedding_request", uses=["_add_request_to_queue"])
    hook(scheduler, "_add_request_to_queue", "req", "is_retracted")
    hook(scheduler, "abort_request", "recv_req", uses=["request_lists", "matches"])
    hook(scheduler, "send_abort_output", "abort_req", "req")
    hook(scheduler, "on_idle", uses=["maybe_sleep_on_idle"])
    hook(module.SchedulerOutputStreamer, "stream_output", "reqs", "return_logprob", "skip_req")
    SGLANG.require(Req, "output_ids_through_stop", "resumable_by_reprefill")


def run(front_end: Connection, *args: Any, **kwargs: Any) -> None:
    """A rank's process. `front_end` asks for the gate's metrics."""
    # First, so that the gate goes in front of any scheduler that a plugin brings.
    load_plugins()
    check()
    # By prefix, one client could end another's request by the choice of its own id.
    AbortReq.matches = lambda abort, rid: abort.abort_all or abort.rid == rid
    # SGLang asks whether any output has been sent, on which the leading rank differs from the rest.
    Req.resumable_by_reprefill = property(
        lambda req: req.input_embeds is None or not req.output_ids
    )
    Req.admission, Req.gate_key = Admission(), None
    module.Scheduler = _gated(module.Scheduler, front_end)
    module.run_scheduler_process(*args, **kwargs)


def _gated(stock: Any, front_end: Connection) -> type:
    class GatedScheduler(stock):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            #: Those that have yet to pay for their prompts, and those that are held.
            self._parked = IndexedReqList(_PARKED, abort=self._abort_parked)
            self._keys = itertools.count()
            self._arriving = (Admission(), None)
            self._has_arrivals = False
            self._orders: Orders | None = None
            self._gate: Gate | None = None
            self._leader: Leader | None = None
            super().__init__(*args, **kwargs)
            if self.uocr_runtime is not None or self.enable_overlap_mlx:
                raise SGLANG.unexpected("this model or device has an event loop of its own")
            if get_parallel().attn_tp_rank == get_parallel().attn_cp_rank == 0:
                self._lead()

        def _lead(self) -> None:
            self._gate = gate = connect_gate()
            outputs = Outputs(self.output_streamer.stream_unchecked, super().send_abort_output)
            self._leader, self._wakeups = Leader(gate, outputs), gate.wakeups()
            if self.idle_sleeper is not None:
                self.idle_sleeper.poller.register(self._wakeups.fileno())
            threading.Thread(target=_answer, args=(front_end, gate.metrics), daemon=True).start()

        def run_event_loop(self) -> None:
            with self._gate or contextlib.nullcontext():
                super().run_event_loop()

        def get_output_streamer_class(self) -> type:
            return _gated_streamer(super().get_output_streamer_class(), lambda: self._leader)

        def request_lists(self) -> Any:
            return super().request_lists() | {_PARKED: self._parked}

        def handle_generate_request(self, recv_req: Any, **options: Any) -> None:
            self._arriving = (Admission.take_from(recv_req), recv_req.lora_name)
            super().handle_generate_request(recv_req, **options)

        def handle_embedding_request(self, recv_req: Any, **options: Any) -> None:
            self._arriving = (Admission.take_from(recv_req), recv_req.lora_name)
            super().handle_embedding_request(recv_req, **options)

        def _create_generation_req(self, *args: Any, **kwargs: Any) -> Any:
            req = super()._create_generation_req(*args, **kwargs)
            req.admission, req.adapter = self._arriving
            return req

        def _add_request_to_queue(self, req: Any, is_retracted: bool = False) -> None:
            if "admission" not in vars(req):
                # An embedding's, which comes straight here and has no `cache_salt`.
                req.admission, req.adapter = self._arriving
                req.extra_key = req.admission.salt + (req.extra_key or "") or None
            if req.gate_key is not None or req.admission.is_own:
                super()._add_request_to_queue(req, is_retracted)
            elif isinstance(req.finished_reason or req.to_finish, FINISH_ABORT):
                self.request_retirer.retire_unadmitted(req)
            elif self._set_or_validate_priority(req) and not self._abort_on_queued_limit(req):
                req.gate_key, self._has_arrivals = next(self._keys), True
                move([req], self._parked)
                if self._leader is not None:
                    model = req.adapter or get_serving().served_model_name
                    self._leader.open(req, req.admission.stamp, model)

        def ingest_requests(self, *args: Any, **kwargs: Any) -> Any:
            received = super().ingest_requests(*args, **kwargs)
            # Once more, so that a new request need not sit out a step.
            if self._has_arrivals:
                self._has_arrivals = False
                received = [*received, *super().ingest_requests(*args, **kwargs)]
            return received

        def _poll_timeout_aborts(self) -> Any:
            aborts = super()._poll_timeout_aborts()
            orders = self._leader and self._leader.orders(self._parked, self._room_in_queue())
            return [*aborts, orders] if orders else aborts

        def _room_in_queue(self) -> int | None:
            """One that SGLang then turned away would have paid for nothing."""
            if self.kv_release_gate is not None and self.kv_release_gate.closed:
                return 0
            most = self.max_queued_requests
            return None if most is None else max(most - len(self.waiting_queue), 0)

        def _process_input_request(self, recv_req: Any) -> None:
            if not isinstance(recv_req, Orders):
                return super()._process_input_request(recv_req)  # type: ignore[no-any-return]
            for req in [req for req in self._parked if req.gate_key in recv_req.start]:
                self._add_request_to_queue(req, req.is_retracted)
            self._orders = recv_req if recv_req.park or recv_req.end else None
            return None

        def should_process_last_batch_early(self, last_batch: Any) -> Any:
            """So that no step is in flight when a request is taken out of the batch."""
            has_orders = self._orders is not None and last_batch is not None
            return has_orders or super().should_process_last_batch_early(last_batch)

        def get_next_batch_to_run(self, running_batch: Any, last_batch: Any) -> Any:
            if self._orders is not None:
                orders, self._orders = self._orders, None
                removed = self._carry_out(orders)
                for batch in {id(it): it for it in (running_batch, last_batch) if it}.values():
                    batch.filter_batch(reqs_to_exclude=removed)
                running_batch.batch_is_full = False
            return super().get_next_batch_to_run(running_batch, last_batch)

        def _carry_out(self, orders: Orders) -> list[Any]:
            named = orders.park | orders.end
            lists = self.request_lists().values()
            reqs = [
                req
                for each in lists
                for req in each
                if req.gate_key in named and not req.finished()
            ]
            for req in reqs:
                holds_memory = req.kv.holds_kv or req.kv.holds_mamba
                if req.gate_key in orders.end or req.to_finish is not None:
                    self.request_retirer.abort(req)
                elif holds_memory and retract_all(reqs=[req], request_retirer=self.request_retirer):
                    self.request_retirer.abort_retracted(req, reason=req.to_finish)
                elif req not in self._parked:
                    move([req], self._parked)
            return reqs

        def abort_request(self, recv_req: Any) -> None:
            super().abort_request(recv_req)
            if self._leader is not None:
                self._leader.drop_finished(recv_req)

        def _abort_parked(self, abort: Any) -> None:
            for req in [req for req in self._parked if abort.matches(req.rid)]:
                self.request_retirer.abort(req, finished_reason=abort.finished_reason)

        def send_abort_output(self, abort_req: Any, req: Any) -> None:
            if self._leader is None or self._leader.note_abort(req):
                super().send_abort_output(abort_req, req)

        def maybe_sleep_on_idle(self) -> None:
            if not self._has_arrivals:
                super().maybe_sleep_on_idle()
                if self._leader is not None:
                    self._wakeups.clear()

    return GatedScheduler


def _gated_streamer(stock: Any, get_leader: Callable[[], Leader | None]) -> type:
    class GatedStreamer(stock):  # type: ignore[misc]
        stream_unchecked = stock.stream_output

        def stream_output(
            self, reqs: list[Any], return_logprob: bool, skip_req: Any = None
        ) -> None:
            # No other rank has anywhere to send it.
            if (leader := get_leader()) is not None:
                reqs = list(reqs) if skip_req is None else [it for it in reqs if it is not skip_req]
                reqs = leader.releasable(reqs)
            self.stream_unchecked(reqs, return_logprob, skip_req)

    return GatedStreamer


def _answer(front_end: Connection, read_metrics: Callable[[], str]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            front_end.recv()
            front_end.send(read_metrics())
