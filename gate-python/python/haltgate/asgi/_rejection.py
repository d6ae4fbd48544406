"""What a client is told instead of the app's answer."""

import json
from dataclasses import dataclass

from haltgate._native import Refusal
from haltgate.asgi._types import Scope, Send

_POLICY_VIOLATION = 1008
_TRY_AGAIN_LATER = 1013


@dataclass(frozen=True)
class Rejection:
    code: str
    status: int
    headers: list[tuple[str, str]]
    body: str

    @classmethod
    def refusing(
        cls, reason: str, message: str | None = None, *, resets_at: int | None = None
    ) -> "Rejection":
        """The gate's refusal, with a more exact message if there is one."""
        refusal = Refusal(reason, resets_at)
        body = json.loads(refusal.body)
        if message:
            body["error"]["message"] = f"Haltgate refused this request ({reason}): {message}"
        return cls(reason, refusal.status, refusal.headers, json.dumps(body))

    @classmethod
    def invalid(cls, status: int, code: str, message: str) -> "Rejection":
        error = {"type": "invalid_request_error", "code": code, "message": message, "param": None}
        return cls(code, status, [], json.dumps({"type": "error", "error": error}))

    async def answer(self, scope: Scope, send: Send) -> None:
        """Answers a request, or a WebSocket's handshake, to which nothing has been written."""
        if scope["type"] == "http":
            response = "http.response"
        elif "websocket.http.response" in (scope.get("extensions") or {}):
            response = "websocket.http.response"
        else:
            return await self._close_websocket(send)
        body = self.body.encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
        encoded = [(name.encode(), value.encode()) for name, value in headers + self.headers]
        await send({"type": f"{response}.start", "status": self.status, "headers": encoded})
        return await send({"type": f"{response}.body", "body": body})

    async def end_event_stream(
        self, send: Send, *, between_events: bool, number: int | None
    ) -> None:
        """`number` is for the Responses API, whose errors have their fields at the top too."""
        data = self.body
        if number is not None:
            fields = json.loads(data)
            error = fields["error"] if isinstance(fields.get("error"), dict) else fields
            own = {name: error.get(name) for name in ("code", "message", "param")}
            data = json.dumps(fields | own | {"type": "error", "sequence_number": number})
        event = f"event: error\ndata: {data}\n\n".encode()
        body = event if between_events else b"\n\n" + event
        await send({"type": "http.response.body", "body": body})

    async def end_websocket(self, send: Send) -> None:
        await send({"type": "websocket.send", "text": self.body})
        await self._close_websocket(send)

    async def _close_websocket(self, send: Send) -> None:
        code = _TRY_AGAIN_LATER if self.status == 503 else _POLICY_VIOLATION
        await send({"type": "websocket.close", "code": code, "reason": self.code})


class Rejected(Exception):
    """Ends the request with this rejection."""

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection.code)
        self.rejection = rejection
