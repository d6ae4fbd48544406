"""Starts real vLLM on loopback."""

import sys
from pathlib import Path

import engine_server
from harness import MODEL

MIDDLEWARE = ["--middleware", "haltgate.vllm.Middleware"]
SCHEDULER = ["--scheduler-cls", "haltgate.vllm.Scheduler"]

# The first lets data-parallel workers share one NUMA node.
ENV = engine_server.ENV | {
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}
ENGINE = {
    "dtype": "float32",
    "kv_cache_memory_bytes": 400_000_000,
    "max_model_len": 2048,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
}


class Server(engine_server.EngineServer):
    prefix = "vllm:"

    def __init__(self, log, env, *flags, model=MODEL):
        command = [Path(sys.executable).with_name("vllm"), "serve", model]
        command += ["--served-model-name", "m", "alias"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
        super().__init__(log, ENV | env, [*command, *flags])

    def is_idle(self):
        gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        return not any(map(self.metric, gauges))
