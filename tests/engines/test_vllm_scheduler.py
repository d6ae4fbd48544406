"""What only a scheduler driven by hand can show: stops at exact points, and speculation."""

import functools
import importlib
import sys

import pytest
from harness import until
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm_loop import PROMPT, STOP, TOKEN, Loop

import haltgate
from haltgate.vllm import _internals
from haltgate.vllm._calls import Stamp


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def loop(request, gate):
    return Loop(functools.partial(_internals.gated_scheduler, gate), overlapping=request.param)


@pytest.fixture
def stamp(gate):
    return lambda grant, **more: Stamp(
        gate.admit_ignoring_scope(grant.key).ticket(), **more
    ).encode()


def step_until(loop, condition):
    until(lambda: loop.step() or condition(), "the scheduler")


def drain(loop):
    """Steps only while vLLM's own loop would."""
    until(lambda: not loop.scheduler.has_requests() or loop.step(), "the scheduler to empty")
    while loop.in_flight:
        loop.update()
    assert loop.scheduler.get_kv_cache_usage() == 0


def spent(gate, grant):
    gate.close()
    return grant.spent()


@pytest.mark.parametrize("drafts", [[], [1, 2, 3]])
def test_a_revoke_at_any_point_of_the_loop_stops_the_engines_own_count(plane, loop, stamp, drafts):
    loop.speculate(drafts)
    loop.add("bystander", stamp(plane.grant()))
    for point in range(8):
        grant, id_ = plane.grant(), f"stopped-{point}"
        request = loop.add(id_, stamp(grant), client_index=point)
        for _ in range(point):
            loop.schedule() if len(loop.in_flight) < loop.depth else loop.update()
        accepted, released = request.num_output_tokens, loop.tokens(id_)

        grant.act("revoke")
        before = len(loop.tokens("bystander"))
        for _ in range(4):
            step = loop.schedule() if len(loop.in_flight) < loop.depth else None
            assert step is None or id_ not in step.num_scheduled_tokens
            loop.update()

        assert (request.num_output_tokens, loop.tokens(id_)) == (accepted, released)
        assert loop.endings(id_) == ["haltgate:revoked"]
        assert {client for client, _ in loop.outputs[id_]} == {point}
        assert len(loop.tokens("bystander")) >= before + 4
    assert accepted > 0
    loop.scheduler.finish_requests("bystander", RequestStatus.FINISHED_ABORTED)
    drain(loop)


def test_a_revoke_while_vllm_handles_the_output_releases_none_of_it(
    plane, loop, stamp, monkeypatch
):
    grant = plane.grant()
    loop.add("a", stamp(grant), max_tokens=1)
    update = Scheduler.update_from_output
    monkeypatch.setattr(
        Scheduler, "update_from_output", lambda *args: grant.act("revoke") and update(*args)
    )
    drain(loop)
    assert (loop.tokens("a"), loop.endings("a")) == ([], ["haltgate:revoked"])


@pytest.mark.parametrize("tokens", range(8))
def test_speculation_uses_up_a_budget_exactly(plane, gate, loop, stamp, tokens):
    loop.speculate([1, 2, 3])
    grant = plane.grant(budget=len(PROMPT) + tokens)
    loop.add("a", stamp(grant))
    drain(loop)
    assert (len(loop.tokens("a")), loop.endings("a")) == (tokens, ["haltgate:exhausted"])
    assert spent(gate, grant) == len(PROMPT) + tokens


def test_drafts_beyond_a_stop_token_are_not_charged(plane, gate, loop, stamp):
    loop.speculate([1, STOP, 3])
    grant = plane.grant(budget=1000)
    loop.add("a", stamp(grant))
    drain(loop)
    assert (loop.tokens("a")[-3:], loop.endings("a")) == ([TOKEN, 1, STOP], ["stop"])
    assert spent(gate, grant) == len(PROMPT) + len(loop.tokens("a"))


def test_an_abort_is_charged_for_what_was_released_and_nothing_for_a_queue(
    plane, gate, loop, stamp
):
    grant = plane.grant()
    for id_ in "abcde":
        loop.add(id_, stamp(grant))
    step_until(loop, lambda: len(loop.tokens("a")) >= 3)
    loop.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    drain(loop)
    assert spent(gate, grant) == sum(len(PROMPT) + len(loop.tokens(id_)) for id_ in "abcd")


def test_siblings_pay_for_their_prompt_once_even_one_after_another(plane, gate, loop, stamp):
    grant = plane.grant(budget=len(PROMPT) + 3)
    for id_ in "abc":
        loop.add(id_, stamp(grant, prompt="shared"), max_tokens=1)
        drain(loop)
        assert loop.endings(id_) == ["length"]
    assert spent(gate, grant) == len(PROMPT) + 3


