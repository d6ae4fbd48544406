"""Asking, waiting and claiming from Python, and the decorator."""

import asyncio
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import TIMEOUT_S, until

import haltgate
from haltgate.client import Conflict, Forbidden, Invalid, LimitExceeded

HERE = {"workspace": "shop", "revision": "abc123", "tool_schema_version": "1"}


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def denial(call):
    with pytest.raises(haltgate.Denied) as denied:
        call()
    return denied.value.reason, denied.value.retryable


def pending(admin):
    return until(lambda: list(admin.approvals(state="pending")), "a request")[0]


def test_action_is_claimed_once_after_its_approval(agent, admin):
    action = agent.request_action("deploy", {"service": "cart"}, environment=HERE)
    assert action.state == "pending"
    assert not action.wait(timeout=0.01)
    assert denial(action.claim) == ("awaiting_approval", True)
    with pytest.raises(Forbidden):
        agent.approve(action.id)

    admin.approve(action.id, reason="go")

    assert action.wait().reason == "go"
    action.claim()
    assert action.state == "unknown"
    assert denial(action.claim) == ("already_claimed", False)
    action.finish(detail="cart is up")
    assert (admin.approval(action.id).state, action.state) == ("succeeded", "succeeded")


def test_rejection_is_final_and_its_denial_crosses_processes(agent, admin):
    action = agent.request_action("deploy", {})
    admin.reject(action.id)
    assert not action.wait()
    with pytest.raises(haltgate.Denied) as denied:
        action.claim()
    copy = pickle.loads(pickle.dumps(denied.value))
    assert (copy.reason, copy.retryable, str(copy)) == ("rejected", False, str(denied.value))


@pytest.mark.parametrize("changed", [*HERE, "arguments"])
def test_change_before_the_claim_voids_the_approval(agent, admin, changed):
    arguments, environment = {"service": "cart"}, dict(HERE)
    action = agent.request_action("deploy", arguments, environment=lambda: environment)
    admin.approve(action.id)

    (arguments if changed == "arguments" else environment)[changed] = "other"

    assert denial(action.claim) == ("action_changed", False)
    assert action.state == "void"
    arguments.pop("arguments", None)
    assert denial(lambda: action.claim(environment=HERE)) == ("action_changed", False)


def test_wait_outlasts_a_restart(plane, agent, admin, pool):
    action = agent.request_action("deploy", {})
    plane.kill()
    waiting = pool.submit(action.wait, TIMEOUT_S)
    with pytest.raises(haltgate.client.Unreachable):
        action.wait(timeout=0.01)
    plane.start()
    admin.approve(action.id)
    assert waiting.result(TIMEOUT_S)
    assert action.claim().resumed


def test_state_comes_back_to_the_same_key_and_never_holds_one(plane, grant, agent):
    action = agent.request_action("deploy", {})
    state = {"messages": ["é" * 100_000], "step": 3}
    assert action.save_run(state).has_run_state
    with pytest.raises(Invalid, match="Haltgate key"):
        action.save_run({"context": f"Bearer {grant.key}"})
    with pytest.raises(LimitExceeded, match="run_bytes"):
        action.save_run("x" * 2**23)
    assert haltgate.Client(plane.url, grant.key).load_run(action.id) == state


def test_state_comes_back_with_the_fields_that_an_approver_is_not_shown(plane, agent):
    plane.call("policy", {"text": "[tools.deploy]\ntier = 'ask'\nredact = ['pin']"})
    action = agent.request_action("deploy", {"pin": "open sesame"})
    action.save_run({"pin": "open sesame"})
    assert action.approval.action.arguments == {"pin": "[redacted]"}
    assert agent.load_run(action.id) == {"pin": "open sesame"}


@pytest.mark.parametrize("value", [math.nan, object(), 2.0**53, 2**64])
def test_argument_that_cannot_be_shown_exactly_is_refused(agent, value):
    with pytest.raises(Invalid):
        agent.request_action("pay", {"amount": value})


