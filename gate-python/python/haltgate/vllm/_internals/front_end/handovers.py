"""With disaggregated prefill, frees the prefill's blocks when its decoding is turned away."""

import contextlib
import json
import uuid
from typing import Any

from haltgate._native import Gate
from haltgate.vllm._internals.shared import vouchers
from haltgate.vllm._internals.shared.expected import require


def are_possible(app: Any) -> bool:
    client = app.state.engine_client
    if has_connector := client.vllm_config.kv_transfer_config is not None:
        require(client, "notify_kv_transfer_request_rejected")
    return has_connector


async def release(app: Any, gate: Gate, body: bytes) -> bool:
    """Returns whether that is the body of a request whose prefill a gated engine has run."""
    transfer = None
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        transfer = json.loads(body).get("kv_transfer_params")
    if is_handover := vouchers.genuine_in(gate, transfer) is not None:
        await app.state.engine_client.notify_kv_transfer_request_rejected(
            uuid.uuid4().hex, transfer
        )
    return is_handover
