"""What only a scheduler driven by hand can show: stops at exact points, and speculation."""

import functools
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from harness import TIMEOUT_S, until
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm_loop import PROMPT, STOP, TOKEN, Loop

import haltgate
from haltgate._kit.stamps import Stamp
from haltgate.vllm._internals.engine_core import scheduler


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def loop(request, gate):
    return Loop(functools.partial(scheduler.gated, gate), overlapping=request.param)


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


def test_a_grants_pause_does_not_hold_up_vllms_own(plane, loop, stamp):
    grant = plane.grant()
    loop.add("a", stamp(grant), max_tokens=2)
    loop.schedule()
    grant.act("pause")
    loop.update()
    loop.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert not loop.scheduler.has_requests()
    loop.scheduler.set_pause_state(PauseState.UNPAUSED)
    grant.act("resume")
    drain(loop)
    assert (loop.tokens("a"), loop.endings("a")) == ([TOKEN] * 2, ["length"])


@pytest.mark.skipif(not hasattr(Scheduler, "_can_start_waiting"), reason="new in vLLM 0.36")
def test_a_paused_request_is_not_counted_as_a_prefill_that_could_start(plane, gate, loop, stamp):
    grant = plane.grant()
    request = loop.add("a", stamp(grant))
    assert loop.scheduler._can_start_waiting(request)
    grant.act("pause")
    loop.step()
    assert not loop.scheduler._can_start_waiting(request)
    assert spent(gate, grant) == 0


def test_a_new_gate_ends_the_old_ones_requests_and_serves_new_ones(plane, gate, loop, stamp):
    grant = plane.grant(budget=1000)
    old, new = stamp(grant), stamp(grant)
    loop.add("running", old)
    step_until(loop, lambda: loop.tokens("running"))
    released = loop.tokens("running")
    gate.close()
    loop.add("queued", old)
    with haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S) as replacement:
        loop.scheduler.replace_gate(replacement)
        loop.add("new", new, max_tokens=2)
        drain(loop)
    assert loop.tokens("running") == released
    endings = [loop.endings(id_) for id_ in ("running", "queued", "new")]
    assert endings == [["haltgate:closed"], ["haltgate:closed"], ["length"]]


def test_with_every_request_paused_a_step_waits_for_a_change(plane, loop, stamp, monkeypatch):
    grant = plane.grant()
    loop.add("a", stamp(grant))
    grant.act("pause")
    for _ in range(3):
        loop.step()
    monkeypatch.setattr(loop.scheduler, "_idle_wait_s", TIMEOUT_S)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(loop.scheduler.schedule)
        assert not wait([step], timeout=0.2).done
        grant.act("resume")
        assert list(step.result().num_scheduled_tokens) == ["a"]


@pytest.mark.parametrize("overlapping", [False, True])
def test_an_outage_keeps_memory_for_the_grace_and_then_ends_the_request(plane, overlapping):
    grant, loops = plane.grant(), []
    for grace in (TIMEOUT_S * 2, 0.5):
        gate = haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S, outage_grace=grace)
        loop = Loop(functools.partial(scheduler.gated, gate), overlapping)
        permit = gate.admit(grant.key)
        loop.add("a", Stamp(permit.ticket()).encode(), max_tokens=10)
        step_until(loop, lambda loop=loop: loop.tokens("a"))
        loops.append((loop, permit, loop.tokens("a")))
    plane.kill()
    until(lambda: not any(permit.check() for _, permit, _ in loops), "the leases to end")

    (long_grace, _, kept), (short_grace, _, cut) = loops
    drain(short_grace)
    assert (short_grace.tokens("a"), short_grace.endings("a")) == (cut, ["haltgate:stale"])
    for _ in range(3):
        long_grace.step()
    assert long_grace.tokens("a") == kept
    assert not any(step.num_scheduled_tokens for step, _ in long_grace.in_flight)
    assert long_grace.scheduler.get_kv_cache_usage() > 0
    plane.start()
    drain(long_grace)
    assert (len(long_grace.tokens("a")), long_grace.endings("a")) == (10, ["length"])


def test_an_id_can_be_used_again_straight_after_an_abort(plane, loop, stamp):
    loop.add("a", stamp(plane.grant()))
    loop.scheduler.finish_requests("a", RequestStatus.FINISHED_ABORTED)
    loop.add("a", stamp(plane.grant()), max_tokens=1)
    drain(loop)
    assert loop.endings("a") == ["length"]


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
