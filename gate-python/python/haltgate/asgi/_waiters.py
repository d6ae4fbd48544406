"""Counts the requests that arrived while they were held, so that their number is bounded."""

from collections import Counter

#: Past any of these, a request is refused with 503.
WAITERS_PER_GRANT = 64
WAITERS = 10_000
LONGEST_WAIT_S = 3600.0


class Waiters:
    """Those of one event loop."""

    def __init__(self) -> None:
        self._by_grant: Counter[str] = Counter()
        self._count = 0

    def join(self, grant: str) -> bool:
        """Whether there was a place. If so, call `leave`."""
        if self._count >= WAITERS or self._by_grant[grant] >= WAITERS_PER_GRANT:
            return False
        self._by_grant[grant] += 1
        self._count += 1
        return True

    def leave(self, grant: str) -> None:
        self._by_grant[grant] -= 1
        self._count -= 1
        if not self._by_grant[grant]:
            del self._by_grant[grant]
