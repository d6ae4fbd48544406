"""Puts the function tools of the OpenAI Agents SDK behind approvals.

    approvals = Approvals(haltgate.AsyncClient(url, key), environment={"workspace": "shop"})
    agent = Agent(name="support", tools=[approvals.guard(refund)])
    result = await approvals.run(agent, "Refund order 7")

The SDK's own approval only pauses the run. What lets a tool run is the claim, which is made in the
tool's last input guardrail: the SDK runs that on every resumption, in any process.
"""

import copy
import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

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
from haltgate._tool_calls import (
    explain,
    scoped,
    version_of,
    with_schema,
)
from haltgate.client import (
    ActionDenied,
    Approval,
    AsyncClient,
    Environment,
)
from haltgate.client._requests import ApprovalRequest, ProposedAction
from haltgate.client._unfinished import refuse_unfinished
from haltgate.openai_agents._stored_runs import unpack
from haltgate.openai_agents._turn import MALFORMED, Turn

__all__ = ["Approvals"]

#: By the model's call id: what this run has asked for, and its tools have yet to claim.
_requests: ContextVar[dict[str, ApprovalRequest]] = ContextVar("requests")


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

    def guard(self, tool: FunctionTool, *, effect: str | None = None) -> FunctionTool:
        """A copy of `tool` that runs only under a claim. The policy replaces `needs_approval`."""
        name, definition = (
            tool.qualified_name,
            (version_of(tool.description, tool.params_json_schema), effect),
        )
        if self._tools.setdefault(name, definition) != definition:
            raise SetupError(
                f"two different tools are named {name}; a policy cannot tell them apart"
            )
        # The SDK turns an exception into text for the model, which would look like a success.
        raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        #: By the identity of the call's context, which each entry keeps alive.
        claims: dict[int, tuple[ToolContext[Any], str, ApprovalRequest]] = {}

        async def claim(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            context = data.context
            known = _requests.get({}).pop(context.tool_call_id, None)
            call_id = known.action.call_id if known else scoped(context.tool_call_id)
            action = self._action_of(name, call_id, context.tool_arguments)
            if action is None:
                return ToolGuardrailFunctionOutput.reject_content(MALFORMED)
            earlier = known.approval if known else None
            steps = ApprovalRequest.claimed(
                self._client._endpoint,
                action,
                None,
                earlier,
                is_new_call=not known,
                on_pending=self._on_pending,
            )
            try:
                claims[id(context)] = (
                    context,
                    context.tool_arguments,
                    await self._client._run(steps),
                )
            except ActionDenied as denial:
                return ToolGuardrailFunctionOutput.reject_content(explain(denial))
            return ToolGuardrailFunctionOutput.allow()

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            _, claimed_arguments, request = claims.pop(id(context), (None, None, None))
            if request is None or claimed_arguments != arguments:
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
        deserializer = None if context is None else lambda _: value
        state = await RunState.from_json(
            agent, run, context_override=context, context_deserializer=deserializer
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
            requests = {}
            if isinstance(input, RunState):
                requests = await self._decide_interruptions(input, asked)
                # The state has the context.
                options.pop("context", None)
            outer = _requests.set(requests)
            try:
                result = await Runner.run(agent, input, **options)
            except UserError as error:
                # The SDK wraps what a guardrail raises.
                if isinstance(error.__cause__, HaltgateError):
                    raise error.__cause__ from None
                raise
            finally:
                _requests.reset(outer)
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
    ) -> dict[str, ApprovalRequest]:
        """`asked` has the approval of each call id that an earlier process asked about."""
        items = {
            item.call_id or "": item for item in state.get_interruptions() if self._is_guarded(item)
        }
        turn = Turn(self._client, self._on_pending, state.to_json(), asked)
        for call_id, item in items.items():
            tool, arguments = item.qualified_name or "", item.arguments or ""
            await turn.add(call_id, self._action_of(tool, scoped(call_id), arguments))
        await turn.await_decisions()
        for call_id, item in items.items():
            if call_id in turn.refusals:
                state.reject(item, rejection_message=turn.refusals[call_id])
            else:
                state.approve(item)
        return turn.requests

    def _action_of(self, tool: str, call_id: str, arguments: str) -> ProposedAction | None:
        schema_version, effect = self._tools[tool]
        parsed, environment = _parsed(arguments), with_schema(self._environment, schema_version)
        if parsed is None:
            return None
        return ProposedAction(tool, parsed, call_id, self.plan_version, effect, environment)


def _parsed(arguments: str) -> object:
    """None unless it is a JSON object. No field could be redacted from anything else, and the
    tool's own parser might take the other value of a repeated key."""
    try:
        parsed = loads_unambiguous(arguments or "{}")
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
