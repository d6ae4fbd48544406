"""`/v1/responses`: its stores, its background tasks, and the tools that the server itself runs."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from haltgate._kit.calls import Call, require_call
from haltgate._kit.stores import GrantStore
from haltgate.vllm._internals.shared.expected import require, require_hook


def gate(serving: Any) -> None:
    require(serving, "response_store", "msg_store", "event_store", "background_tasks")
    serving.response_store = GrantStore(stored=_fail_with_call)
    serving.event_store = GrantStore(read=lambda owner, reader: owner.on_refusal(reader.refuse))
    serving.msg_store = GrantStore()
    serving.background_tasks = GrantStore(stored=_cancel_with_call)
    require(serving, "tool_server")
    if serving.tool_server is not None:
        _gate_tools(serving)


def _fail_with_call(response: Any, call: Call) -> None:
    # vLLM leaves a background response as queued when the engine ends it.
    if response.status == "queued":
        call.on_refusal(lambda _: setattr(response, "status", "failed"))


def _cancel_with_call(task: "asyncio.Task[None]", call: Call) -> None:
    call.continue_in(task)


def _gate_tools(serving: Any) -> None:
    """Opening a session counts as starting a tool, since it may start a container."""
    require_hook(type(serving), "_generate_with_builtin_tools", uses=["call_tool"])
    require(serving.tool_server, "new_session")
    generate, new_session = serving._generate_with_builtin_tools, serving.tool_server.new_session

    def generate_with_gated_tools(*, context: Any, **others: Any) -> Any:
        context.call_tool = functools.partial(_once_allowed, context.call_tool)
        return generate(context=context, **others)

    @contextlib.asynccontextmanager
    async def new_session_once_allowed(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        await require_call().until_allowed()
        async with new_session(*args, **kwargs) as session:
            yield session

    serving._generate_with_builtin_tools = generate_with_gated_tools
    serving.tool_server.new_session = new_session_once_allowed


async def _once_allowed(call_tool: Callable[[], Awaitable[Any]]) -> Any:
    await require_call().until_allowed()
    return await call_tool()
