"""What a call pays before its media is fetched, so that a key that will be refused fetches none.

Only a spend shows that a budget has room. So this is the prompt's first token, paid early.
"""

from collections.abc import Iterable

from haltgate._kit.bills import Bill
from haltgate._native import Permit, Verdict


class MediaFee:
    """`models` are those that the call may turn out to run."""

    def __init__(self, admitted: Permit, models: Iterable[str]) -> None:
        # With none that it covers, the empty name has it refused as out of scope.
        model = next(filter(admitted.covers, models), "")
        self.permit = admitted.gate.attach(admitted.ticket(), model)
        self._bill = Bill(self.permit, 1, is_prompt=True)
        self._is_credited = False

    def pay(self) -> Verdict:
        return self._bill.pay()

    def take_credit(self) -> int:
        """The tokens that one of the call's prompts need not pay again."""
        is_due = not (self._bill.owed or self._is_credited)
        self._is_credited |= is_due
        return int(is_due)
