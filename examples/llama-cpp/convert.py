"""Turns a SmolLM2 checkpoint into an 8-bit GGUF file: convert.py NAME_OR_FOLDER OUTPUT.

conda-forge's llama.cpp ships no converter. For other families of models, use llama.cpp's own.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from gguf import GGMLQuantizationType as Format
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Json = dict[str, Any]
Weights = NDArray[np.float32]


def convert(model: str, output: Path) -> None:
    def fetch(name: str) -> bytes:
        path = Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        return path.read_bytes()

    config = json.loads(fetch("config.json"))
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{model} is not built like SmolLM2")
    writer = gguf.GGUFWriter(output, arch="llama")
    # The engine admits requests under this name, so grants list it among their models.
    writer.add_name(model)
    describe_shape(writer, config)
    describe_tokenizer(writer, config, json.loads(fetch("tokenizer.json")))
    for name, weights in tensors(config, fetch("model.safetensors")):
        stored = Format.Q8_0 if weights.ndim > 1 else Format.F32
        writer.add_tensor(name, gguf.quantize(weights, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    for add, setting in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[setting])


def describe_tokenizer(writer: gguf.GGUFWriter, config: Json, tokenizer: Json) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    kinds = [gguf.TokenType.NORMAL] * len(ids)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def tensors(config: Json, checkpoint: bytes) -> Iterator[tuple[str, Weights]]:
    """Each tensor, under ggml's name and in its layout."""
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for key, tensor in sorted(safetensors.deserialize(checkpoint)):
        raw = np.frombuffer(tensor["data"], np.uint8)
        weights = gguf.dequantize(raw, Format[tensor["dtype"]]).reshape(tensor["shape"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weights = weights[rotary_order(len(weights), head_size)]
        yield f"{names[key.removesuffix('.weight')]}.weight", weights


def rotary_order(rows: int, head_size: int) -> list[int]:
    """The checkpoint rotates a row with the one half a head away, and ggml with its neighbour."""
    half = head_size // 2
    firsts = (head + row for head in range(0, rows, head_size) for row in range(half))
    return [row for first in firsts for row in (first, first + half)]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(sys.argv[1], Path(sys.argv[2]))
