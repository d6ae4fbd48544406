"""Puts the function tools of the OpenAI Agents SDK behind approvals.

    approvals = Approvals(haltgate.AsyncClient(url, key), environment={"workspace": "shop"})
    agent = Agent(name="support", tools=[approvals.guard(refund)])
    result = await approvals.run(agent, "Refund order 7")

The SDK's own approval only pauses the run. What lets a tool run is the claim, which is made in the
tool's last input guardrail: the SDK runs that on every resumption, in any process.
"""

import asyncio
import copy
import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from agents import (
    Agent,
    FunctionTool,
    RunContextWrapper,
    Runner,
    RunResult,
    RunState,
    ToolApprovalItem,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    TResponseInputItem,
    UserError,
)
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from haltgate._errors import HaltgateError, SetupError
from haltgate._json import loads_unambiguous
from haltgate._stored_runs import Run, pack, unpack
from haltgate.client import (
    ActionDenied,
    Approval,
    AsyncClient,
    Conflict,
    Environment,
    Invalid,
    LimitExceeded,
    NotFound,
)
from haltgate.client._requests import ApprovalRequest, ProposedAction
from haltgate.client._unfinished import refuse_unfinished

__all__ = ["Approvals"]

_log = logging.getLogger("haltgate")

_RETRY_S = 0.5
_MALFORMED = "This call was not made: its arguments are not a JSON object, or repeat a key."
_NO_RECORD = "This call may have been made long ago, and must not be repeated."
_WITHDRAWAL_REASONS = frozenset({"withdrawn", "approver_revoked"})
# After these the model is told, and goes on.
_REASONS_ABOUT_ONE_ACTION = frozenset(
    {
        "rejected",
        "approval_expired",
        "action_changed",
        "already_claimed",
        "restored",
        *_WITHDRAWAL_REASONS,
    }
)