def test_decorated_function_runs_only_once_approved(agent, admin, pool):
    ran = []

    @agent.guard(environment=HERE, timeout=TIMEOUT_S)
    def deploy(service, replicas=2):
        ran.append(service)
        return 1 / replicas

    call = pool.submit(deploy, "cart")
    request = pending(admin)
    assert request.action.tool == "deploy"
    assert (request.action.arguments, ran) == ({"service": "cart", "replicas": 2}, [])
    admin.approve(request.id)
    assert call.result(TIMEOUT_S) == 0.5
    assert admin.approval(request.id).state == "succeeded"

    call = pool.submit(deploy, "till", 0)
    failed = admin.approve(pending(admin).id).id
    assert isinstance(call.exception(TIMEOUT_S), ZeroDivisionError)
    assert (admin.approval(failed).state, admin.approval(failed).detail) == (
        "failed",
        "ZeroDivisionError",
    )

    call = pool.submit(deploy, "vault")
    admin.reject(pending(admin).id)
    assert denial(lambda: call.result(TIMEOUT_S)) == ("rejected", False)
    assert ran == ["cart", "till"]


def test_decorated_function_is_ruled_on_again_under_a_new_policy(plane, agent, admin, pool):
    call = pool.submit(agent.guard("search", timeout=TIMEOUT_S)(lambda: "found"))
    first = pending(admin)
    plane.call("policy", {"text": "[tools.search]\ntier = 'automatic'"})
    assert call.result(TIMEOUT_S) == "found"
    assert admin.approval(first.id).void_because == "policy_changed"


def test_withdrawn_action_cannot_be_claimed(agent, admin):
    action = agent.request_action("deploy", {})
    admin.approve(action.id)
    withdrawn = admin.withdraw(action.id, reason="wrong host")
    assert (withdrawn.state, withdrawn.withdrawn_by) == ("void", "token:admin")
    assert denial(action.claim) == ("withdrawn", False)

    action = agent.request_action("deploy", {})
    admin.approve(action.id)
    action.claim()
    with pytest.raises(Conflict):
        admin.withdraw(action.id)


@pytest.mark.parametrize("cause", ["withdrawn", "approver_revoked"])
def test_decorated_function_neither_runs_nor_asks_again_once_its_approval_is_taken_back(
    plane, grant, agent, admin, pool, cause
):
    ran, reads = [], []
    lead = plane.call("tokens", {"name": "lead", "role": "approver"})["key"]
    deploy = agent.guard("deploy", environment=lambda: reads.append(1), timeout=TIMEOUT_S)
    call = pool.submit(deploy(lambda: ran.append(1)))
    request = pending(admin)
    grant.act("pause")
    haltgate.Client(plane.url, lead).approve(request.id)
    until(lambda: len(reads) > 2, "a second try at the claim")

    if cause == "withdrawn":
        admin.withdraw(request.id)
    else:
        plane.call("tokens/lead/revoke", {})
    grant.act("resume")

    assert denial(lambda: call.result(TIMEOUT_S)) == (cause, False)
    assert ([it.id for it in admin.approvals()], ran) == ([request.id], [])


def test_decorated_function_does_not_run_unasked(plane, grant, agent):
    ran = []
    search = agent.guard("search", timeout=0.01)(lambda: ran.append(1))
    assert denial(search) == ("awaiting_approval", True)
    plane.call("policy", {"text": "[tools.search]\ntier = 'automatic'"})
    grant.act("pause")
    assert denial(search) == ("paused", True)
    grant.act("revoke")
    assert denial(search) == ("revoked", False)
    plane.kill()
    with pytest.raises(haltgate.client.Unreachable):
        search()
    assert ran == []


def test_function_whose_body_would_run_later_is_refused(agent):
    async def coroutine(): ...

    def generator():
        yield

    for function in (coroutine, generator):
        with pytest.raises(TypeError):
            agent.guard()(function)


def test_async_client_asks_and_guards(plane, grant, admin):
    plane.call("policy", {"text": "[tools.search]\ntier = 'automatic'"})
    client = haltgate.AsyncClient(plane.url, grant.key)

    @client.guard()
    async def search(query):
        return query.upper()

    async def main():
        action = await client.request_action("deploy", {})
        admin.approve(action.id)
        assert await action.wait()
        await action.claim()
        return await search("cats")

    assert asyncio.run(main()) == "CATS"
    actions = admin.revoke(grant.name).actions
    assert [it.tool for it in actions.done.actions] == ["search"]
    assert [it.tool for it in actions.under_way.actions] == ["deploy"]
