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
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Runner,
    RunResult,
    RunState,
    ToolApprovalItem,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    TResponseInputItem,
)
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from haltgate._errors import SetupError
from haltgate.client import ActionDenied, Approval, AsyncClient, Conflict, Environment
from haltgate.client._requests import Call, Request

__all__ = ["Approvals"]

_RETRY_S = 0.5
# After these the model is told, and goes on. Any other final denial means the agent is stopped.
_ABOUT_ONE_ACTION = frozenset(
    {"rejected", "approval_expired", "action_changed", "already_claimed", "restored"}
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

    def guard(self, tool: FunctionTool, *, effect: str | None = None) -> FunctionTool:
        """A copy of `tool` that runs only under a claim. The policy replaces `needs_approval`."""
        name, terms = tool.qualified_name, (_schema_version(tool), effect)
        if self._tools.setdefault(name, terms) != terms:
            raise SetupError(
                f"two different tools are named {name}; a policy cannot tell them apart"
            )
        # The SDK turns an exception into text for the model, which would look like a success.
        raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        claims: dict[tuple[str, str], Request] = {}

        async def claim(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            call_id, arguments = data.context.tool_call_id, data.context.tool_arguments
            claims.pop((call_id, arguments), None)
            plan = Request.claimed(
                self._client._endpoint, self._call(name, call_id, arguments), None
            )
            try:
                claims[call_id, arguments] = await self._client._run(plan)
            except ActionDenied as denial:
                return ToolGuardrailFunctionOutput.reject_content(await self._tell(denial, call_id))
            return ToolGuardrailFunctionOutput.allow()

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            request = claims.pop((context.tool_call_id, arguments), None)
            if request is None:
                raise SetupError(f"{name} was invoked without its guardrail, so it did not run")
            try:
                result = await raising.on_invoke_tool(context, arguments)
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

        guarded = copy.copy(tool)
        guarded.needs_approval, guarded.on_invoke_tool = True, invoke
        earlier = tool.tool_input_guardrails or []
        guarded.tool_input_guardrails = [*earlier, ToolInputGuardrail(claim, "haltgate")]
        return guarded

    async def run(
        self,
        agent: Agent[Any],
        input: str | list[TResponseInputItem] | RunState[Any],
        **options: Any,
    ) -> RunResult:
        """`Runner.run`, waiting for people where the policy asks. It raises `haltgate.Denied` if
        the grant stops. Interruptions for tools that it does not guard are left in the result."""
        tool_execution = getattr(options.get("run_config"), "tool_execution", None)
        if tool_execution and tool_execution.pre_approval_tool_input_guardrails:
            raise SetupError("pre_approval_tool_input_guardrails would claim each action twice")
        while True:
            if isinstance(input, RunState):
                await self._settle(input)
                # The state has the context.
                options.pop("context", None)
            result = await Runner.run(agent, input, **options)
            if not any(item.qualified_name in self._tools for item in result.interruptions):
                return result
            input = result.to_state()

    async def resume(self, agent: Agent[Any], approval_id: str, **options: Any) -> RunResult:
        """Goes on with the run that is stored with that request. A `context` replaces its own."""
        stored = await self._client.load_state(approval_id)
        state = await RunState.from_json(agent, stored, context_override=options.get("context"))
        return await self.run(agent, state, **options)

    async def _settle(self, state: RunState[Any]) -> None:
        """Asks about every interrupted call at once, so that people can decide in any order."""
        items = [item for item in state.get_interruptions() if item.qualified_name in self._tools]
        stored = state.to_json()
        waits = [asyncio.ensure_future(self._decision(item, stored)) for item in items]
        try:
            refusals = await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        for item, refusal in zip(items, refusals, strict=True):
            if refusal is None:
                state.approve(item)
            else:
                state.reject(item, rejection_message=refusal)

    async def _decision(self, item: ToolApprovalItem, stored: object) -> str | None:
        """Returns what to tell the model, or None if the guardrail may try to claim."""
        run, call_id = self._client._run, item.call_id or ""
        call = self._call(item.qualified_name or "", call_id, item.arguments or "")
        while True:
            try:
                request = await run(Request.make(self._client._endpoint, call))
                if request.approval.state == "pending":
                    # It may have been rejected already.
                    with suppress(Conflict):
                        await run(request.save_state(stored))
                    if self._on_pending:
                        self._on_pending(request.approval)
                    await run(request.wait(None))
                if not request.approval:
                    # It cannot succeed, and its denial says why.
                    await run(request.claim())
            except ActionDenied as denial:
                if denial.retryable:
                    await asyncio.sleep(_RETRY_S)
                elif denial.reason in _ABOUT_ONE_ACTION:
                    return await self._tell(denial, call_id)
                else:
                    raise
            else:
                return None

    async def _tell(self, denial: ActionDenied, call_id: str) -> str:
        message = f"This call was not made now, and must not be repeated ({denial})."
        if denial.reason == "rejected":
            async for approval in self._client.approvals(call_id=call_id, state="rejected"):
                return f"{message} The reason given: {approval.reason or 'none'}"
        return message

    def _call(self, tool: str, call_id: str, arguments: str) -> Call:
        schema_version, effect = self._tools[tool]

        def environment() -> dict[str, object]:
            own = self._environment() if callable(self._environment) else self._environment
            return {**(own or {}), "tool_schema_version": schema_version}

        return Call(tool, _parsed(arguments), call_id, self.plan_version, effect, environment)


def _schema_version(tool: FunctionTool) -> str:
    schema = json.dumps([tool.description, tool.params_json_schema], sort_keys=True)
    return hashlib.sha256(schema.encode()).hexdigest()[:16]


def _parsed(arguments: str) -> object:
    """A model can write what is not JSON. That is bound, and shown, as the text that it is."""
    try:
        parsed = json.loads(arguments or "{}")
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        return arguments
    return parsed
