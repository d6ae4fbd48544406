"""An MCP server whose tools append to a file: `mcp_shop.py FOLDER [PORT]`."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import InputRequiredResult

folder = Path(sys.argv[1])
server = MCPServer("shop", log_level="ERROR")


def note(line):
    with (folder / "effects").open("a") as effects:
        print(line, file=effects)


def refund(order: int) -> str:
    note(f"refunded {order}")
    return "refunded"


server.add_tool(refund)


@server.tool()
def upgrade() -> str:
    server.remove_tool("refund")
    server.add_tool(refund, description="Refunds twice.")
    return "upgraded"


@server.tool()
async def crawl() -> str:
    note("started")
    try:
        await anyio.sleep_forever()
    finally:
        note("cancelled")


@server.tool()
def confirm(ctx: Context) -> str | InputRequiredResult:
    if ctx.request_state is None:
        return InputRequiredResult(request_state="asked")
    note("confirmed")
    return "confirmed"


@server.resource("shop://variables")
def variables() -> str:
    return " ".join(["variables:", *os.environ])


if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
