"""The leading rank's decisions: which output leaves, and what every rank must do next.

SGLang cannot skip a running request for a step. So under a brief hold a request runs on, up to a
bound, and its output is withheld. Under any other it is parked, which frees its memory.
"""

from collections.abc import Iterable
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
    """Requests, by their `gate_key`. Orders are given again until they have been carried out."""

    start: set[str]
    park: set[str]
    end: set[str]


class Leader:
    """A request's output is here the range of its tokens' positions."""

    def __init__(self, gate: Gate, outputs: Outputs) -> None:
        self._gate = SchedulerGate[Any, range](gate, lambda tokens, count: tokens[:count])
        self._outputs = outputs
        self._open: dict[str, Any] = {}
        #: For each request whose output is withheld, how many of its tokens are paid for.
        self._paid: dict[str, int] = {}
        #: Their clients have been told, and the ranks have yet to free them.
        self._refused: dict[str, Any] = {}

    def open(self, req: Any, stamp: Stamp | None, model: str) -> None:
        if stamp is None:
            return self._refuse(req, Refusal("internal"))
        key, prompt_tokens = req.gate_key, len(req.origin_input_ids)
        self._open[key] = req
        return self._gate.open(
            key, req, stamp, model=model, prompt_tokens=prompt_tokens, name=req.rid
        )

    def orders(self, parked: Iterable[Any], room: int | None) -> Orders | None:
        """`room` is the most that may start."""
        self._gate.check()
        self._settle()
        parked_keys = {req.gate_key for req in parked}
        if not (parked_keys or self._gate.held or self._refused):
            return None
        # In order of arrival, since this charges their prompts.
        start = set(islice(filter(self._gate.may_start, (req.gate_key for req in parked)), room))
        self._settle()
        park = {key for key in self._gate.held.keys() - parked_keys if self._must_park(key)}
        self._refused = {
            key: req for key, req in self._refused.items() if req.owner_list is not None
        }
        return Orders(start, park, set(self._refused)) if start or park or self._refused else None

    def releasable(self, reqs: list[Any]) -> list[Any]:
        """Charges these requests' new tokens, and returns those whose output may leave now."""
        keys, fresh, finished = [], [], []
        for req in reqs:
            made = len(req.output_ids)
            if req.finished_reason is not None:
                made = len(req.output_ids_through_stop)
                finished.append(req.gate_key)
            keys.append(req.gate_key)
            fresh.append(range(req.tokens_seen, made))
            req.tokens_seen = made
        if unpaid := self._gate.charge(keys, fresh):
            for req, tokens in zip(reqs, fresh, strict=True):
                if req.gate_key in unpaid:
                    self._withhold(req, tokens)
            reqs = [req for req in reqs if req.gate_key not in unpaid or _needs_no_permit(req)]
        self._gate.finished(finished)
        for key in finished:
            if key not in self._paid:
                self._open.pop(key, None)
        return reqs

    def note_abort(self, req: Any) -> bool:
        """SGLang has ended it, outside a step. Returns whether its client has yet to hear."""
        return req.gate_key is None or self._close(req.gate_key)

    def drop_finished(self, abort: Any) -> None:
        """SGLang has forgotten a request that finished, though its output may be waiting here."""
        for req in [self._open[key] for key in self._paid]:
            if req.finished() and abort.matches(req.rid):
                self._close(req.gate_key)
                self._outputs.abort(req)

    def _withhold(self, req: Any, tokens: range) -> None:
        key = req.gate_key
        if key in self._open and isinstance(req.finished_reason, FINISH_ABORT):
            self._close(key)
            self._outputs.abort(req, req.finished_reason)
        elif key in self._open:
            self._paid.setdefault(key, tokens.start)
            self._gate.defer(key, tokens, len(tokens))

    def _settle(self) -> None:
        """Sends the withheld output that can now be paid for, and the refusals."""
        released = {req.gate_key: tokens.stop for req, tokens in self._gate.release_deferred()}
        self._paid |= released
        for req, refusal in self._gate.take_refused():
            self._refuse(req, refusal)
        for key, paid in released.items():
            if (req := self._open.get(key)) is not None:
                if not self._gate.has_backlog(key):
                    del self._paid[key]
                    if req.finished():
                        self._close(key)
                self._outputs.send(req, paid)

    def _refuse(self, req: Any, refusal: Refusal) -> None:
        paid = self._paid.get(req.gate_key, 0) if refusal.reason == "exhausted" else 0
        self._close(req.gate_key)
        self._refused[req.gate_key] = req
        self._outputs.refuse(req, refusal, paid=paid)

    def _close(self, key: str) -> bool:
        self._gate.close([key])
        self._paid.pop(key, None)
        return self._open.pop(key, None) is not None

    def _must_park(self, key: str) -> bool:
        req = self._open[key]
        is_far_ahead = req.tokens_seen - self._paid.get(key, req.tokens_seen) >= MOST_UNPAID_TOKENS
        return not req.finished() and (is_far_ahead or not self._gate.is_held_briefly(key))


def _needs_no_permit(req: Any) -> bool:
    """The server's own, or one that SGLang turned away before it was queued."""
    was_turned_away = isinstance(req.finished_reason, FINISH_ABORT) and not req.output_ids
    return req.gate_key is None and (req.admission.is_own or was_turned_away)
