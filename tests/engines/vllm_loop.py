"""vLLM's real scheduler, driven step by step with made-up model output."""

import os
import zlib
from collections import defaultdict, deque
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from harness import MODEL
from vllm import EngineArgs, SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16
TOKEN, STOP = 100, 200
PROMPT = [7] * 5


@cache
def config(overlapping, sequences):
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    return EngineArgs(
        model=MODEL,
        served_model_name="m",
        async_scheduling=overlapping,
        block_size=BLOCK,
        enable_prefix_caching=False,
        enforce_eager=True,
        max_model_len=8192,
        max_num_seqs=sequences,
        skip_tokenizer_init=True,
    ).create_engine_config()


class Logprobs(NamedTuple):
    prompt: list
    sampled: list


def made_up_rows(places, width):
    """Token ids, logprobs and ranks that tell apart every request, position and column."""
    seeds = np.array([zlib.crc32(repr(place).encode()) % 40_000 for place in places], np.int32)
    ids = seeds[:, None] + np.arange(width + 1, dtype=np.int32)
    return ids, -ids.astype(np.float32), seeds


class Loop:
    """With `overlapping`, a step is scheduled before the last one's output has come back."""

    def __init__(self, make_scheduler, overlapping, sequences=4, blocks=1000):
        vllm_config = config(overlapping, sequences)
        vllm_config.cache_config.num_gpu_blocks = blocks
        layer = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float)
        group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(layer)})
        self.scheduler = make_scheduler(
            vllm_config=vllm_config,
            kv_cache_config=KVCacheConfig(blocks, [], [group]),
            structured_output_manager=StructuredOutputManager(vllm_config),
            collect_stats=True,
            block_size=BLOCK,
            hash_block_size=BLOCK,
        )
        self.depth = 2 if overlapping else 1
        self.drafts = []
        self.in_flight = deque()
        self.outputs = defaultdict(list)
        #: Decodes logprobs as an API server does, once a request has asked for them.
        self.front_end = OutputProcessor(None, collect_stats=False)
        self.widths = {}
        self.results = {}

    def speculate(self, drafts):
        """The CPU backend has no drafter to configure, so this tells the scheduler alone."""
        self.drafts = drafts
        self.scheduler.num_spec_tokens = self.scheduler.num_lookahead_tokens = len(drafts)

    def add(self, id_, stamp, max_tokens=5000, prompt=PROMPT, logprobs=None, **fields):
        asked = {"logprobs": logprobs, "prompt_logprobs": logprobs}
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP], **asked)
        if logprobs is not None:
            self.widths[id_] = logprobs
            sent = EngineCoreRequest(id_, list(prompt), None, params, None, 0, None, None, None)
            sent.external_req_id = id_
            self.front_end.add_request(sent, None)
        fields = {"sampling_params": params, "pooling_params": None} | fields
        headers = None if stamp is None else {"haltgate": stamp}
        request = Request(id_, list(prompt), trace_headers=headers, **fields)
        self.scheduler.add_request(request)
        return request

    def schedule(self):
        step = self.scheduler.schedule()
        self.in_flight.append((step, self.run_model(step)))
        return step

    def run_model(self, step):
        """Accepts every draft."""
        ids = list(step.num_scheduled_tokens)
        drafted = step.scheduled_spec_decode_tokens
        sampled = [
            []
            if self.scheduler.requests[id_].is_prefill_chunk
            else [*self.drafts[: len(drafted.get(id_, ()))], TOKEN]
            for id_ in ids
        ]
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled)

    def update(self):
        step, output = self.in_flight.popleft()
        if self.widths:
            self.add_logprobs(output)
        for client, reply in self.scheduler.update_from_output(step, output).items():
            if self.widths:
                self.decode(reply)
            for each in reply.outputs:
                self.outputs[each.request_id].append((client, each))
        if self.drafts and self.depth == 1:
            drafts = DraftTokenIds(output.req_ids, [list(self.drafts) for _ in output.req_ids])
            self.scheduler.update_draft_token_ids(drafts)

    def add_logprobs(self, output):
        """Every row is as wide as the step's widest request, as in vLLM's model runner."""
        places, starts = [], []
        for id_, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request = self.scheduler.requests.get(id_)
            done = request.num_output_tokens if request else 0
            starts.append(len(places))
            places += [(id_, done + offset) for offset in range(len(tokens))]
            if id_ in self.widths and request and tokens and not done:
                prompt = [(id_, -index) for index in range(1, request.num_prompt_tokens)]
                rows = map(torch.from_numpy, made_up_rows(prompt, self.widths[id_]))
                output.prompt_logprobs_dict[id_] = LogprobsTensors(*rows)
        if widths := [self.widths[id_] for id_ in output.req_ids if id_ in self.widths]:
            output.logprobs = LogprobsLists(*made_up_rows(places, max(widths)), starts)

    def decode(self, reply):
        reply = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(reply))
        beside = {
            name: getattr(reply, name) for name in ["packed_logprobs"] if hasattr(reply, name)
        }
        for result in self.front_end.process_outputs(reply.outputs, **beside).request_outputs:
            self.results[result.request_id] = result

    def logprobs(self, id_):
        result = self.results.get(id_)
        if result is None:
            return Logprobs([], [])
        return Logprobs(list(result.prompt_logprobs), list(result.outputs[0].logprobs))

    def step(self):
        while len(self.in_flight) < self.depth:
            self.schedule()
        self.update()

    def tokens(self, id_):
        return [token for _, output in self.outputs[id_] for token in output.new_token_ids]

    def endings(self, id_):
        finals = [output for _, output in self.outputs[id_] if output.finished]
        return [each.error.message if each.error else str(each.finish_reason) for each in finals]
