"""What the engine core relies on in vLLM. A hook for one feature is checked where it is set."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from haltgate.vllm._internals.shared import versions
from haltgate.vllm._internals.shared.expected import require, require_hook, unexpected

_REPLY_FIELDS = {
    "engine_index",
    "finished_requests",
    "outputs",
    "scheduler_stats",
    "start_wave",
    "timestamp",
    "utility_output",
    "wave_complete",
    "weight_version",
    *versions.REPLY_FIELDS,
}


def check() -> None:
    holds = ["_handle_blocked_waiting_request", "next_decode_eligible_step"]
    require_hook(Scheduler, "schedule", uses=holds)
    require_hook(Scheduler, "add_request", "request")
    require_hook(Scheduler, "update_from_output", "scheduler_output", "model_runner_output")
    require_hook(Scheduler, "finish_requests", "request_ids", "finished_status")
    require_hook(Scheduler, "_handle_blocked_waiting_request", "request")
    require_hook(Scheduler, "_preempt_request", "request", "timestamp", "drop_stale_output")
    require_hook(Scheduler, "_free_request", uses=["_connector_finished"])
    require_hook(EngineCore, "step", uses=["has_requests", "schedule", "update_from_output"])
    require_hook(EngineCore, "step_with_batch_queue", uses=["schedule", "update_from_output"])
    require_hook(EngineCore, "_finish_pause", uses=["_checkpoint_state", "PREPARED"])
    require_hook(EngineCoreProc, "checkpoint_restore", uses=["_checkpoint_state", "PREPARED"])
    require(EngineCoreOutput, "error", "new_token_ids", "new_sampling_mask", "routed_experts")
    # Whatever travels beside the outputs would leave even when they are withheld.
    for field in set(EngineCoreOutputs.__struct_fields__) - _REPLY_FIELDS:
        raise unexpected(f"the engine's replies have a new field, `{field}`")
    versions.check()
