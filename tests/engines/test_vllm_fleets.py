"""vLLM as fleets run it: disaggregated prefill, data parallelism, Ray, and media by URL."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from engine_server import PROMPT, Stream, complete, prompt_tokens, refusal, until_spent
from harness import Plane, until
from vllm.multimodal.media.base import MediaIO
from vllm.multimodal.media.connector import MediaConnector
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm_server import MIDDLEWARE, SCHEDULER, Server

import haltgate
import haltgate.vllm
from haltgate._kit.calls import Call, in_call
from haltgate.vllm._internals.front_end import media

CONNECTOR = {
    "kv_connector": "Connector",
    "kv_connector_module_path": "vllm_connector",
    "kv_role": "kv_both",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It plays both engines, and the tests play the proxy between them."""
    folder, pins = tmp_path_factory.mktemp("fleet"), tmp_path_factory.mktemp("pins")
    with Plane(folder / "data") as plane:
        env = plane.gate_env | {"PINS": str(pins), "PYTHONPATH": str(Path(__file__).parent)}
        flags = [*MIDDLEWARE, *SCHEDULER, "--kv-transfer-config", json.dumps(CONNECTOR)]
        with Server(folder / "log", env, *flags) as server:
            server.plane, server.pins = plane, pins
            assert server.comes_up(), server.log.read_text()
            yield server


def prefill(server, grant):
    """What the proxy passes on to the engine that decodes."""
    answer = complete(
        server, grant, 1, extra_body={"kv_transfer_params": {"do_remote_decode": True}}
    )
    assert (server.pins / answer.kv_transfer_params["pin"]).exists()
    return {"kv_transfer_params": answer.kv_transfer_params, "ignore_eos": True}


def until_nothing_is_pinned(server):
    until(lambda: not list(server.pins.iterdir()), "the prefill's blocks to be freed")


@pytest.mark.slow
def test_a_handed_over_prompt_is_charged_once_and_its_voucher_pays_for_no_other(server):
    grant, other, prompt = server.plane.grant(), server.plane.grant(), prompt_tokens(server)
    handover = prefill(server, grant)
    forged = {
        "kv_transfer_params": handover["kv_transfer_params"] | {"haltgate_paid": "a.9999999999.b.c"}
    }

    complete(server, other, 1, extra_body=handover)
    complete(server, other, 1, extra_body=forged)
    until_spent(other, 2 * (prompt + 1))
    longer = complete(server, grant, 1, prompt=PROMPT * 2, extra_body=handover).usage.total_tokens
    complete(server, grant, 10, extra_body=handover)
    until_spent(grant, longer + prompt + 1 + 10)
    complete(server, grant, 10, extra_body=handover)
    until_spent(grant, longer + 2 * prompt + 1 + 20)


@pytest.mark.parametrize(
    ("action", "status", "reason"), [("revoke", 403, "revoked"), ("pause", 503, "paused")]
)
@pytest.mark.slow
def test_a_stop_between_the_two_engines_leaves_no_block_pinned(server, action, status, reason):
    grant = server.plane.grant()
    handover = prefill(server, grant)
    grant.act(action)
    assert refusal(lambda: complete(server, grant, extra_body=handover))[:2] == (status, reason)
    until_nothing_is_pinned(server)


@pytest.mark.slow
def test_a_pause_of_a_handover_that_is_queued_leaves_no_block_pinned(server):
    grant, crowd = server.plane.grant(), server.plane.grant()
    handover = prefill(server, grant)
    for stream in [Stream(server, crowd) for _ in range(4)]:
        stream.flowing(1)
    queued = Stream(server, grant, fields=handover)
    until(lambda: server.metric("num_requests_waiting") == 1, "a queue")
    grant.act("pause")
    queued.assert_refused("paused")
    until_nothing_is_pinned(server)
    crowd.act("revoke")


@pytest.mark.slow
def test_data_parallel_engines_share_a_budget_exactly_and_all_stop(plane, tmp_path):
    def on_each_rank(grant):
        ranks = [{"X-data-parallel-rank": rank} for rank in "01"]
        return [Stream(server, grant, extra_headers=rank) for rank in ranks]

    with Server(
        tmp_path / "log",
        plane.gate_env,
        *MIDDLEWARE,
        *SCHEDULER,
        "--data-parallel-size=2",
        "--api-server-count=1",
    ) as server:
        server.plane = plane
        assert server.comes_up(), server.log.read_text()
        budget = 2 * prompt_tokens(server) + 30
        capped, stopped = plane.grant(budget=budget), plane.grant()
        for stream in on_each_rank(capped):
            stream.assert_refused("exhausted")
        until_spent(capped, budget)

        streams = [stream.flowing() for stream in on_each_rank(stopped)]
        assert sorted(gate["cut"] for gate in stopped.act("pause")["gates"]) == [1, 1, 2]
        stopped.act("revoke")
        for stream in streams:
            stream.assert_refused("revoked")
        server.until_idle()


def test_ray_is_given_the_gates_settings_but_not_the_admin_key(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "MINE"})
    os.environ.update(HALTGATE_URL="u", HALTGATE_TOKEN="t", HALTGATE_ADMIN_KEY="k")
    haltgate.vllm.install_plugin()
    copied = get_env_vars_to_copy()
    assert {"HALTGATE_URL", "HALTGATE_TOKEN", "MINE"} <= copied
    assert "HALTGATE_ADMIN_KEY" not in copied


class Picture(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"picture")


class Raw(MediaIO):
    load_bytes = load_base64 = load_file = staticmethod(bytes)


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_no_media_is_fetched_for_a_key_that_is_out_of_scope_or_budget(
    plane, gate, in_a_thread
):
    media.hook(adapters=["adapter"])
    with HTTPServer(("127.0.0.1", 0), Picture) as pictures:
        threading.Thread(target=pictures.serve_forever, daemon=True).start()
        url, pictures.fetches = f"http://127.0.0.1:{pictures.server_port}/a.png", 0

        async def fetch(**terms):
            call = Call(gate.admit_ignoring_scope(plane.grant(**terms).key), ["m"])
            with in_call(call):
                for _ in range(2):
                    if in_a_thread:
                        MediaConnector().load_from_url(url, Raw())
                    else:
                        await MediaConnector().load_from_url_async(url, Raw())
            return [call.stamp(1).paid for _ in range(2)]

        for terms, reason in [({"models": ["x"]}, "out_of_scope"), ({"budget": 0}, "exhausted")]:
            with pytest.raises(haltgate.Denied, match=reason):
                await fetch(**terms)
        assert pictures.fetches == 0
        assert await fetch(budget=1) == await fetch(models=["adapter"]) == [1, 0]
        assert pictures.fetches == 4
        pictures.shutdown()
