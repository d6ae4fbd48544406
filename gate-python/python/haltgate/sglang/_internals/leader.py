"""The leading rank's decisions: which output leaves, and what every rank must do next.

SGLang cannot skip a running request for a step. So under a brief hold a request runs on, up to a
bound, and its output is withheld. Under any other it is parked, which frees its memory.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT

from haltgate._kit.scheduler_gate import Refusal, SchedulerGate
from haltgate._kit.stamps import Stamp
from haltgate._native import Gate
from haltgate.sglang._internals.outputs import Outputs

#: A request that is this far ahead of what it has paid for is parked.
MOST_UNPAID_TOKENS = 128


@dataclass(frozen=True)
class Orders:
    """Requests, by their `gate_key`, which is the same on every rank.

    Orders are given again until they have been carried out.
    """

    start: set[int]
    park: set[int]
    end: set[int]


class Leader:
    """A request is its own id here, since reading one from it would cost each step a cache miss.

    Its output is the range of its tokens' positions.
    """

    def __init__(self, gate: Gate, outputs: Outputs) -> None:
        self._gate = SchedulerGate[Any, Any, range](gate, lambda tokens, count: tokens[:count])
        self._outputs = outputs
        self._open: set[Any] = set()
        #: For each request whose output is withheld, the tokens that are not paid for.
        self._unpaid: dict[Any, range] = {}
        #: Their clients have been told, and the ranks have yet to free them.
        self._refused: list[Any] = []

    def open(self, req: Any, stamp: Stamp | None, model: str) -> None:
        if stamp is None:
            self._refuse(req, Refusal("internal"))
        else:
            self._open.add(req)
            tokens = len(req.origin_input_ids)
            self._gate.open(req, req, stamp, model=model, prompt_tokens=tokens, name=req.rid)

    def orders(self, parked: Collection[Any], room: int | None) -> Orders | None:
        """`room` is the most that may start."""
        self._gate.check()
        self._settle()
        if not (parked or self._gate.held or self._refused):
            return None
        # In order of arrival, since this charges their prompts.
        start = _keys(islice(filter(self._gate.may_start, parked), room))
        self._settle()
        park = _keys(req for req in self._gate.held if req not in parked and self._must_park(req))
        self._refused = [req for req in self._refused if req.owner_list is not None]
        return Orders(start, park, _keys(self._refused)) if start or park or self._refused else None

    def releasable(self, reqs: list[Any]) -> list[Any]:
        """Charges these requests' new tokens, and returns those whose output may leave now."""
        outputs = [req.output_ids for req in reqs]
        finished = [req for req in reqs if req.finished_reason is not None]
        for req in finished:
            outputs[reqs.index(req)] = req.output_ids_through_stop
        if unpaid := self._gate.charge_up_to(reqs, outputs):
            for req, output in zip(reqs, outputs, strict=True):
                if req in unpaid and req in self._open:
                    self._withhold(req, len(output))
            reqs = [req for req in reqs if req not in unpaid or _needs_no_permit(req)]
        for req in finished:
            if req not in self._unpaid:
                self._close(req)
        return reqs

    def note_abort(self, req: Any) -> bool:
        """SGLang has ended it, outside a step. Returns whether its client has yet to hear."""
        return req.gate_key is None or self._close(req)

    def drop_finished(self, abort: Any) -> None:
        """SGLang has forgotten a request that finished, though its output may be waiting here."""
        for req in [req for req in self._unpaid if req.finished() and abort.matches(req.rid)]:
            self._close(req)
            self._outputs.abort(req)

    def _withhold(self, req: Any, made: int) -> None:
        if isinstance(req.finished_reason, FINISH_ABORT):
            self._close(req)
            self._outputs.abort(req, req.finished_reason)
        else:
            paid = self._gate.paid(req)
            fresh = range(self._unpaid.get(req, range(paid)).stop, made)
            self._unpaid[req] = range(paid, made)
            self._gate.defer(req, fresh, len(fresh))

    def _settle(self) -> None:
        """Sends the withheld output that can now be paid for, and the refusals."""
        released = {req: tokens.stop for req, tokens in self._gate.release_deferred()}
        for req, paid in released.items():
            self._unpaid[req] = range(paid, self._unpaid[req].stop)
        for req, refusal in self._gate.take_refused():
            self._refuse(req, refusal)
        for req, paid in released.items():
            if req in self._open:
                if not self._gate.has_backlog(req):
                    del self._unpaid[req]
                    if req.finished():
                        self._close(req)
                self._outputs.send(req, paid)

    def _refuse(self, req: Any, refusal: Refusal) -> None:
        paid = self._unpaid.get(req, range(0)).start if refusal.reason == "exhausted" else 0
        self._close(req)
        self._refused.append(req)
        self._outputs.refuse(req, refusal, paid=paid)

    def _close(self, req: Any) -> bool:
        """Returns whether it was open."""
        was_open = req in self._open
        self._gate.close([req])
        self._unpaid.pop(req, None)
        self._open.discard(req)
        return was_open

    def _must_park(self, req: Any) -> bool:
        is_far_ahead = len(self._unpaid.get(req, ())) >= MOST_UNPAID_TOKENS
        return not req.finished() and (is_far_ahead or not self._gate.is_held_briefly(req))


def _keys(reqs: Iterable[Any]) -> set[int]:
    return {req.gate_key for req in reqs}


def _needs_no_permit(req: Any) -> bool:
    """The server's own, or one that SGLang turned away before it was queued."""
    was_turned_away = isinstance(req.finished_reason, FINISH_ABORT) and not req.output_ids
    return req.gate_key is None and (req.admission.is_own or was_turned_away)
