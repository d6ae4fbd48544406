"""The rows of a batch and their permits. Nothing here knows of tensors.

Rows advance in step, so a row that is held holds the rest. A step is released only straight after
a pass in which every running row was allowed, so nothing that happens during a wait is missed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from haltgate import Denied, Permit, Verdict
from haltgate._kit.bills import AUTOMATIC_HOLDS, Bill

# While one permit is waited for, the others are checked this often.
_RECHECK_S = 0.05


@dataclass(frozen=True)
class Completion:
    """What one row generated, without its prompt or any padding. It is false if it was stopped."""

    #: The tokens that were released, whether or not the row was stopped afterwards.
    released: list[int]
    #: Why the row was stopped, such as "revoked". None if it ran to its end.
    stop_reason: str | None

    @property
    def tokens(self) -> list[int]:
        """The whole completion. Raises `Denied` if the row was stopped."""
        if self.stop_reason is not None:
            raise Denied(self.stop_reason)
        return self.released

    def __bool__(self) -> bool:
        return self.stop_reason is None


@dataclass
class Row:
    index: int
    released: list[int] = field(default_factory=list)
    stop_reason: str | None = None
    is_running: bool = True


class _RowGroup:
    """One permit and the rows under it, which are charged together."""

    def __init__(self, permit: Permit, model: str) -> None:
        self.permit = permit
        self.rows: list[Row] = []
        self.bill = Bill(permit)
        self.held_since: float | None = None
        self._model = model
        # The gate has yet to say whether the grant covers the model that really runs.
        self._scope = None if permit.model == model else permit.gate.attach(permit.ticket(), model)

    def check(self) -> Verdict:
        verdict = self.permit.check()
        if verdict and self._scope is not None and (verdict := self._scope.check()):
            self._scope = None
            # So that a pause of that model holds it from now on.
            self.permit.set_model(self._model)
        return verdict


class Rows:
    def __init__(
        self,
        permits: Sequence[Permit],
        model: str,
        max_hold: float | None,
        on_stop: Callable[[int, str], object] | None,
    ) -> None:
        self.all = [Row(index) for index in range(len(permits))]
        self._max_hold = max_hold
        self._on_stop = on_stop
        groups: dict[int, _RowGroup] = {}
        for row, permit in zip(self.all, permits, strict=True):
            if id(permit) not in groups:
                groups[id(permit)] = _RowGroup(permit, model)
            groups[id(permit)].rows.append(row)
        self._groups = list(groups.values())

    def running(self) -> list[Row]:
        return [row for row in self.all if row.is_running]

    def charge(self, tokens: Sequence[int], *, is_prompt: bool = False) -> None:
        """Blocks until each running row has either paid its `tokens` and is allowed, or stopped."""
        for group in self._groups:
            group.rows = [row for row in group.rows if row.is_running]
            group.bill = Bill(group.permit, sum(tokens[row.index] for row in group.rows), is_prompt)
            group.held_since = None
        self._groups = [group for group in self._groups if group.rows]
        while refusals := self._try_to_pay():
            if over := [
                (one, verdict) for one, verdict in refusals if self._must_stop(one, verdict)
            ]:
                for group, verdict in over:
                    self._stop(group, verdict)
            else:
                refusals[0][0].permit.wait(_RECHECK_S)

    def completions(self) -> list[Completion]:
        if self.running():
            raise RuntimeError("transformers returned without passing every step to the gate")
        return [Completion(row.released, row.stop_reason) for row in self.all]

    def _try_to_pay(self) -> list[tuple[_RowGroup, Verdict]]:
        # Nobody pays while anybody is held: a row revoked meanwhile would have paid for nothing.
        refusals = []
        for group in self._groups:
            if verdict := group.check():
                group.held_since = None
            else:
                refusals.append((group, verdict))
        return refusals or [
            (group, verdict)
            for group in self._groups
            if group.bill.owed and not (verdict := group.bill.pay())
        ]

    def _must_stop(self, group: _RowGroup, verdict: Verdict) -> bool:
        if not verdict.held:
            return group.permit.must_end(verdict)
        if self._max_hold is None or verdict.reason in AUTOMATIC_HOLDS:
            return False
        now = time.monotonic()
        group.held_since = group.held_since or now
        return now - group.held_since >= self._max_hold

    def _stop(self, group: _RowGroup, verdict: Verdict) -> None:
        self._groups.remove(group)
        reason = verdict.reason or "internal"
        if group.permit.check().final:
            # Or receipts would count it as open for as long as the other rows run.
            group.permit.close()
        for row in group.rows:
            row.is_running, row.stop_reason = False, reason
            if self._on_stop is not None:
                self._on_stop(row.index, reason)
