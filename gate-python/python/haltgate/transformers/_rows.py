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


class _Account:
    """One permit and the rows under it, which are charged together."""

    def __init__(self, permit: Permit, model: str) -> None:
        self.permit = permit
        self.rows: list[Row] = []
        self.bill = Bill(permit)
        self.held_since: float | None = None
        # The gate has yet to say whether the grant covers the model that really runs.
        self._scope = None if permit.model == model else permit.gate.attach(permit.ticket(), model)

    def check(self) -> Verdict:
        verdict = self.permit.check()
        if verdict and self._scope is not None and (verdict := self._scope.check()):
            self._scope = None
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
        accounts: dict[int, _Account] = {}
        for row, permit in zip(self.all, permits, strict=True):
            if id(permit) not in accounts:
                accounts[id(permit)] = _Account(permit, model)
            accounts[id(permit)].rows.append(row)
        self._accounts = list(accounts.values())

    def running(self) -> list[Row]:
        return [row for row in self.all if row.is_running]

    def charge(self, tokens: Sequence[int]) -> None:
        """Blocks until each running row has either paid its `tokens` and is allowed, or stopped."""
        for account in self._accounts:
            account.rows = [row for row in account.rows if row.is_running]
            account.bill.owed = sum(tokens[row.index] for row in account.rows)
            account.held_since = None
        self._accounts = [account for account in self._accounts if account.rows]
        while refusals := self._attempt():
            if over := [(one, verdict) for one, verdict in refusals if self._is_over(one, verdict)]:
                for account, verdict in over:
                    self._stop(account, verdict)
            else:
                refusals[0][0].permit.wait(_RECHECK_S)

    def completions(self) -> list[Completion]:
        if self.running():
            raise RuntimeError("transformers returned without passing every step to the gate")
        return [Completion(row.released, row.stop_reason) for row in self.all]

    def _attempt(self) -> list[tuple[_Account, Verdict]]:
        # Nobody pays while anybody is held: a row revoked meanwhile would have paid for nothing.
        refusals = []
        for account in self._accounts:
            if verdict := account.check():
                account.held_since = None
            else:
                refusals.append((account, verdict))
        return refusals or [
            (account, verdict)
            for account in self._accounts
            if account.bill.owed and not (verdict := account.bill.pay())
        ]

    def _is_over(self, account: _Account, verdict: Verdict) -> bool:
        if not verdict.held:
            return verdict.final or account.permit.grace_remaining == 0
        if self._max_hold is None or verdict.reason in AUTOMATIC_HOLDS:
            return False
        now = time.monotonic()
        account.held_since = account.held_since or now
        return now - account.held_since >= self._max_hold

    def _stop(self, account: _Account, verdict: Verdict) -> None:
        self._accounts.remove(account)
        reason = verdict.reason or "internal"
        if account.permit.check().final:
            # Or receipts would count it as open for as long as the other rows run.
            account.permit.close()
        for row in account.rows:
            row.is_running, row.stop_reason = False, reason
            if self._on_stop is not None:
                self._on_stop(row.index, reason)
