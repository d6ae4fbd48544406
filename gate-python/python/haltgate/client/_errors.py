"""How a call fails. After any of these but `Incomplete` and `OutcomeUnknown`, nothing changed."""

from haltgate._errors import Denied, HaltgateError
from haltgate.client._results import CreatedGrant, Receipt


class ClientError(HaltgateError):
    """The base of the clients' exceptions. None of them shows a key or a token."""


class ConfigError(ClientError):
    """The URL, the token or a TLS file is missing or unusable."""


class Unreachable(ClientError):
    """A read got no usable answer, or a write certainly did not arrive."""


class OutcomeUnknown(ClientError):
    """A write may have been committed. Repeating it under `idempotency_key` is safe."""

    def __init__(self, cause: str, idempotency_key: str) -> None:
        super().__init__(cause, idempotency_key)
        self.idempotency_key = idempotency_key

    def __str__(self) -> str:
        return (
            f"the change may or may not have been made ({self.args[0]}); "
            f"repeat it with idempotency_key={self.idempotency_key!r}"
        )


class Incomplete(ClientError):
    """A write was committed, but some gates are neither confirmed nor fenced.

    `result` is what the call would have returned, with any new key. Repeating the call under
    `idempotency_key` waits for the gates again.
    """

    def __init__(self, result: Receipt | CreatedGrant, idempotency_key: str) -> None:
        super().__init__(result, idempotency_key)
        self.result = result
        self.receipt_id = result.id if isinstance(result, Receipt) else result.receipt
        self.idempotency_key = idempotency_key

    def __str__(self) -> str:
        if isinstance(self.result, Receipt) and self.result.observers and self.result.notice:
            return f"the change was committed (receipt {self.receipt_id}). {self.result.notice}"
        return (
            f"the change was committed, but some gates may not have it yet; see receipt "
            f"{self.receipt_id}, or repeat it with idempotency_key={self.idempotency_key!r}"
        )


class Refused(ClientError):
    """The request was turned down. `code` is the API's, even one that has no class here."""

    code: str


class Invalid(Refused):
    """An argument is malformed."""

    code = "invalid"


class LimitExceeded(Refused):
    """The request is past a limit, which the message names."""

    code = "limit_exceeded"


class Unauthenticated(Refused):
    """The token or key is unknown, or has ended."""

    code = "unauthenticated"


class Forbidden(Refused):
    """The token or key may not do this."""

    code = "forbidden"


class NotFound(Refused):
    """There is no such grant, receipt or approval, or nothing matches the selector."""

    code = "not_found"


class Conflict(Refused):
    """The name is taken, or the grant's state does not allow this."""

    code = "conflict"


class VersionMismatch(Refused):
    """Something has changed since `if_version`."""

    code = "version_mismatch"


class Unavailable(Refused):
    """The control plane cannot serve just now."""

    code = "unavailable"


class Busy(Refused):
    """Too much is under way. Try again shortly."""

    code = "busy"


REFUSALS = {kind.code: kind for kind in Refused.__subclasses__()}


class ActionDenied(Refused, Denied):
    """An action may not run. If it is `retryable`, wait and ask again under the same call id."""

    code = "denied"

    def __init__(self, reason: str, retryable: bool, message: str) -> None:
        HaltgateError.__init__(self, reason, retryable, message)
        self.reason, self.retryable = reason, retryable

    def __str__(self) -> str:
        return f"{self.reason}: {self.args[2]}"
