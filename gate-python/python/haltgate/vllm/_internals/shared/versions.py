"""All that differs between the releases in the window.

0.35 keeps logprobs in each output. 0.36 packs a reply's logprobs into one table, in which an
output's rows are found by its position, so the table must be rebuilt whenever an output is taken
out or added.

0.36 also asks `_can_start_waiting`, to count the prefills that a data-parallel rank could begin.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from haltgate.vllm._internals.shared.expected import require, require_hook

REPLY_FIELDS = ("packed_logprobs",)

_PACKS = hasattr(EngineCoreOutputs, "packed_logprobs")


class Output(NamedTuple):
    """An output with its own logprobs, so that it can be moved to another reply."""

    core: EngineCoreOutput
    logprobs: LogprobsLists | None = None


def check() -> None:
    if _PACKS:
        require_hook(LogprobsLists, "slice_request", "req_idx", uses=["cu_num_generated_tokens"])
        require_hook(Scheduler, "_can_start_waiting", "request")
    else:
        require(EngineCoreOutput, "new_logprobs")


def outputs_of(reply: EngineCoreOutputs) -> list[Output]:
    if not _PACKS:
        return [Output(core, core.new_logprobs) for core in reply.outputs]
    if reply.packed_logprobs is None:
        return [Output(core) for core in reply.outputs]
    rows_at = reply.packed_logprobs.slice_request
    return [Output(core, rows_at(position)) for position, core in enumerate(reply.outputs)]


def set_outputs(reply: EngineCoreOutputs, outputs: Sequence[Output]) -> None:
    reply.outputs = [output.core for output in outputs]
    if _PACKS:
        reply.packed_logprobs = _packed([output.logprobs for output in outputs])
    else:
        for core, logprobs in outputs:
            core.new_logprobs = logprobs


def _packed(tables: list[LogprobsLists | None]) -> LogprobsLists | None:
    counts = [0 if table is None else len(table.logprobs) for table in tables]
    filled = [table for table in tables if table is not None and len(table.logprobs)]
    if not filled:
        return None
    return LogprobsLists(
        _stacked([table.logprob_token_ids for table in filled], padding=0),
        _stacked([table.logprobs for table in filled], padding=-math.inf),
        np.concatenate([table.sampled_token_ranks for table in filled]),
        list(accumulate(counts[:-1], initial=0)),
    )


def _stacked(blocks: list[Any], padding: float) -> Any:
    """Steps differ in width. No client sees the padding: vLLM cuts a row to what was asked for."""
    width = max(block.shape[1] for block in blocks)

    def widened(block: Any) -> Any:
        missing = width - block.shape[1]
        return np.pad(block, ((0, 0), (0, missing)), constant_values=padding) if missing else block

    return np.concatenate([widened(block) for block in blocks])
