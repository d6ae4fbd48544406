"""Logprobs stay with their tokens when the gate drops, defers and adds outputs.

vLLM's real scheduler and output processor run on made-up model output, with and without the gate.
"""

import functools

import pytest
from harness import until
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm_loop import PROMPT, Loop

from haltgate._kit.stamps import Stamp
from haltgate.vllm._internals.engine_core import scheduler

TOKENS = 14
#: Each stream's `logprobs`. The widest ends first, so that steps differ in width.
STREAMS = {"first": 1, "second": 2, "widest": 5, "without": None}
LENGTHS = dict.fromkeys(STREAMS, TOKENS) | {"widest": 5}


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def overlapping(request):
    return request.param


@pytest.fixture(params=[[], [1, 2, 3]], ids=["plain", "speculating"])
def drafts(request):
    return request.param


@pytest.fixture
def ungated(overlapping, drafts):
    loop = Loop(AsyncScheduler if overlapping else Scheduler, overlapping)
    start(loop, drafts, dict.fromkeys(STREAMS))
    finish(loop, STREAMS)
    streams = {id_: loop.logprobs(id_) for id_ in STREAMS}
    assert [len(streams[id_].sampled) for id_ in STREAMS] == [TOKENS, TOKENS, 5, 0]
    assert len(streams["first"].prompt) == len(PROMPT)
    return streams


@pytest.fixture
def gated(gate, overlapping, drafts):
    def run(grants):
        loop = Loop(functools.partial(scheduler.gated, gate), overlapping)
        stamps = {id_: Stamp(gate.admit(grants[id_].key).ticket()).encode() for id_ in STREAMS}
        start(loop, drafts, stamps)
        return loop

    return run


def start(loop, drafts, stamps):
    loop.speculate(drafts)
    for id_, width in STREAMS.items():
        loop.add(id_, stamps[id_], LENGTHS[id_], logprobs=width)


def finish(loop, ids):
    until(lambda: all(map(loop.endings, ids)) or loop.step(), "the streams to end")


def advance(loop, steps):
    """Leaves a step in flight."""
    for _ in range(steps):
        loop.step()
    if not loop.in_flight:
        loop.schedule()


def assert_as_ungated(loop, ungated, *, cut=None):
    for id_, expected in ungated.items():
        tokens, got = len(loop.tokens(id_)), loop.logprobs(id_)
        assert id_ == cut or tokens == LENGTHS[id_]
        assert got.sampled == expected.sampled[:tokens]
        assert not tokens or got.prompt == expected.prompt


@pytest.mark.parametrize("paused", ["first", "widest"])
@pytest.mark.parametrize(("steps_before", "steps_paused"), [(0, 1), (1, 1), (1, 6)])
def test_a_pause_changes_no_streams_logprobs(
    plane, gated, ungated, paused, steps_before, steps_paused
):
    grants = dict.fromkeys(STREAMS, plane.grant()) | {paused: plane.grant()}
    loop = gated(grants)
    advance(loop, steps_before)
    grants[paused].act("pause")
    for _ in range(steps_paused):
        loop.step()
    assert not loop.endings(paused)
    grants[paused].act("resume")
    finish(loop, STREAMS)
    assert_as_ungated(loop, ungated)


@pytest.mark.parametrize("while_vllm_handles_it", [False, True])
def test_a_revoke_changes_no_streams_logprobs(
    plane, gated, ungated, monkeypatch, while_vllm_handles_it
):
    grants = dict.fromkeys(STREAMS, plane.grant()) | {"first": plane.grant()}
    loop = gated(grants)
    advance(loop, 1)
    revoke, update = lambda: grants["first"].act("revoke"), Scheduler.update_from_output
    with monkeypatch.context() as patch:
        if while_vllm_handles_it:
            patch.setattr(Scheduler, "update_from_output", lambda *args: revoke() and update(*args))
        else:
            revoke()
        loop.update()
    finish(loop, STREAMS)
    assert (len(loop.tokens("first")), loop.endings("first")) == (1, ["haltgate:revoked"])
    assert_as_ungated(loop, ungated, cut="first")


@pytest.mark.parametrize("tokens", [0, 3, 5])
def test_a_spent_budget_changes_no_streams_logprobs(plane, gated, ungated, tokens):
    grants = dict.fromkeys(STREAMS, plane.grant(budget=1000))
    loop = gated(grants | {"first": plane.grant(budget=len(PROMPT) + tokens)})
    finish(loop, STREAMS)
    assert (len(loop.tokens("first")), loop.endings("first")) == (tokens, ["haltgate:exhausted"])
    assert_as_ungated(loop, ungated, cut="first")
