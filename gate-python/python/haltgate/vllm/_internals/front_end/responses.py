"""`/v1/responses`: its stores, its background tasks, and the tools that the server itself runs."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from haltgate._kit.calls import require_call
from haltgate._kit.stores import GrantStore, separate_responses
from haltgate.vllm._internals.shared.expected import require, require_hook


def gate(serving: Any) -> None:
    require(serving, "response_store", "msg_store", "event_store", "background_tasks")
    separate_responses(serving)
    serving.event_store = GrantStore(read=lambda owner, reader: owner.on_refusal(reader.refuse))
    require(serving, "tool_server")
    if serving.tool_server is not None:
        _gate_tools(serving)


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
