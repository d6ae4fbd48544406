"""Puts the tools of LangChain agents and LangGraph graphs behind approvals.

    approvals = ApprovalMiddleware(haltgate.Client(url, key), environment={"workspace": "shop"})
    agent = create_agent(model, tools, middleware=[approvals], checkpointer=saver)

An interrupt only pauses the graph, and the value that resumes it counts for nothing. What lets a
tool run is the claim, which is made each time that the node runs, in any process.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, interrupt

from haltgate._tool_calls import explain, scoped, version_of, with_schema
from haltgate.client import (
    ActionDenied,
    Approval,
    AsyncClient,
    Client,
    Environment,
    Invalid,
    LimitExceeded,
)
from haltgate.client._endpoint import Steps
from haltgate.client._requests import ApprovalRequest, ProposedAction
from haltgate.client._results import ApprovalPage

__all__ = ["ApprovalMiddleware"]

_Result = ToolMessage | Command[Any]


class ApprovalMiddleware(AgentMiddleware[Any, Any]):
    """Every tool call asks under the key of `client`. Put it last, so that no other middleware
    changes a call after its claim. A `ToolNode` takes `wrap_tool_call` and `awrap_tool_call`.

    `on_pending` is called with each new request that waits for a person.
    """

    def __init__(
        self,
        client: Client | AsyncClient,
        *,
        environment: Environment | None = None,
        plan_version: str | None = None,
        on_pending: Callable[[Approval], object] | None = None,
    ) -> None:
        super().__init__()
        self.plan_version = plan_version
        self._blocking, self._awaitable = client._as(Client), client._as(AsyncClient)
        self._endpoint = client._endpoint
        self._environment = environment
        self._on_pending = on_pending

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        claim = self._blocking._run(self._claim(request))
        if isinstance(claim, ToolMessage):
            return claim
        try:
            result = handler(request)
        except Exception as error:
            self._blocking._run(claim.report(error))
            raise
        self._blocking._run(claim.report(_error_in(result)))
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        claim = await self._awaitable._run(self._claim(request))
        if isinstance(claim, ToolMessage):
            return claim
        try:
            result = await handler(request)
        except Exception as error:
            await self._awaitable._run(claim.report(error))
            raise
        await self._awaitable._run(claim.report(_error_in(result)))
        return result

    def _claim(self, request: ToolCallRequest) -> Steps[ApprovalRequest | ToolMessage]:
        """The claim, or what the model is told in its place. It raises if the grant has stopped."""
        call, scope = request.tool_call, _scope(request)
        interrupts = scope is not None and _runs_alone(request)

        def pause(approval: Approval) -> None:
            if interrupts:
                interrupt({"haltgate_approval": approval.id, "tool": call["name"]})

        def on_pending(approval: Approval) -> None:
            if self._on_pending:
                self._on_pending(approval)
            pause(approval)

        call_id, earlier = scoped(call["id"] or "", scope), None
        while scope is not None:
            page = yield from self._endpoint.read(ApprovalPage, "approvals", {"call_id": call_id})
            # LangGraph gives out resume values by position, so each earlier pause takes its own.
            # Otherwise an interrupt within the tool would be answered with one of them.
            for approval in reversed(page.approvals):
                if approval.deadline is not None:
                    pause(approval)
            earlier = next(iter(page.approvals), None)
            if earlier is None or earlier.detail != GraphInterrupt.__name__:
                break
            # The tool itself was interrupted, and will run from its start: that is a new action.
            # The next resume values are the tool's, so from here on a request waits in place.
            call_id, interrupts = scoped(call["id"] or "", earlier.id), False

        schema = request.tool and convert_to_openai_tool(request.tool)
        environment = with_schema(self._environment, version_of(schema))
        action = ProposedAction(
            call["name"], call["args"], call_id, self.plan_version, None, environment
        )
        try:
            return (
                yield from ApprovalRequest.claimed(
                    self._endpoint,
                    action,
                    None,
                    earlier,
                    is_new_call=scope is None,
                    on_pending=on_pending,
                )
            )
        except ActionDenied as denial:
            text = explain(denial)
        except (Invalid, LimitExceeded) as error:
            text = f"This call was not made: {error}."
        return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


class ToolError(Exception):
    """The tool's failure came back as a message."""


def _error_in(result: _Result) -> Exception | None:
    return ToolError() if isinstance(result, ToolMessage) and result.status == "error" else None


def _scope(request: ToolCallRequest) -> str | None:
    """The same whenever this step is run again from its checkpoint. None if there is none."""
    settings = request.runtime.config.get("configurable", {})
    if not settings.get("__pregel_checkpointer"):
        return None
    return version_of(
        str(settings["thread_id"]), settings["checkpoint_ns"], request.tool_call["id"]
    )


def _runs_alone(request: ToolCallRequest) -> bool:
    """An interrupt drops the results of the other calls in its task, and they cannot run twice."""
    if (
        request.runtime.config.get("metadata", {}).get("langgraph_path", ("",))[0]
        == "__pregel_push"
    ):
        return True
    state = request.state
    messages = (
        state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
    )
    replies = (
        [it for it in messages if isinstance(it, AIMessage)] if isinstance(messages, list) else []
    )
    return bool(replies) and len(replies[-1].tool_calls) == 1
