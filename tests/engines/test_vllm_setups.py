"""Ways to run vLLM that each need a start of their own. They start in pairs, one to a core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from vllm_server import ENV, MIDDLEWARE, SCHEDULER, START_S, Server


def test_a_server_with_one_flag_exits_and_names_the_other(plane, tmp_path):
    with (
        Server(tmp_path / "middleware", plane.gate_env, *MIDDLEWARE) as lacks_scheduler,
        Server(tmp_path / "scheduler", plane.gate_env, *SCHEDULER) as lacks_middleware,
    ):
        for server, missing in [(lacks_scheduler, SCHEDULER), (lacks_middleware, MIDDLEWARE)]:
            assert not server.comes_up()
            assert server.process.returncode != 0
            assert f"add `{' '.join(missing)}`" in server.log.read_text()


def test_offline_generation_and_a_pooling_server_are_gated(plane, tmp_path):
    script = [sys.executable, Path(__file__).with_name("vllm_offline.py"), tmp_path / "seen.json"]
    capped, free = plane.grant(budget=12), plane.grant()
    offline = subprocess.Popen(
        [*script, capped.key, free.key], env=os.environ | ENV | plane.gate_env
    )
    flags = [*MIDDLEWARE, *SCHEDULER, "--runner=pooling", "--convert=embed"]
    try:
        with Server(tmp_path / "log", plane.gate_env, *flags) as server:
            assert server.comes_up(), server.log.read_text()
            client = server.client(plane.grant(budget=5))
            assert client.embeddings.create(model="m", input=[1, 2, 3]).usage.total_tokens == 3
            with pytest.raises(openai.RateLimitError):
                client.embeddings.create(model="m", input=[1, 2, 3])
            assert client.embeddings.create(model="m", input=[1, 2]).usage.total_tokens == 2
        assert offline.wait(START_S) == 0
    finally:
        offline.kill()

    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "outside": [0, "error", None],
        "capped": [12 - 3, "error", "exhausted"],
        "free": [20, "length", None],
        "outside again": [0, "error", None],
    }
