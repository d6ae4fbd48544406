"""A tool server on loopback, for vLLM's `--tool-server`, that notes what it is asked to do."""

import asyncio
import contextlib
import queue
import threading
from pathlib import Path

import uvicorn
from harness import TIMEOUT_S, free_port, until
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

TOOLS = [{"type": "code_interpreter", "container": {"type": "auto"}}]


class ToolServer:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        #: The tool's runs, and those that were abandoned half way.
        self.runs = self.abandoned = 0
        self.may_return = threading.Event()
        self._turns = queue.SimpleQueue()
        mcp = MCPServer("python", instructions="Runs nothing.")
        mcp.tool(name="python")(self._run)
        mcp.custom_route("/turn", ["POST"])(self._end_turn)
        host, port = self.address.split(":")
        config = uvicorn.Config(
            mcp.sse_app(), host, int(port), log_level="error", timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        until(lambda: self._server.started, "the tool server")
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(TIMEOUT_S)

    @property
    def flags(self):
        parser = Path(__file__).with_name("vllm_tool_parser.py")
        flags = [f"--tool-server={self.address}", "--enable-auto-tool-choice"]
        return [*flags, f"--tool-parser-plugin={parser}", "--tool-call-parser=scripted"]

    @property
    def env(self):
        return {
            "TURN_URL": f"http://{self.address}/turn",
            "VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT": "1",
        }

    def call_tool_after(self, action):
        """Ends the model's next turn in a tool call, and runs `action` just before vLLM sees it."""
        self.runs = self.abandoned = 0
        self.may_return.set()
        self._turns.put(action)

    async def _end_turn(self, _request):
        with contextlib.suppress(queue.Empty):
            self._turns.get_nowait()()
            return Response("call")
        return Response("answer")

    async def _run(self, code: str) -> str:
        self.runs += 1
        try:
            while not self.may_return.is_set():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        return code
