"""Uses vLLM as a library, which forks its engine from a process that already has a gate."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parent.parent))

from harness import MODEL
from vllm import LLM, SamplingParams
from vllm_server import ENGINE

import haltgate
import haltgate.vllm


def main(report, capped_key, free_key, other_key):
    gate = haltgate.Gate.connect(timeout=60)
    options = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    llm = LLM(MODEL, scheduler_cls="haltgate.vllm.Scheduler", **ENGINE, **options)

    def generate():
        params = SamplingParams(max_tokens=20, ignore_eos=True)
        (result,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, params)
        (output,) = result.outputs
        return [len(output.token_ids), output.finish_reason]

    def generate_under(key):
        try:
            with gate.admit(key, MODEL) as permit, haltgate.vllm.gated(llm, permit):
                result = generate()
        except haltgate.Denied as denied:
            return [*result, denied.reason]
        return [*result, None]

    def is_cached(key):
        with gate.admit(key, MODEL) as permit, haltgate.vllm.gated(llm, permit):
            (result,) = llm.generate({"prompt_token_ids": [5] * 150}, SamplingParams(max_tokens=1))
        return result.num_cached_tokens > 0

    def is_cached_when_shared(key):
        with mock.patch.dict(os.environ, HALTGATE_SHARE_CACHES="1"):
            return is_cached(key)

    seen = {
        "outside": [*generate(), None],
        "capped": generate_under(capped_key),
        "free": generate_under(free_key),
        "outside again": [*generate(), None],
        "cached": [is_cached(key) for key in (free_key, free_key, other_key)],
        "cached when shared": [is_cached_when_shared(key) for key in (free_key, other_key)],
    }
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
