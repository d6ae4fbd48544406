"""The llama.cpp example, on SmolLM2 and a real control plane."""

import subprocess
from time import monotonic_ns

import pytest
from engines.llama_program import COUNTING, Program, prompt_of
from harness import MODEL, ROOT, Plane


@pytest.fixture(scope="module")
def command():
    make = ["make", "--silent", "-j2", "-C", ROOT / "examples/llama-cpp", "PROFILE=dev", "command"]
    return subprocess.check_output(make, text=True).splitlines()[-2:]


@pytest.fixture
def plane(request, tmp_path):
    """Only outages get a lease that a busy machine could let lapse."""
    with Plane(tmp_path / "data", lease_s=3 if "outage" in request.node.name else 60) as plane:
        yield plane


@pytest.fixture
def engine(command, plane):
    def engine(*options, **env):
        # More threads than free cores would spin on each other.
        env = plane.gate_env | {"OMP_NUM_THREADS": "1"} | env
        return Program([*command, "--threads", "1", *options], env)

    return engine


def undisturbed_text(program, plane, stream, prompt=COUNTING):
    """What the stream would have said, had nothing happened to it."""
    again = program.request(plane.grant().key, prompt, stream.tokens)
    again.wait("end")
    return again.text


def after(grant, action):
    """The time at which this action had returned."""
    grant.act(action)
    return monotonic_ns()


def test_converted_model_knows_what_the_original_does(engine, plane):
    key = plane.grant(models=[MODEL]).key
    with engine() as program:
        capital = program.request(key, "The capital of France is", 1)
        counting = program.request(key, COUNTING, 9)
        split = program.request(key, "🦀" * 8, 6)
        for stream in [capital, counting, split]:
            assert stream.wait("end")["reason"] == "length"
    assert (capital.text, counting.text) == (" Paris", " 6, 7, 8,")
    assert set(split.text) == {"🦀"}
    assert len(split.text) < split.tokens


def test_a_reply_that_ends_by_itself_is_charged_for_its_text(engine, plane):
    grant = plane.grant()
    chat = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 ="
    with engine() as program:
        stream = program.request(grant.key, chat, 200)
        assert stream.wait("end")["reason"] == "stop"
    assert grant.spent() == stream.prompt_tokens + stream.tokens


def test_revoke_frees_one_sequence_while_the_rest_finish(engine, plane):
    revoked, spared = plane.grant(), plane.grant()
    with engine("--slots", "3") as program:
        victim = program.request(revoked.key)
        others = [program.request(spared.key, max_tokens=40) for _ in range(2)]
        queued = program.request(spared.key, "The capital of France is", 1)
        victim.wait("token", 3)
        others[1].wait("token", 3)

        stop_ns = after(revoked, "revoke")

        end = victim.wait("end")
        assert [stream.wait("end")["reason"] for stream in [*others, queued]] == ["length"] * 3
        assert program.request(revoked.key).wait("refused")["reason"] == "revoked"
    assert end["reason"] == "revoked"
    assert victim.checked_between(stop_ns) == []
    assert end["kv_cells_freed"] == victim.prompt_tokens + victim.tokens
    assert all(other.tokens == 40 and other.checked_between(end["at_ns"]) for other in others)
    # All three shared a step, and the queued request ran cleanly in the slot that was freed.
    steps = [{token["checked_ns"] for token in s.events("token")} for s in [victim, *others]]
    assert set.intersection(*steps)
    assert end["at_ns"] < queued.wait("admitted")["at_ns"] < others[0].wait("end")["at_ns"]
    assert queued.text == " Paris"
    assert revoked.spent() == victim.prompt_tokens + victim.tokens


def test_pause_holds_one_sequence_and_resumes_the_same_text(engine, plane):
    grant = plane.grant()
    with engine() as program:
        stream = program.request(grant.key)
        stream.wait("token", 3)

        pause_ns = after(grant, "pause")
        assert stream.wait("held")["reason"] == "paused"
        assert program.request(plane.grant().key, max_tokens=8).wait("end")["reason"] == "length"
        resume_ns = monotonic_ns()
        grant.act("resume")

        stream.wait("token", stream.tokens + 10)
        grant.act("revoke")
        stream.wait("end")
        assert stream.text == undisturbed_text(program, plane, stream)
    # By the time of writing, since a check that began just before the resume may rightly allow.
    assert [t for t in stream.checked_between(pause_ns) if t["at_ns"] < resume_ns] == []


