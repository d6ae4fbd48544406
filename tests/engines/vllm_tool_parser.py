"""For `--tool-parser-plugin`. The small model calls no tools, so the test says when it has."""

import os

import httpx
from vllm.entrypoints.generate.base.protocol import (
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.tool_parsers import ToolParser, ToolParserManager


class Scripted(ToolParser):
    def extract_tool_calls(self, model_output, request):
        # Blocks the server's loop, so the test can act between the last token and the tool.
        turn = httpx.post(os.environ["TURN_URL"], timeout=None, trust_env=False).text
        call = ToolCall(function=FunctionCall(name="code_interpreter", arguments='{"code": "1"}'))
        calls = [call] if turn == "call" else []
        content = None if calls else model_output
        return ExtractedToolCallInformation(
            tools_called=bool(calls), tool_calls=calls, content=content
        )


ToolParserManager.register_module("scripted", module=Scripted)
