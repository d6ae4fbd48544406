"""Ways to run SGLang that each need a start of their own."""

import random

import openai
import pytest
from engine_server import Stream, prompt_tokens, until_spent
from harness import Plane, until
from sglang_server import TWO_RANKS, Server

TOKENS = 200
#: Takes a hook away, in the scheduler's process alone.
PLUGIN = """
import multiprocessing

def load():
    if multiprocessing.parent_process():
        from sglang.srt.managers.scheduler import Scheduler
        Scheduler.ingest_requests = lambda self: []
"""


@pytest.mark.slow
def test_two_ranks_hang_in_no_stop_pause_or_outage_and_charge_each_token_once(tmp_path):
    chance = random.Random(1)
    with Plane(tmp_path / "data", lease_s=0.5) as plane:
        env = plane.gate_env | {"HALTGATE_OUTAGE_GRACE": "60s"}
        with Server(tmp_path / "log", env, *TWO_RANKS, is_tiny=True) as server:
            server.plane = plane
            assert server.comes_up(), server.log.read_text()
            streams, paused, revoked = {}, set(), set()

            def has_lease():
                return server.gate_metric("lease_remaining_seconds")["api-0"] > 0

            for action in chance.choices(
                ["pause", "resume", "revoke", "outage"], [8, 8, 3, 1], k=200
            ):
                until(has_lease, "a lease")
                while (
                    len(
                        live := [
                            it for it in streams if streams[it].is_alive() and it not in revoked
                        ]
                    )
                    < 5
                ):
                    grant = plane.grant(budget=chance.choice([None, 10_000]))
                    streams[grant] = Stream(server, grant, TOKENS, logprobs=1)
                    until(lambda it=streams[grant]: it.tokens or it.error, "its first token")
                grant = chance.choice(live)
                if action == "outage":
                    plane.kill()
                    until(lambda: not has_lease(), "the lease to run out")
                    plane.start()
                else:
                    grant.act(action)
                    {"pause": paused.add, "resume": paused.discard, "revoke": revoked.add}[action](
                        grant
                    )

            for grant in paused - revoked:
                grant.act("resume")
            until(has_lease, "a lease")
            prompt = prompt_tokens(server)
            for grant, stream in streams.items():
                if stream.ended().error is None:
                    assert (len(stream.tokens), stream.finishes) == (TOKENS, ["length"])
                    until_spent(grant, prompt + TOKENS)
                elif stream.error.code == "stale":
                    assert (stream.tokens, grant.spent()) == ([], 0)
                else:
                    assert (stream.error.code, grant in revoked) == ("revoked", True)
                    assert len(stream.tokens) <= max(grant.spent() - prompt, 0) <= TOKENS
            assert sum(stream.error is None for stream in streams.values()) >= 5
            server.until_idle()


def test_a_server_that_cannot_be_gated_whole_exits_and_says_why(plane, tmp_path):
    (tmp_path / "broken.py").write_text(PLUGIN)
    about = tmp_path / "broken-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[sglang.srt.plugins]\nbroken = broken:load\n")
    half_loaded = plane.gate_env | {"PYTHONPATH": str(tmp_path)}
    with (
        Server(tmp_path / "hook", half_loaded, is_tiny=True) as lacks_a_hook,
        Server(tmp_path / "flag", plane.gate_env, "--api-key=k", is_tiny=True) as has_a_key,
    ):
        for server, why in [
            (lacks_a_hook, "`_poll_timeout_aborts`"),
            (has_a_key, "with --api-key"),
        ]:
            assert not server.comes_up()
            assert why in server.log.read_text()


@pytest.mark.slow
def test_an_embedding_server_charges_its_prompts(plane, tmp_path):
    with Server(tmp_path / "log", plane.gate_env, "--is-embedding", is_tiny=True) as server:
        assert server.comes_up(), server.log.read_text()
        client = server.client(plane.grant(budget=5))
        assert client.embeddings.create(model="m", input=[1, 2, 3]).usage.total_tokens == 3
        with pytest.raises(openai.RateLimitError):
            client.embeddings.create(model="m", input=[1, 2, 3])
        assert client.embeddings.create(model="m", input=[1, 2]).usage.total_tokens == 2