def test_sequences_that_share_a_budget_spend_it_exactly(engine, plane):
    grant = plane.grant(budget=90)
    with engine() as program:
        greedy = program.request(grant.key, prompt_of(91))
        assert greedy.wait("end")["reason"] == "exhausted"
        streams = [program.request(grant.key) for _ in range(3)]
        assert [stream.wait("end")["reason"] for stream in streams] == ["exhausted"] * 3
    assert greedy.events("prefill") == []
    assert sum(s.prompt_tokens + s.tokens for s in streams if s.events("prefill")) == 90
    assert grant.spent() == 90


def test_outage_inside_the_grace_holds_and_then_resumes(engine, plane):
    grant = plane.grant()
    with engine(HALTGATE_OUTAGE_GRACE="10min") as program:
        stream = program.request(grant.key)
        stream.wait("token", 3)

        plane.kill()
        lapse_ns = monotonic_ns() + plane.lease_s * 1e9
        assert stream.wait("held")["reason"] == "stale"
        assert program.request(grant.key).wait("refused")["reason"] == "stale"
        tokens_at_lapse, restart_ns = stream.tokens, monotonic_ns()
        plane.start()

        assert stream.wait("token", tokens_at_lapse + 1)["at_ns"] > restart_ns
        stream.wait("token", tokens_at_lapse + 5)
        grant.act("revoke")
        assert stream.wait("end")["reason"] == "revoked"
        assert stream.text == undisturbed_text(program, plane, stream)
    assert stream.checked_between(lapse_ns, restart_ns) == []


def test_outage_past_the_grace_ends_every_sequence(engine, plane):
    with engine(HALTGATE_OUTAGE_GRACE="500ms") as program:
        streams = [program.request(plane.grant().key) for _ in range(2)]
        streams[1].wait("token", 3)

        plane.kill()
        lapse_ns = monotonic_ns() + plane.lease_s * 1e9

        assert [stream.wait("end")["reason"] for stream in streams] == ["stale"] * 2
    for stream in streams:
        end = stream.wait("end")
        assert stream.checked_between(lapse_ns) == []
        assert end["at_ns"] - stream.events("token")[-1]["checked_ns"] >= 500e6
        assert end["kv_cells_freed"] == stream.prompt_tokens + stream.tokens


def test_revoke_aborts_a_prefill_and_harms_no_other_sequence(engine, plane):
    revoked = plane.grant()
    with engine("--prefill-chunk", "4096") as program:
        neighbour = program.request(plane.grant().key, max_tokens=80)
        neighbour.wait("token", 3)
        victim = program.request(revoked.key, prompt_of(3000))
        assert victim.wait("prefill")["to"] == 3000

        revoked.act("revoke")

        assert victim.wait("end")["reason"] == "revoked"
        assert neighbour.wait("end")["reason"] == "length"
        assert neighbour.text == undisturbed_text(program, plane, neighbour)
    assert [event["event"] for event in victim.record] == ["admitted", "prefill", "aborted", "end"]
    assert neighbour.checked_between(victim.wait("aborted")["at_ns"])


def test_paused_prefill_is_taken_up_again_and_charged_once(engine, plane):
    grant, prompt = plane.grant(), " ".join(f"{number}," for number in range(1, 145))
    with engine("--prefill-chunk", "300") as program:
        stream = program.request(grant.key, prompt, 4)
        assert stream.wait("prefill", 2)["from"] == 300

        grant.act("pause")
        stream.wait("aborted")
        assert stream.wait("held")["reason"] == "paused"
        grant.act("resume")

        assert stream.wait("prefill", 3)["from"] == 300
        assert stream.wait("end")["reason"] == "length"
    assert stream.text == " 145"
    assert grant.spent() == stream.prompt_tokens + 4


def test_bad_requests_are_refused_and_the_next_is_served(engine, plane):
    key = plane.grant().key
    with engine("--context", "256") as program:
        reasons = [
            program.request("hg_nobody").wait("refused")["reason"],
            program.request(plane.grant(models=["another"]).key).wait("refused")["reason"],
        ]
        bad = [
            program.send(b'{"key": "' + key.encode()),
            program.send(b'{"key": 7, "prompt": "\xff"}'),
            program.send(b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}"),
            program.request(key, "x" * (2 << 20)),
            program.request(key, " " * (256 * 16 + 1), 1),
            program.request(key, max_tokens=0),
            program.request(key, ""),
            program.request(key, prompt_of(256)),
        ]
        assert program.request(key, max_tokens=1).wait("end")["reason"] == "length"
    assert reasons == ["unknown_key", "out_of_scope"]
    for stream in bad:
        assert stream.wait("refused")["reason"] == "bad_request"
        assert key not in str(stream.record)
