"""A model on loopback that runs a list of shell commands, in Anthropic's and OpenAI's protocols."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedModel(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commands = []
        #: What it was last told of its calls.
        self.results = []
        #: Called with the results so far, before each answer.
        self.on_turn = lambda results: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def next_command(self, results):
        self.results = [json.dumps(it) for it in results]
        self.on_turn(self.results)
        return next(iter(self.commands[len(results) :]), None)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.as_openai if self.path.endswith("/responses") else self.as_anthropic
        events = (f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in answer(request))
        body = "".join(events).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def as_anthropic(self, request):
        parts = [it["content"] for it in request["messages"] if isinstance(it["content"], list)]
        results = [it["content"] for part in parts for it in part if it["type"] == "tool_result"]
        command = request.get("tools") and self.server.next_command(results)
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(results)}", "type": "message", "role": "assistant"}
        message |= {"model": request["model"], "content": [], "usage": usage}
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        if command:
            block = {"type": "tool_use", "id": f"toolu_{len(results)}", "name": "Bash", "input": {}}
            arguments = {"command": command, "description": f"Step {len(results)}"}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        stop = {"stop_reason": "tool_use" if command else "end_turn"}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]

    def as_openai(self, request):
        outputs = [it for it in request["input"] if it.get("type") == "function_call_output"]
        command = self.server.next_command([it["output"] for it in outputs])
        content = [{"type": "output_text", "text": "Done."}]
        item = {"type": "message", "role": "assistant", "id": "msg", "content": content}
        if command:
            item = {"type": "function_call", "call_id": f"call_{len(outputs)}"}
            item |= {"name": "exec_command", "arguments": json.dumps({"cmd": command})}
        response = {"id": f"resp_{len(outputs)}"}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]

    def log_message(self, *_):
        pass
