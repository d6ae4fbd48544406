"""The test model, in a shape that two ranks can share."""

import json
import shutil
from pathlib import Path

import torch
from harness import MODEL
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file


def write_model(folder):
    """Its three groups of heads do not divide, so this adds a fourth whose weights are all zero."""
    original = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))

    config = json.loads((original / "config.json").read_text())
    assert config["num_key_value_heads"] == 3
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    for heads in ("num_attention_heads", "num_key_value_heads"):
        config[heads] += config[heads] // 3
    (folder / "config.json").write_text(json.dumps(config))

    weights = load_file(original / "model.safetensors")
    for name, weight in weights.items():
        if ".self_attn." in name:
            axis = 1 if ".o_proj." in name else 0
            group = weight.chunk(3, axis)[0]
            weights[name] = torch.cat([weight, torch.zeros_like(group)], axis)
    save_file(weights, folder / "model.safetensors")
    return folder
