"""An agent's side of one approval, as steps. Only a claim that succeeds lets an action run."""

import asyncio
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from haltgate._json import loads_unambiguous
from haltgate.client._approvals import route
from haltgate.client._encoding import RUN_BYTES, Fields
from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._errors import (
    ActionDenied,
    ClientError,
    Invalid,
    NotFound,
    Refused,
    Unreachable,
)
from haltgate.client._results import Approval, RunState
from haltgate.client._times import Duration, milliseconds
from haltgate.client._unfinished import StillRunning

#: Where an action would run. A function is called when the action is asked for, and again when it
#: is claimed, so that a change in between voids the approval.
Environment = Mapping[str, object] | Callable[[], Mapping[str, object]]

#: These are raised within the steps that they interrupt, which may take a last one.
INTERRUPTIONS = (asyncio.CancelledError, KeyboardInterrupt)

# Short enough that a proxy in between does not take the request for dead.
_POLL_S = 20.0
_RETRY_S = 0.5
# Nobody has said no to these, so the action may be asked for again.
_OUTDATED_REASONS = ("policy_changed", "approval_expired", "action_changed")
# Process ids come round again, above all in containers.
_IMPORT_ID = secrets.token_hex(8)

_log = logging.getLogger("haltgate")


@dataclass(frozen=True)
class ProposedAction:
    """An action as the agent has it. Its arguments are read afresh each time that it is sent."""

    tool: str
    arguments: object
    call_id: str
    plan_version: str | None = None
    effect: str | None = None
    environment: Environment | None = None

    def body(self) -> Fields:
        environment = self.environment() if callable(self.environment) else self.environment
        fields = {**vars(self), "environment": dict(environment or {})}
        return {"action": as_json("the action", fields), "process": f"{_IMPORT_ID}:{os.getpid()}"}


