"""Starts real SGLang on loopback, from an environment of its own."""

import json
import os
import shutil
from pathlib import Path

from engine_server import ADMIN_KEY, EngineServer
from harness import MODEL
from huggingface_hub import snapshot_download

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PYTHON = Path(os.environ.get("SGLANG_VENV", CACHE / "haltgate" / "sglang")) / "bin" / "python"

ENV = {
    "HALTGATE_ADMIN_KEY": ADMIN_KEY,
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": "/nonexistent",
    "SGLANG_USE_CPU_ENGINE": "1",
}
FLAGS = "--served-model-name m --device cpu --attention-backend torch_native --dtype float32"
TWO_RANKS = ["--tp-size=2", "--disable-custom-all-reduce"]


def real_model():
    """A folder, since by its name SGLang would look for files that the model does not have."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def tiny_model(folder):
    """One with random weights, which is quick, and whose heads two ranks can share."""
    shutil.copytree(real_model(), folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | shape))
    return folder


class Server(EngineServer):
    prefix = "sglang:"

    def __init__(self, log, env, *flags, is_tiny=False, module="haltgate.sglang"):
        model = tiny_model(Path(f"{log}-model")) if is_tiny else real_model()
        command = [PYTHON, "-m", module, "--model-path", model, *FLAGS.split()]
        command += ["--max-total-tokens=4096", "--sleep-on-idle", "--enable-metrics"]
        command += ["--load-format=dummy"] if is_tiny else []
        ranks = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if TWO_RANKS[0] in flags else {}
        super().__init__(log, ENV | ranks | env, [*command, *flags])

    def load(self):
        """Requests that run or wait, and the tokens of the KV pool that they hold."""
        (load,) = self.request("GET", "/v1/loads", ADMIN_KEY).json()["loads"]
        return load["num_running_reqs"] + load["num_waiting_reqs"], load["num_used_tokens"]

    def is_idle(self):
        return self.load() == (0, 0)
