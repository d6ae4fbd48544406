"""Ways to run vLLM that each need a start of their own. They start in pairs, one to a core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from engine_server import ADMIN_KEY, START_S, Stream
from harness import until
from vllm_server import ENV, MIDDLEWARE, SCHEDULER, Server


def test_a_server_with_one_flag_exits_and_names_the_other_or_serves_no_token(plane, tmp_path):
    no_plugin = plane.gate_env | {"VLLM_PLUGINS": "vllm_on_cpu"}
    with (
        Server(tmp_path / "middleware", no_plugin, *MIDDLEWARE) as lacks_scheduler,
        Server(tmp_path / "scheduler", plane.gate_env, *SCHEDULER) as lacks_middleware,
        Server(tmp_path / "unchecked", no_plugin, *SCHEDULER) as unchecked,
    ):
        for server, missing in [(lacks_scheduler, SCHEDULER), (lacks_middleware, MIDDLEWARE)]:
            assert not server.comes_up()
            assert server.process.returncode != 0
            assert f"add `{' '.join(missing)}`" in server.log.read_text()

        # Only the plugin reads the command line, so this one starts.
        assert unchecked.comes_up(), unchecked.log.read_text()
        stream = Stream(unchecked, plane.grant()).ended()
        assert stream.tokens == []
        assert f"serve with `{' '.join(MIDDLEWARE)}`" in stream.error.message


@pytest.mark.slow
def test_offline_generation_and_a_pooling_server_are_gated(plane, tmp_path):
    script = [sys.executable, Path(__file__).with_name("vllm_offline.py"), tmp_path / "seen.json"]
    keys = [plane.grant(budget=budget).key for budget in (12, None, None)]
    offline = subprocess.Popen([*script, *keys], env=os.environ | ENV | plane.gate_env)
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
        "cached": [False, True, False],
        "cached when shared": [False, True],
    }


@pytest.mark.slow
def test_no_process_has_a_gate_during_a_checkpoint_and_each_has_a_new_one_after(plane, tmp_path):
    def checkpoint(method, step):
        return server.request(method, f"/checkpoint/{step}", ADMIN_KEY)

    def connected():
        return {gate["id"] for gate in plane.call("gates")["gates"] if gate["connected"]}

    def until_prepared():
        until(lambda: checkpoint("GET", "status").is_success, "the server to be prepared")
        assert not connected()
        assert server.request("GET", "/v1/models", grant.key).json()["error"]["code"] == "closed"

    def restore():
        assert checkpoint("POST", "restore").json() == {"state": "running"}
        until(lambda: len(connected()) == 3, "the gates of an engine and two API servers")
        key = plane.grant().key
        until(lambda: server.request("GET", "/v1/models", key).is_success, "a lease")
        return connected()

    flags = ["--api-server-count=2", "--enable-sleep-mode", "--checkpoint-prepare-on-startup"]
    env = plane.gate_env | {"HALTGATE_ADMIN_KEY": ADMIN_KEY}
    grant = plane.grant(budget=10_000)
    with Server(tmp_path / "log", env, *MIDDLEWARE, *SCHEDULER, *flags) as server:
        assert server.comes_up(), server.log.read_text()
        until_prepared()
        before = restore()

        draining = Stream(server, grant, 30).flowing()
        assert checkpoint("POST", "prepare").is_success
        until_prepared()
        assert (len(draining.ended().tokens), draining.finishes) == (30, ["length"])
        # No restore can spend from a slice that was lent before.
        assert grant.show()["lent"] == 0
        assert before.isdisjoint(restore())

        stream = Stream(server, grant).flowing()
        grant.act("revoke")
        stream.assert_refused("revoked")