@dataclass
class ApprovalRequest:
    endpoint: Endpoint
    action: ProposedAction
    approval: Approval

    @classmethod
    def make(
        cls, endpoint: Endpoint, action: ProposedAction, *, claim: bool = False
    ) -> "Steps[ApprovalRequest]":
        """With `claim`, an action that the policy approves at once is claimed in the same write."""
        body = {**action.body(), "claim": True} if claim else action.body()
        return cls(endpoint, action, (yield from endpoint.post(Approval, "approvals", body)))

    @classmethod
    def claimed(
        cls,
        endpoint: Endpoint,
        action: ProposedAction,
        timeout: Duration | None,
        earlier: Approval | None = None,
        *,
        is_new_call: bool = False,
        on_pending: Callable[[Approval], object] | None = None,
    ) -> "Steps[ApprovalRequest]":
        """Asks, waits and claims. It waits out a pause, and asks again under a new policy.

        A request that was made `earlier` is tried first: asking again would undo its withdrawal.
        If the call id is new, nobody else knows it. So the request claims as it asks, and is
        withdrawn if this gives up. `on_pending` is called before the wait for a new request.
        """
        deadline = _deadline(timeout)
        request = None if earlier is None else cls(endpoint, action, earlier)
        try:
            while True:
                try:
                    if request is None or not (yield from request._claim_unless_outdated(deadline)):
                        request = yield from cls.make(endpoint, action, claim=is_new_call)
                        if is_new_call and request.approval.state == "unknown":
                            return request
                        if on_pending and request.approval.state == "pending":
                            on_pending(request.approval)
                        yield from request._claim_once_decided(deadline)
                except ActionDenied as denial:
                    if not denial.retryable or time.monotonic() >= deadline:
                        raise
                    yield _RETRY_S
                else:
                    return request
        except (Exception, *INTERRUPTIONS):
            if is_new_call and request is not None:
                yield from request.abandon()
            raise

    def abandon(self) -> Steps[None]:
        """Withdraws it if it is open, so that nobody decides it in vain and it holds no tokens."""
        if self.approval.state in ("pending", "approved"):
            try:
                yield from self._post("withdraw", {"reason": "the agent no longer waits for it"})
            except ClientError as failure:
                _log.warning("the request %s was not withdrawn: %s", self.approval.id, failure)

    def wait(self, timeout: Duration | None) -> Steps[Approval]:
        return self._wait_until(_deadline(timeout))

    def claim(self) -> Steps[Approval]:
        try:
            return (yield from self._post("claim", self.action.body()))
        except ActionDenied:
            # The denial is the answer, whether or not `state` can be brought up to date.
            try:
                self.approval = yield from self.endpoint.read(Approval, route(self.approval.id))
            except ClientError:
                _log.debug("cannot read the denied action %s", self.approval.id)
            raise

    def finish(self, succeeded: bool, detail: str | None) -> Steps[Approval]:
        return self._post("outcome", {"succeeded": succeeded, "detail": detail})

    def report(self, error: Exception | None) -> Steps[None]:
        """`finish`, where a failure must not hide the tool's own result, nor invite a repeat."""
        if isinstance(error, StillRunning):
            return
        try:
            # An exception's text can hold secrets.
            yield from self.finish(error is None, None if error is None else type(error).__name__)
        except ClientError as failure:
            _log.warning("the action %s ran, but stays unknown: %s", self.approval.id, failure)

    def save_run(self, state: object) -> Steps[Approval]:
        body = {"state": as_json("the state", state)}
        target = route(self.approval.id, "run")
        self.approval = yield from self.endpoint.post(Approval, target, body, limit=RUN_BYTES)
        return self.approval

    def _claim_once_decided(self, deadline: float) -> Steps[Approval]:
        if self.approval.state == "pending":
            yield from self._wait_until(deadline)
        return (yield from self.claim())

    def _claim_unless_outdated(self, deadline: float) -> Steps[bool]:
        try:
            yield from self._claim_once_decided(deadline)
        except ActionDenied as denial:
            if denial.reason not in _OUTDATED_REASONS:
                raise
            return False
        except NotFound:
            return False
        return True

    def _post(self, step: str, body: Fields) -> Steps[Approval]:
        self.approval = yield from self.endpoint.post(Approval, route(self.approval.id, step), body)
        return self.approval

    def _wait_until(self, deadline: float) -> Steps[Approval]:
        """It outlasts a restart of the control plane."""
        while True:
            poll_s = min(_POLL_S, max(0.0, deadline - time.monotonic()))
            query = {"wait_ms": math.ceil(poll_s * 1000)}
            try:
                self.approval = yield from self.endpoint.read(
                    Approval, route(self.approval.id), query, extra_s=poll_s
                )
            except (Refused, Unreachable) as error:
                is_transient = isinstance(error, Unreachable) or error.code in (
                    "busy",
                    "unavailable",
                )
                if not is_transient or time.monotonic() >= deadline:
                    raise
                yield _RETRY_S
            else:
                if self.approval.state != "pending" or time.monotonic() >= deadline:
                    return self.approval


def load_run(endpoint: Endpoint, id: str) -> Steps[Any]:
    return (yield from endpoint.read(RunState, route(id, "run"))).state


def new_call_id() -> str:
    return secrets.token_hex(16)


def _deadline(timeout: Duration | None) -> float:
    if timeout is None:
        return math.inf
    return time.monotonic() + milliseconds("timeout", timeout) / 1000


def as_json(what: str, value: object) -> object:
    """A copy in JSON's own types. NaN is refused, since an approver would be shown null, and so
    are keys such as 1 and "1", of which they would be shown one."""
    try:
        plain = msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_plain)
        json.dumps(plain, allow_nan=False)
        loads_unambiguous(msgspec.json.encode(value, enc_hook=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"{what} cannot be written as JSON: {error}") from None
    return plain


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # A pydantic model, which this package does not depend on.
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json")
    raise TypeError(f"{type(value).__name__} is no JSON type; `guard` can `ignore` a parameter")
