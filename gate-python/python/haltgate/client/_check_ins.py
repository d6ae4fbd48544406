"""Keeps checking in, for as long as a block runs."""

import logging
from dataclasses import dataclass

from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._errors import ClientError
from haltgate.client._results import CheckIn

#: Two can be lost before the grant is held.
_PER_INTERVAL = 3
#: An operator may give a grant an interval, or a shorter one, while the block runs.
_LONGEST_PAUSE_S = 10.0
_LONGEST_RETRY_S = 1.0

_log = logging.getLogger("haltgate")


def check_in(endpoint: Endpoint) -> Steps[CheckIn]:
    return endpoint.post(CheckIn, "check-in", {})


@dataclass
class CheckIns:
    endpoint: Endpoint
    latest: CheckIn
    is_failing: bool = False

    @property
    def pause_s(self) -> float:
        """Until the next attempt."""
        return min(self._period_s, _LONGEST_RETRY_S) if self.is_failing else self._period_s

    def attempt(self) -> Steps[None]:
        """No failure ends the block, since the next attempt may succeed and end any hold."""
        try:
            # A connection that hangs must not use up the interval.
            self.latest = yield from check_in(self.endpoint.with_timeout(self._period_s))
            self.is_failing = False
        except ClientError as error:
            if not self.is_failing:
                _log.warning(
                    "cannot check in for %s, and will go on trying: %s", self.latest.name, error
                )
            self.is_failing = True

    @property
    def _period_s(self) -> float:
        if self.latest.interval_ms is None:
            return _LONGEST_PAUSE_S
        return min(self.latest.interval_ms / 1000 / _PER_INTERVAL, _LONGEST_PAUSE_S)
