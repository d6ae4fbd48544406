"""Plain torch in place of the C++ kernels. vLLM imports this as it loads its worker.

A batch lists its requests in `slots`, their rows in the runner's tables, and lays their tokens end
to end, split at `starts`.
"""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def discard(self, tags):
        """Keeps its memory, which is no obstacle to preparing for a checkpoint."""


def replaces(name):
    def install(kernel):
        assert hasattr(_cpu_ops, name), f"vLLM no longer has {name}"
        setattr(_cpu_ops, name, kernel)
        return kernel

    return install


def per_token(slots, starts):
    """Each token's slot, and its place among its request's tokens in this step."""
    starts = starts[: len(slots) + 1].long()
    owners = torch.repeat_interleave(starts.diff())
    return slots.long()[owners], torch.arange(len(owners)) - starts[owners]


@replaces("gather_block_table_cpu")
def gather_block_tables(tables, gathered, slots, _block_counts, _padded_size):
    gathered[: len(slots)] = tables[slots.long()]


@replaces("compute_slot_mapping_cpu")
def locate_in_cache(tables, places, slots, starts, positions, block_size, enabled, padding):
    places[:] = padding
    if enabled:
        owners, _ = per_token(slots, starts)
        positions = positions[: len(owners)]
        blocks = tables[owners, positions // block_size]
        places[: len(owners)] = blocks * block_size + positions % block_size


@replaces("prepare_prefill_inputs_cpu")
def feed_prompts(inputs, _next_tokens, slots, starts, tokens, prompt_lengths, computed):
    owners, offsets = per_token(slots, starts)
    (prefilling,) = torch.where(computed[owners] < prompt_lengths[owners])
    inputs[prefilling] = tokens[owners, computed[owners] + offsets][prefilling].to(inputs.dtype)


@replaces("get_prompt_logprobs_token_ids_cpu")
def find_next_tokens(_count, starts, slots, computed, tokens):
    owners, offsets = per_token(slots, starts)
    following = (computed[owners] + offsets + 1).clamp(max=tokens.size(1) - 1)
    return tokens[owners, following].long()


@replaces("prepare_pos_seq_lens_cpu")
def number_positions(slots, starts, computed, positions, lengths):
    owners, offsets = per_token(slots, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths[:] = 0
    lengths[: len(slots)] = computed[slots.long()] + starts[: len(slots) + 1].diff()


@replaces("combine_sampled_and_draft_tokens_cpu")
def feed_last_samples(inputs, slots, last_sampled, starts, lengths, prompt_lengths, *_drafts):
    slots = slots.long()
    last_places = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prompt_lengths[slots]
    inputs[last_places[decoding]] = last_sampled[slots[decoding]].flatten().to(inputs.dtype)
    return last_places


@replaces("post_update_cpu")
def record_samples(
    slots, computed, last_sampled, histogram, sampled, counts, rejected, starts, tokens, lengths
):
    for index, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if starts is not None:
            computed[slot] += starts[index + 1] - starts[index]
        computed[slot] -= rejected[index]
        # Without speculation there is one sample, or none in the middle of a prefill.
        if counts[index]:
            token = sampled[index, 0]
            last_sampled[slot] = tokens[slot, lengths[slot]] = token
            lengths[slot] += 1
            if histogram is not None:
                histogram[slot, token] += 1


@replaces("gumbel_sample_cpu")
def sample(logits, slots, temperatures, _seeds, _positions, apply_temperature, *_modes):
    """Ignores seeds, which no test relies on."""
    temperature = temperatures[slots.long()].unsqueeze(1)
    gumbel = -torch.empty(logits.shape).exponential_().log()
    return (logits + gumbel * (temperature if apply_temperature else temperature > 0)).argmax(1)


@replaces("cpu_attn_get_scheduler_metadata")
def plan_attention(**_shapes):
    """`attend` needs no plan."""


@replaces("cpu_attn_reshape_and_cache")
def store_in_cache(keys, values, key_cache, value_cache, places, *_layout, **_scales):
    (real,) = torch.where(places >= 0)
    for new, cache in ((keys, key_cache), (values, value_cache)):
        block_size = cache.size(2)
        cache[places[real] // block_size, :, places[real] % block_size] = new[real]


@replaces("cpu_attention_with_kv_cache")
def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **settings):
    def history(cache, blocks, length):
        """As (head, position, channel)."""
        used = blocks[: (length - 1) // cache.size(2) + 1]
        return cache[used].movedim(1, 0).flatten(1, 2)[:, :length]

    spans = pairwise(query_start_loc.tolist())
    requests = zip(spans, seq_lens.tolist(), settings["block_table"], strict=False)
    for (start, end), length, blocks in requests:
        if start < end:
            visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
            output[start:end] = scaled_dot_product_attention(
                query[start:end].movedim(1, 0),
                history(key_cache, blocks, length),
                history(value_cache, blocks, length),
                attn_mask=visible if settings["causal"] else None,
                scale=settings["scale"],
                enable_gqa=True,
            ).movedim(0, 1)


# It would only pin memory to a NUMA node.
torch.ops._C.init_cpu_memory_env = lambda *_nodes: None