class Approvals:
    """Guards tools, and runs agents that have them, under the key of `client`.

    The version of each tool's schema joins `environment`. `on_pending` is called with each request
    that waits for a person, once the run is stored with it.
    """

    def __init__(
        self,
        client: AsyncClient,
        *,
        environment: Environment | None = None,
        plan_version: str | None = None,
        on_pending: Callable[[Approval], object] | None = None,
    ) -> None:
        self.plan_version = plan_version
        self._client = client
        self._environment = environment
        self._on_pending = on_pending
        #: The version of its schema and its expected effect, by tool.
        self._tools: dict[str, tuple[str, str | None]] = {}
        self._invokers: list[object] = []
        #: By call id, for as long as the run that asked holds them.
        self._requests: WeakValueDictionary[str, ApprovalRequest] = WeakValueDictionary()

    def guard(self, tool: FunctionTool, *, effect: str | None = None) -> FunctionTool:
        """A copy of `tool` that runs only under a claim. The policy replaces `needs_approval`."""
        name, definition = tool.qualified_name, (_schema_version(tool), effect)
        if self._tools.setdefault(name, definition) != definition:
            raise SetupError(
                f"two different tools are named {name}; a policy cannot tell them apart"
            )
        # The SDK turns an exception into text for the model, which would look like a success.
        raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        claims: dict[tuple[str, str], ApprovalRequest] = {}

        async def claim(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            call_id, arguments = data.context.tool_call_id, data.context.tool_arguments
            claims.pop((call_id, arguments), None)
            action = self._action_of(name, call_id, arguments)
            if action is None:
                return ToolGuardrailFunctionOutput.reject_content(_MALFORMED)
            known = self._requests.pop(call_id, None)
            earlier = None if known is None else known.approval
            try:
                steps = ApprovalRequest.claimed(self._client._endpoint, action, None, earlier)
                claims[call_id, arguments] = await self._client._run(steps)
            except ActionDenied as denial:
                return ToolGuardrailFunctionOutput.reject_content(
                    await self._explain_denial(denial, call_id)
                )
            return ToolGuardrailFunctionOutput.allow()

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            request = claims.pop((context.tool_call_id, arguments), None)
            if request is None:
                raise SetupError(f"{name} was invoked without its guardrail, so it did not run")
            try:
                result = await raising.on_invoke_tool(context, arguments)
                refuse_unfinished(name, result)
            except Exception as error:
                await self._client._run(request.report(error))
                message = await maybe_invoke_function_tool_failure_error_function(
                    function_tool=tool, context=context, error=error
                )
                if message is None:
                    raise
                return message
            await self._client._run(request.report(None))
            return result

        self._invokers.append(invoke)
        guarded = copy.copy(tool)
        guarded.needs_approval, guarded.on_invoke_tool = True, invoke
        own = tool.tool_input_guardrails or []
        guarded.tool_input_guardrails = [*own, ToolInputGuardrail(claim, "haltgate")]
        return guarded

    async def run(
        self,
        agent: Agent[Any],
        input: str | list[TResponseInputItem] | RunState[Any],
        **options: Any,
    ) -> RunResult:
        """`Runner.run`, waiting for people where the policy asks. It raises `haltgate.Denied` if
        the grant stops. Interruptions for tools that it does not guard are left in the result."""
        return await self._run(agent, input, {}, options)

    async def resume(self, agent: Agent[Any], approval_id: str, **options: Any) -> RunResult:
        """Goes on with the run that is stored with that request. A `context` replaces its own,
        and is needed unless that was a dict of JSON's own types."""
        context = options.get("context")
        stored = await self._client.load_run(approval_id)
        run, asked = unpack(stored, has_context=context is not None)
        # Only the deserializer reaches the runs of agents that are used as tools.
        value = context.context if isinstance(context, RunContextWrapper) else context
        replace = None if context is None else lambda _: value
        state = await RunState.from_json(
            agent, run, context_override=context, context_deserializer=replace
        )
        return await self._run(agent, state, asked, options)

    async def _run(
        self,
        agent: Agent[Any],
        input: str | list[TResponseInputItem] | RunState[Any],
        asked: dict[str, str],
        options: dict[str, Any],
    ) -> RunResult:
        tool_execution = getattr(options.get("run_config"), "tool_execution", None)
        if tool_execution and tool_execution.pre_approval_tool_input_guardrails:
            raise SetupError("pre_approval_tool_input_guardrails would claim each action twice")
        while True:
            if isinstance(input, RunState):
                requests = await self._decide_interruptions(input, asked)
                self._requests.update({request.action.call_id: request for request in requests})
                # The state has the context.
                options.pop("context", None)
            try:
                result = await Runner.run(agent, input, **options)
            except UserError as error:
                # The SDK wraps what a guardrail raises.
                if isinstance(error.__cause__, HaltgateError):
                    raise error.__cause__ from None
                raise
            if not any(map(self._is_guarded, result.interruptions)):
                return result
            input, asked = result.to_state(), {}

    def _is_guarded(self, item: ToolApprovalItem) -> bool:
        """Another agent may have an unguarded tool of the same name."""
        tools = [tool for tool in item.agent.tools if isinstance(tool, FunctionTool)]
        named = [tool for tool in tools if tool.qualified_name == item.qualified_name]
        return bool(named) and all(tool.on_invoke_tool in self._invokers for tool in named)

    async def _decide_interruptions(
        self, state: RunState[Any], asked: dict[str, str]
    ) -> list[ApprovalRequest]:
        """`asked` has the approval of each call id that an earlier process asked about."""
        items = {
            item.call_id or "": item for item in state.get_interruptions() if self._is_guarded(item)
        }
        refusals: dict[str, str] = {}
        actions = []
        for call_id, item in items.items():
            if action := self._action_of(item.qualified_name or "", call_id, item.arguments or ""):
                actions.append(action)
            else:
                refusals[call_id] = _MALFORMED
        while True:
            try:
                requests = await self._await_decisions(actions, state.to_json(), asked, refusals)
                break
            except ActionDenied as denial:
                if not denial.retryable:
                    raise
                await asyncio.sleep(_RETRY_S)
        for call_id, item in items.items():
            if call_id in refusals:
                state.reject(item, rejection_message=refusals[call_id])
            else:
                state.approve(item)
        return requests

    async def _await_decisions(
        self,
        actions: list[ProposedAction],
        run: Run,
        asked: dict[str, str],
        refusals: dict[str, str],
    ) -> list[ApprovalRequest]:
        """Asks about every call first, so that people can decide in any order."""
        perform, requests = self._client._run, []
        for call_id, approval_id in asked.items():
            if refusal := await self._why_not_ask_again(approval_id):
                refusals.setdefault(call_id, refusal)
        for action in [each for each in actions if each.call_id not in refusals]:
            try:
                requests.append(await perform(ApprovalRequest.make(self._client._endpoint, action)))
                asked[action.call_id] = requests[-1].approval.id
            except ActionDenied as denial:
                refusals[action.call_id] = await self._explain_denial(denial, action.call_id)
            except (Invalid, LimitExceeded) as error:
                # The model's arguments may be at fault, unless they were accepted before.
                if action.call_id in asked:
                    raise
                _log.warning("a call of %s was not made: %s", action.tool, error)
                refusals[action.call_id] = f"This call was not made: {error}."
        for request in requests:
            if request.approval.state == "pending":
                await self._store_and_notify(request, run, asked)
        for request in requests:
            try:
                if request.approval.state == "pending":
                    await perform(request.wait(None))
                if not request.approval:
                    # It cannot succeed, and its denial says why.
                    await perform(request.claim())
            except ActionDenied as denial:
                refusals[request.action.call_id] = await self._explain_denial(
                    denial, request.action.call_id
                )
        return requests

    async def _store_and_notify(
        self, request: ApprovalRequest, run: Run, asked: dict[str, str]
    ) -> None:
        if not request.approval.has_run_state:
            # It may have been rejected already.
            with suppress(Conflict):
                await self._client._run(request.save_run(pack(run, asked)))
        if self._on_pending:
            self._on_pending(request.approval)

    async def _why_not_ask_again(self, approval_id: str) -> str | None:
        """The policy would rule afresh, though the tool may have run or a person has said no."""
        try:
            approval = await self._client.approval(approval_id)
        except NotFound:
            return _NO_RECORD
        return (
            _not_made(approval.void_because)
            if approval.void_because in _WITHDRAWAL_REASONS
            else None
        )

    async def _explain_denial(self, denial: ActionDenied, call_id: str) -> str:
        """What the model hears of a denial. One that is not about this call is raised again."""
        if denial.reason not in _REASONS_ABOUT_ONE_ACTION:
            raise denial
        message = _not_made(denial)
        if denial.reason == "rejected":
            async for approval in self._client.approvals(call_id=call_id, state="rejected"):
                return f"{message} The reason given: {approval.reason or 'none'}"
        return message

    def _action_of(self, tool: str, call_id: str, arguments: str) -> ProposedAction | None:
        schema_version, effect = self._tools[tool]

        def environment() -> dict[str, object]:
            own = self._environment() if callable(self._environment) else self._environment
            return {**(own or {}), "tool_schema_version": schema_version}

        parsed = _parsed(arguments)
        if parsed is None:
            return None
        return ProposedAction(tool, parsed, call_id, self.plan_version, effect, environment)


def _not_made(cause: object) -> str:
    return f"This call was not made now, and must not be repeated ({cause})."


def _schema_version(tool: FunctionTool) -> str:
    schema = json.dumps([tool.description, tool.params_json_schema], sort_keys=True)
    return hashlib.sha256(schema.encode()).hexdigest()[:16]


def _parsed(arguments: str) -> object:
    """None unless it is a JSON object. No field could be redacted from anything else, and the
    tool's own parser might take the other value of a repeated key."""
    try:
        parsed = loads_unambiguous(arguments or "{}")
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
