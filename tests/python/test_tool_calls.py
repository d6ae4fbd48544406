"""What real tools and real models bring to an approval."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pydantic
import pytest
from agents import RunContextWrapper
from harness import TIMEOUT_S, until

import haltgate
from haltgate.client import ActionDenied


def pending(admin):
    return until(lambda: list(admin.approvals(state="pending")), "a request")[0]


def test_guard_that_gives_up_withdraws_its_request_and_so_ends_the_hold(plane, grant, agent, admin):
    plane.call("policy", {"text": "[tools.deploy]\ntier = 'ask'\nhold_tokens = true"})
    with pytest.raises(ActionDenied, match="awaiting_approval"):
        agent.guard("deploy", timeout=0.05)(lambda: None)()
    assert [it.void_because for it in admin.approvals()] == ["withdrawn"]
    assert grant.show()["state"] == "active"


@pytest.mark.asyncio
async def test_guard_that_is_cancelled_withdraws_its_request(plane, grant, admin):
    asked = asyncio.Event()
    client = haltgate.AsyncClient(plane.url, grant.key)
    perform = client._perform

    async def note_the_wait(step):
        if "wait_ms" in str(step.url):
            asked.set()
        return await perform(step)

    client._perform = note_the_wait
    call = asyncio.create_task(client.guard("deploy")(asyncio.sleep)(0))
    await asked.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert [it.void_because for it in admin.approvals()] == ["withdrawn"]


def test_large_integer_is_shown_bound_and_ruled_on_exactly(plane, agent, admin):
    id = 1234567890123456789
    policy = f"[tools.read]\ntier = 'conditional'\nwhen = 'action.arguments.id == {id}'"
    plane.call("policy", {"text": policy})
    states = [agent.request_action("read", {"id": it}).state for it in (id, id + 1)]
    assert states == ["approved", "pending"]

    arguments = {"id": id}
    action = agent.request_action("delete", arguments)
    assert admin.approve(action.id).action.arguments == {"id": id}
    arguments["id"] += 1
    with pytest.raises(ActionDenied, match="action_changed"):
        action.claim()

    admin.reject(agent.request_action("delete", {"id": id}).id)
    states = [agent.request_action("delete", {"id": it}).state for it in (id, id + 1)]
    assert states == ["rejected", "pending"]


class Order(pydantic.BaseModel):
    number: int
    folder: Path


def test_guard_takes_models_and_paths_and_leaves_out_contexts(plane, agent, admin):
    plane.call("policy", {"text": "[defaults]\ntier = 'automatic'"})

    @agent.guard(ignore="connection")
    def export(context, order, to, connection):
        return order.number

    order = Order(number=7, folder="in")
    assert export(RunContextWrapper({"pin": "secret"}), order, [Path("out")], object()) == 7
    shown = {"order": {"number": 7, "folder": "in"}, "to": ["out"]}
    assert [it.action.arguments for it in admin.approvals()] == [shown]
    with pytest.raises(TypeError, match="conection"):
        agent.guard(ignore=["conection"])(lambda connection: None)


def test_reason_of_a_rejection_reaches_the_caller_and_each_repeat(agent, admin):
    push = agent.guard("push", timeout=TIMEOUT_S)(lambda: None)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(push)
        admin.reject(pending(admin).id, reason="not on a Friday")
        with pytest.raises(ActionDenied, match="not on a Friday"):
            call.result()
    with pytest.raises(ActionDenied, match="not on a Friday"):
        agent.request_action("push", {}).claim()
