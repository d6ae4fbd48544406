"""One request to the API, its retries, and what a failure proves. Nothing here does I/O."""

import re
import ssl
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import httpx
import msgspec

from haltgate.client._encoding import BODY_BYTES, Encoded, Fields, checked_key
from haltgate.client._errors import (
    REFUSALS,
    ActionDenied,
    ClientError,
    Conflict,
    Incomplete,
    Invalid,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    Refused,
    Unreachable,
    VersionMismatch,
)
from haltgate.client._results import CreatedGrant, Receipt
from haltgate.client._settings import SECRET
from haltgate.client._times import Duration, milliseconds

T = TypeVar("T")
Written = TypeVar("Written", Receipt, CreatedGrant)
#: Yields a request to send or the seconds to sleep, and is sent the response or the link's error.
Steps = Generator[httpx.Request | float, httpx.Response | Exception | None, T]

_CONNECT_TIMEOUT_S = 5.0
_RETRY_DELAYS_S = (0.05, 0.2, 0.75)
# Replicas are all unavailable during an election.
_REPLICATED_RETRY_DELAYS_S = (*_RETRY_DELAYS_S, 1.5, 2.5)
_PROBE_TIMEOUT_S = 1.5
# How long the first replica may keep a request before another is asked: three default leases.
_FIRST_REPLICA_TIMEOUT_S = 15.0
# The ledger looks the idempotency key up before it gives these, so they prove that an earlier
# attempt failed too. `Unauthenticated` does not: a write can revoke the key that sent it.
_CONCLUSIVE = (ActionDenied, Conflict, Invalid, LimitExceeded, NotFound, VersionMismatch)
_TRANSIENT_CODES = ("busy", "outcome_unknown", "unavailable")
# Matches OpenSSL's codes. Under TLS 1.3, a client learns that its certificate was refused only
# after it has sent.
_REFUSED_HANDSHAKE = re.compile(r"CERTIFICATE|UNKNOWN_CA|ALERT_DECRYPT_ERROR")


