"""The gate's exceptions. No message holds a key or a token."""

from haltgate._native import Refusal


class HaltgateError(Exception):
    """The base of every exception that this package defines."""


class ConnectError(HaltgateError):
    """A gate's settings are wrong, or it got no lease in time."""


class SetupError(HaltgateError):
    """An engine is configured in a way that could not be gated, so it will not serve."""


class Denied(HaltgateError):
    """The gate refused. `reason` is a stable name, such as "revoked"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        #: Whether the same request may succeed later.
        self.retryable = Refusal(reason).retryable

    def __str__(self) -> str:
        return f"{self.reason}: {Refusal(self.reason).description}"