def test_paused_requests_give_way_and_lose_no_token(plane, gate, loop, stamp):
    grant = plane.grant()
    for id_ in "abcd":
        loop.add(id_, stamp(grant), max_tokens=10)
    loop.add("queued", stamp(plane.grant()), max_tokens=10)
    step_until(loop, lambda: len(loop.tokens("a")) >= 3)
    if len(loop.in_flight) < loop.depth:
        loop.schedule()
    released = loop.tokens("a")

    grant.act("pause")
    step_until(loop, lambda: loop.endings("queued"))
    assert (loop.tokens("a"), loop.scheduler.get_kv_cache_usage()) == (released, 0)
    grant.act("resume")
    drain(loop)

    assert [(len(loop.tokens(id_)), loop.endings(id_)) for id_ in "abcd"] == [(10, ["length"])] * 4
    assert spent(gate, grant) == 4 * (len(PROMPT) + 10)


@pytest.mark.parametrize(
    ("then", "tokens", "endings"),
    [("resume", [TOKEN], ["length"]), ("revoke", [], ["haltgate:revoked"]), ("abort", [], [])],
)
def test_a_last_token_in_flight_waits_out_a_pause(plane, loop, stamp, then, tokens, endings):
    grant = plane.grant()
    loop.add("a", stamp(grant), max_tokens=1)
    loop.schedule()
    grant.act("pause")
    for _ in range(3):
        loop.step()
    assert (loop.outputs["a"], loop.scheduler.has_requests()) == ([], True)
    if then == "abort":
        loop.scheduler.finish_requests(["a"], RequestStatus.FINISHED_ABORTED)
    else:
        grant.act(then)
    drain(loop)
    assert (loop.tokens("a"), loop.endings("a")) == (tokens, endings)


def test_an_adapter_needs_its_own_name_in_scope(plane, loop, stamp):
    base, tuned = plane.grant(models=["m"]), plane.grant(models=["sql"])
    adapter = {"lora_request": LoRARequest("sql", 1, "unused")}
    loop.add("base on base", stamp(base), 1)
    loop.add("tuned on adapter", stamp(tuned), 1, **adapter)
    loop.add("base on adapter", stamp(base, alias="m"), 1, **adapter)
    loop.add("tuned on base", stamp(tuned), 1)
    drain(loop)
    ran = {id_ for id_ in loop.outputs if loop.endings(id_) != ["haltgate:out_of_scope"]}
    assert ran == {"base on base", "tuned on adapter"}


@pytest.mark.parametrize("bad", [None, "", "7", "[7]", '["t1.nonsense"]', "[]"])
def test_a_request_without_a_sound_stamp_never_runs(loop, bad):
    loop.add("a", bad)
    assert not loop.schedule().num_scheduled_tokens
    drain(loop)
    (ending,) = loop.endings("a")
    assert "--middleware haltgate.vllm.Middleware" in ending


def test_if_vllm_stopped_asking_before_it_starts_a_request_no_token_would_leave(
    plane, loop, stamp, monkeypatch
):
    monkeypatch.setattr(loop.scheduler, "_handle_blocked_waiting_request", lambda _: True)
    loop.add("a", stamp(plane.grant()))
    drain(loop)
    assert (loop.tokens("a"), loop.endings("a")) == ([], ["haltgate:internal"])


@pytest.mark.parametrize(
    ("name", "changed", "complaint"),
    [
        ("_preempt_request", None, "has no `_preempt_request`"),
        ("finish_requests", lambda self, ids: [], r"takes \(ids\)"),
        ("schedule", lambda self: None, "does not use"),
    ],
)
def test_a_changed_hook_is_named(monkeypatch, name, changed, complaint):
    if changed is None:
        monkeypatch.delattr(Scheduler, name)
    else:
        monkeypatch.setattr(Scheduler, name, changed)
    with pytest.raises(haltgate.SetupError, match=complaint):
        _internals.check_hooks()


def test_an_untested_version_is_refused_unless_allowed(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "9.9.9")
    monkeypatch.setattr(haltgate.vllm, "_internals", _internals)
    monkeypatch.delitem(sys.modules, _internals.__name__)
    with pytest.raises(haltgate.SetupError, match=r"vLLM 9\.9\.9.*Tested versions: 0\.35\.0"):
        importlib.import_module(_internals.__name__)
    monkeypatch.setenv("HALTGATE_ALLOW_UNTESTED_VLLM", "1")
    assert importlib.import_module(_internals.__name__).TESTED