class Endpoint:
    """Makes the steps of requests to one control plane, under one token."""

    def __init__(self, urls: list[str], token: str, timeout_s: float) -> None:
        self.url = ",".join(urls)
        #: The replica that last answered comes first.
        self._urls = urls
        self._token = token
        self._timeout_s = timeout_s

    def with_timeout(self, timeout_s: float) -> "Endpoint":
        return Endpoint(self._urls, self._token, timeout_s)

    def read(
        self, kind: type[T], route: str, query: Fields | None = None, *, extra_s: float = 0
    ) -> Steps[T]:
        return self._send_with_retries(kind, Encoded.of(route, query or {}, None, extra_s))

    def dry_run(self, kind: type[T], route: str, body: Fields) -> Steps[T]:
        return self._send_with_retries(kind, Encoded.of(route, {}, {**body, "dry_run": True}))

    def post(
        self,
        kind: type[T],
        route: str,
        body: Fields,
        idempotency_key: str | None = None,
        *,
        limit: tuple[str, int] = BODY_BYTES,
    ) -> Steps[T]:
        """A write whose answer is not a receipt."""
        encoded = replace(
            Encoded.of(route, {}, body, limit=limit), key=checked_key(idempotency_key)
        )
        return self._send_with_retries(kind, encoded)

    def write(
        self,
        kind: type[Written],
        route: str,
        body: Fields,
        *,
        idempotency_key: str | None = None,
        wait: Duration | None = None,
    ) -> Steps[Written]:
        key = checked_key(idempotency_key)
        wait_ms = None if wait is None else milliseconds("wait", wait)
        encoded = replace(Encoded.of(route, {"wait_ms": wait_ms}, body), key=key)
        result = yield from self._send_with_retries(kind, encoded)
        if not result.complete and wait is None and len(self._urls) > 1:
            # A replica that is shutting down stops waiting for the gates, and another can finish.
            with suppress(ClientError):
                result = yield from self._send_with_retries(kind, encoded)
        if not result.complete:
            raise Incomplete(result, key)
        return result

    def _request(self, url: str, encoded: Encoded, timeout_s: float) -> httpx.Request:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        if encoded.key:
            headers["Idempotency-Key"] = encoded.key
        timeout = httpx.Timeout(timeout_s + encoded.extra_s, connect=_CONNECT_TIMEOUT_S)
        try:
            return httpx.Request(
                "GET" if encoded.content is None else "POST",
                f"{url}/v1/{encoded.target}",
                headers=headers,
                content=encoded.content,
                extensions={"timeout": timeout.as_dict()},
            )
        except httpx.InvalidURL:
            raise LimitExceeded("a name or filter is too long for a URL") from None

    def _send_with_retries(self, kind: type[T], encoded: Encoded) -> Steps[T]:
        urls, is_replicated = self._urls, len(self._urls) > 1
        delays = _REPLICATED_RETRY_DELAYS_S if is_replicated else _RETRY_DELAYS_S
        timeout_s = (
            min(self._timeout_s, _FIRST_REPLICA_TIMEOUT_S) if is_replicated else self._timeout_s
        )
        # Why each replica that may have committed the write did not say so.
        unresolved: dict[str, str] = {}
        for delay in [*delays, None]:
            may_succeed = False
            for place, url in enumerate(urls):
                request = self._request(url, encoded, timeout_s)
                # The last round asks even those that seem slow, since all of them may be.
                failure = (yield from self._probe(url)) if is_replicated and delay else None
                if failure is None:
                    outcome = self._interpret(kind, (yield request))
                    if not isinstance(outcome, _Failure):
                        self._urls = urls[place:] + urls[:place]
                        return outcome
                    failure = outcome
                error = failure.error
                if failure.may_have_committed:
                    unresolved.setdefault(url, failure.cause)
                    may_succeed |= timeout_s < self._timeout_s
                    timeout_s = self._timeout_s
                may_succeed = not failure.is_final and (may_succeed or failure.is_worth_retrying)
                if failure.is_final:
                    break
            if not may_succeed or delay is None:
                break
            yield delay
        if isinstance(error, _CONCLUSIVE):
            # Another replica may still be about to commit its attempt.
            unresolved.pop(url, None)
        if encoded.key and unresolved:
            raise OutcomeUnknown(next(iter(unresolved.values())), encoded.key)
        raise error

    def _probe(self, url: str) -> "Steps[_Failure | None]":
        """A frozen replica accepts connections, and would keep a stop for its whole time-out."""
        timeout = httpx.Timeout(_PROBE_TIMEOUT_S).as_dict()
        reply = yield httpx.Request("GET", f"{url}/readyz", extensions={"timeout": timeout})
        if not isinstance(reply, httpx.Response):
            failure, may_succeed = self._broken_link(reply), not _is_refused_handshake(reply)
            return replace(failure, may_have_committed=False, is_worth_retrying=may_succeed)
        if not reply.is_server_error:
            return None
        cause = "no replica is ready"
        error = self._unreachable(cause, "that etcd has a quorum")
        return _Failure(cause, error, may_have_committed=False, is_worth_retrying=True)

    def _interpret(self, kind: type[T], reply: httpx.Response | Exception | None) -> "T | _Failure":
        if not isinstance(reply, httpx.Response):
            return self._broken_link(reply)
        try:
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=kind)
            problem = msgspec.json.decode(reply.content, type=_ErrorBody).error
        except (msgspec.DecodeError, UnicodeError):
            # The parser's message is dropped, since it can quote the body, which can hold a key.
            return self._unexpected_answer(reply.status_code)
        message = self._printable(problem.message)
        error = REFUSALS.get(problem.code, Refused)(message)
        if problem.denial:
            error = ActionDenied(problem.denial.reason, problem.denial.retryable, message)
        error.code = problem.code
        if problem.code in REFUSALS or reply.is_client_error:
            is_transient = len(self._urls) > 1 and problem.code in _TRANSIENT_CODES
            return _Failure(
                message, error, may_have_committed=False, is_worth_retrying=is_transient
            )
        if problem.code == "outcome_unknown":
            return _Failure(message, error, may_have_committed=True, is_worth_retrying=True)
        return self._unexpected_answer(reply.status_code)

    def _unexpected_answer(self, status: int) -> "_Failure":
        """An answer that the API never gives, perhaps from a proxy."""
        cause = f"HTTP {status}, with a body that is not the API's"
        return _Failure(
            cause,
            self._unreachable(cause, "that both run the same release"),
            may_have_committed=not 300 <= status < 500,
            is_worth_retrying=status >= 500,
        )

    def _broken_link(self, error: Exception | None) -> "_Failure":
        cause = self._printable(str(error) or type(error).__name__)
        refused = _is_refused_handshake(error)
        unsent = refused or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        advice = "that `haltgate serve` is running"
        if refused:
            advice = (
                "HALTGATE_CA_FILE and, for mutual TLS, HALTGATE_CERT_FILE and HALTGATE_KEY_FILE"
            )
        return _Failure(
            cause,
            self._unreachable(cause, advice),
            may_have_committed=not unsent,
            # A time-out has already taken as long as the caller allowed.
            is_worth_retrying=not refused and not isinstance(error, httpx.TimeoutException),
        )

    def _unreachable(self, cause: str, advice: str) -> Unreachable:
        return Unreachable(
            f"cannot reach the control plane at {self.url} ({cause}); check the URL, and {advice}"
        )

    def _printable(self, text: str) -> str:
        """Text from the network, with no secret and nothing that could steer a terminal."""
        text = SECRET.sub("…", text.replace(self._token, "…"))
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True)
class _Failure:
    cause: str
    error: ClientError
    may_have_committed: bool
    is_worth_retrying: bool

    @property
    def is_final(self) -> bool:
        """Whether it is about the request, so that every replica would say the same."""
        return isinstance(self.error, Refused) and self.error.code not in _TRANSIENT_CODES


@dataclass(frozen=True)
class _Denial:
    reason: str
    retryable: bool


@dataclass(frozen=True)
class _Problem:
    code: str
    message: str
    denial: _Denial | None = None


@dataclass(frozen=True)
class _ErrorBody:
    error: _Problem


def _is_refused_handshake(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return bool(_REFUSED_HANDSHAKE.search(getattr(error, "reason", None) or ""))
