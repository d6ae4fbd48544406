"""Asks about the calls at which a run has paused, stores the run, and waits for the decisions."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from haltgate._tool_calls import WITHDRAWAL_REASONS, explain, not_made
from haltgate.client import (
    ActionDenied,
    Approval,
    AsyncClient,
    Conflict,
    Invalid,
    LimitExceeded,
    NotFound,
)
from haltgate.client._requests import INTERRUPTIONS, ApprovalRequest, ProposedAction
from haltgate.openai_agents._stored_runs import Run, pack

_log = logging.getLogger("haltgate")

_RETRY_S = 0.5
MALFORMED = "This call was not made: its arguments are not a JSON object, or repeat a key."
_NO_RECORD = "This call may have been made long ago, and must not be repeated."


@dataclass
class Turn:
    """The guarded calls at which a run has paused. Each table is by the model's call id."""

    client: AsyncClient
    on_pending: Callable[[Approval], object] | None
    run: Run
    asked: dict[str, str]
    actions: dict[str, ProposedAction] = field(default_factory=dict)
    requests: dict[str, ApprovalRequest] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    async def add(self, call_id: str, action: ProposedAction | None) -> None:
        if action is None:
            self.refusals[call_id] = MALFORMED
        elif call_id not in self.asked:
            self.actions[call_id] = action
        elif (earlier := await self._earlier_request(call_id)) is not None:
            self.actions[call_id] = replace(action, call_id=earlier.action.call_id)

    async def await_decisions(self) -> None:
        """If it fails before the run is stored, nobody can resume it, so it withdraws."""
        is_resumed = bool(self.asked)
        try:
            while not await self._ask_and_wait():
                await asyncio.sleep(_RETRY_S)
        except (Exception, *INTERRUPTIONS):
            if not (is_resumed or any(it.approval.has_run_state for it in self.requests.values())):
                for request in self.requests.values():
                    await self.client._run(request.abandon())
            raise

    async def _ask_and_wait(self) -> bool:
        """Asks about every call first, so that people can decide in any order. It is false if
        a pause or a new policy got in the way."""
        try:
            for call_id in list(self.actions):
                await self._ask(call_id)
            for request in self.requests.values():
                if request.approval.state == "pending":
                    await self._store_and_notify(request)
            for call_id, request in self.requests.items():
                await self._wait(call_id, request)
        except ActionDenied as denial:
            if not denial.retryable:
                raise
            return False
        return True

    async def _ask(self, call_id: str) -> None:
        if call_id in self.requests:
            await self._earlier_request(call_id)
        if call_id in self.refusals:
            self.requests.pop(call_id, None)
            return
        action = self.actions[call_id]
        try:
            request = await self.client._run(ApprovalRequest.make(self.client._endpoint, action))
            self.requests[call_id], self.asked[call_id] = request, request.approval.id
        except ActionDenied as denial:
            self.refusals[call_id] = explain(denial)
        except (Invalid, LimitExceeded) as error:
            # The model's arguments may be at fault, unless they were accepted before.
            if call_id in self.asked:
                raise
            _log.warning("a call of %s was not made: %s", action.tool, error)
            self.refusals[call_id] = f"This call was not made: {error}."

    async def _store_and_notify(self, request: ApprovalRequest) -> None:
        if not request.approval.has_run_state:
            # It may have been rejected already.
            with suppress(Conflict):
                await self.client._run(request.save_run(pack(self.run, self.asked)))
        if self.on_pending:
            self.on_pending(request.approval)

    async def _wait(self, call_id: str, request: ApprovalRequest) -> None:
        try:
            if request.approval.state == "pending":
                await self.client._run(request.wait(None))
            if not request.approval:
                # It cannot succeed, and its denial says why.
                await self.client._run(request.claim())
        except ActionDenied as denial:
            self.refusals[call_id] = explain(denial)

    async def _earlier_request(self, call_id: str) -> Approval | None:
        """It refuses the call if the tool may have run or a person has said no, since the policy
        would rule afresh."""
        try:
            approval = await self.client.approval(self.asked[call_id])
        except NotFound:
            self.refusals.setdefault(call_id, _NO_RECORD)
            return None
        if approval.void_because in WITHDRAWAL_REASONS:
            self.refusals.setdefault(call_id, not_made(approval.void_because))
        return approval
