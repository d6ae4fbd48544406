"""Sends a request's output up to a token, or its refusal.

SGLang keeps a request's output in the request, and sends whatever is new. So to withhold output is
only to leave the request out, and to send a part is to show it as shorter for a moment.
"""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.req_types import FINISH_ABORT

from haltgate._kit.scheduler_gate import Refusal
from haltgate.sglang._internals.channel import abort_fields

#: What SGLang sends whole, so that it would tell of tokens that are not paid for.
_UNDIVIDED = (
    "customized_info",
    "return_hidden_states",
    "return_indexer_topk",
    "return_routed_experts",
    "return_sampling_mask",
)


class Outputs:
    """`stream` and `abort` are SGLang's own, which check nothing."""

    def __init__(
        self, stream: Callable[[list[Any], bool], None], abort: Callable[[Any, Any], None]
    ) -> None:
        self._stream = stream
        self._abort = abort

    def send(self, req: Any, tokens: int) -> None:
        if tokens >= len(req.output_ids_through_stop):
            self._stream([req], req.return_logprob)
        elif _can_be_divided(req):
            real = req.finished_reason, req.finished_len
            req.finished_reason, req.finished_len = None, tokens
            try:
                self._stream([req], req.return_logprob)
            finally:
                req.finished_reason, req.finished_len = real

    def refuse(self, req: Any, refusal: Refusal, *, paid: int = 0) -> None:
        """The first `paid` tokens go with it. An abort would overtake them, in the detokenizer."""
        reason = FINISH_ABORT(**abort_fields(refusal))
        if paid and _can_be_divided(req):
            # A copy, since every rank must end the request itself at the same step.
            ended = copy.copy(req)
            ended.finished_reason, ended.finished_len = reason, paid
            self._stream([ended], req.return_logprob)
        else:
            self.abort(req, reason)

    def abort(self, req: Any, reason: Any = None) -> None:
        self._abort(AbortReq(rid=req.rid, finished_reason=reason and reason.to_json()), req)


def _can_be_divided(req: Any) -> bool:
    return not any(getattr(req, name) for name in _UNDIVIDED)
