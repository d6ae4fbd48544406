"""The real Agents SDK, with a scripted model and tools that write to a file."""

import asyncio
import base64
import json
import os
import subprocess
import sys

import pydantic
import pytest
from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    Runner,
    UserError,
    function_tool,
    set_tracing_disabled,
)
from agents.run_config import ToolExecutionConfig
from agents.testing import ScriptedModel, assistant_message, function_call
from harness import ROOT, TIMEOUT_S, until

import haltgate
from haltgate.client import Forbidden, Invalid, Unauthenticated
from haltgate.openai_agents import Approvals

EXAMPLE = ROOT / "examples" / "agent"
DONE = [assistant_message("done")]

set_tracing_disabled(True)


class Shop:
    """One grant, an operator's client, and a refund tool whose effects can be counted."""

    def __init__(self, plane, folder):
        self.plane, self.folder, self.grant = plane, folder, plane.grant()
        self.admin = haltgate.Client(plane.url, plane.admin_token)
        self.ledger = folder / "refunds.txt"
        self.ledger.touch()
        self.processes, self.announced = [], []

    def refunds(self):
        return self.ledger.read_text().splitlines()

    def approver(self, name):
        token = self.plane.call("tokens", {"name": name, "role": "approver"})["key"]
        return haltgate.Client(self.plane.url, token)

    def example(self, *arguments):
        env = {**os.environ, "HALTGATE_URL": self.plane.url, "HALTGATE_TOKEN": self.grant.key}
        command = [sys.executable, EXAMPLE / "agent.py", *arguments]
        options = {"cwd": self.folder, "env": env, "stdout": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen(command, **options))
        return self.processes[-1]

    def agent(self, *steps, description="Pays back.", tools=(), **options):
        """As a new process would build it."""

        @function_tool(description_override=description)
        def refund(order: str, amount: int = 10) -> str:
            with self.ledger.open("a") as ledger:
                print(order, 100 // amount, file=ledger)
            return "refunded"

        approvals = Approvals(haltgate.AsyncClient(self.plane.url, self.grant.key), **options)
        model = ScriptedModel([*steps, DONE])
        return approvals, Agent("support", model=model, tools=[approvals.guard(refund), *tools])

    async def stored(self, count=1):
        """Waits for that many pending requests with a run, and returns them oldest first."""

        def look():
            found = [it for it in self.admin.approvals(state="pending") if it.has_run_state]
            return len(found) == count and found[::-1]

        return await asyncio.to_thread(until, look, "a stored run")

    async def cut_short(self, run):
        """Cancels it once its request is announced. Any sooner, it would withdraw the request."""
        run = asyncio.create_task(run)
        await asyncio.to_thread(until, lambda: self.announced, "a pending request")
        run.cancel()
        return self.announced.pop().id

    async def abandoned(self, asked="refund", **options):
        """The id of a request whose process has gone."""
        approvals, agent = self.agent([call("A")], on_pending=self.announced.append, **options)
        return await self.cut_short(approvals.run(agent, asked))


@pytest.fixture
def shop(plane, tmp_path):
    shop = Shop(plane, tmp_path)
    yield shop
    for process in shop.processes:
        process.kill()
        process.communicate()


def call(order, call_id=None, **more):
    return function_call("refund", {"order": order, **more}, call_id=call_id or f"call-{order}")


def outputs(result):
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_decision_holds_when_agent_and_plane_are_killed_and_another_person_decides(shop, decision):
    first, second = shop.approver("first"), shop.approver("second")
    policy = (EXAMPLE / "policy.toml").read_text()
    shop.plane.call(
        "policy", {"text": policy.replace("[defaults]", "[defaults]\napprover='first'")}
    )
    agent = shop.example()
    id = agent.stdout.readline().removeprefix("waiting for ").strip()

    agent.kill()
    shop.plane.kill()
    shop.plane.start()

    resumed = [shop.example("--resume", id) for _ in range(2)]
    assert [it.stdout.readline() for it in resumed] == [f"waiting for {id}\n"] * 2
    with pytest.raises(Forbidden):
        second.approve(id)
    first.reassign(id, "second")
    assert shop.refunds() == []
    getattr(second, decision)(id, reason="checked the order")

    said = [it.communicate(timeout=TIMEOUT_S)[0] for it in resumed]
    assert [it.returncode for it in resumed] == [0, 0]
    approval = shop.admin.approval(id)
    assert approval.decided_by == "second"
    if decision == "approve":
        assert shop.refunds() == ["ORD-1007 120"]
        assert sorted("already_claimed" in it for it in said) == [False, True]
        assert (approval.state, approval.resumed) == ("succeeded", True)
    else:
        assert shop.refunds() == []
        assert all("checked the order" in it for it in said)


@pytest.mark.asyncio
async def test_of_two_parallel_calls_only_the_approved_one_runs(shop):
    approvals, agent = shop.agent([call("A"), call("B")])
    run = asyncio.create_task(approvals.run(agent, "refund"))
    requests = {it.action.arguments["order"]: it.id for it in await shop.stored(2)}
    shop.admin.approve(requests["B"])
    shop.admin.reject(requests["A"])
    assert (await run).final_output == "done"
    assert shop.refunds() == ["B 10"]


@pytest.mark.asyncio
async def test_approved_tool_does_not_run_once_its_grant_is_revoked(shop):
    approvals, agent = shop.agent([call("A")])
    state = (await Runner.run(agent, "refund")).to_state()
    id = await shop.abandoned()
    shop.admin.approve(id)

    receipt = shop.admin.revoke(shop.grant.name)

    assert [it.id for it in receipt.actions.cancelled.actions] == [id]
    with pytest.raises(Unauthenticated):
        await approvals.resume(agent, id)
    with pytest.raises(haltgate.Denied, match="revoked"):
        await approvals.run(agent, state)
    # The SDK's own approval, from a state that the app kept, is no way round.
    state.approve(state.get_interruptions()[0])
    with pytest.raises(UserError, match="revoked"):
        await Runner.run(agent, state)
    assert shop.refunds() == []


@pytest.mark.asyncio
async def test_automatic_call_that_is_withdrawn_while_another_waits_does_not_run(shop):
    @function_tool
    def ship() -> str:
        return "shipped"

    shop.plane.call("policy", {"text": "[tools.refund]\ntier = 'automatic'"})
    approvals, agent = shop.agent([call("A"), function_call("ship", {}, call_id="call-ship")])
    agent.tools.append(approvals.guard(ship))
    run = asyncio.create_task(approvals.run(agent, "refund"))
    (waiting,) = await shop.stored()
    shop.admin.withdraw(next(shop.admin.approvals(tool="refund")).id)
    shop.admin.approve(waiting.id)

    refund, shipment = outputs(await run)
    assert ("withdrawn" in refund, shipment, shop.refunds()) == (True, "shipped", [])


@pytest.mark.asyncio
async def test_model_is_told_of_a_request_that_is_withdrawn_while_it_waits(shop):
    approvals, agent = shop.agent([call("A")], on_pending=lambda it: shop.admin.withdraw(it.id))
    assert "withdrawn" in outputs(await approvals.run(agent, "refund"))[0]
    assert shop.refunds() == []


@pytest.mark.asyncio
async def test_resume_neither_runs_nor_asks_again_once_the_approver_is_revoked(shop):
    id = await shop.abandoned()
    shop.approver("lead").approve(id)
    shop.plane.call("tokens/lead/revoke", {})

    approvals, agent = shop.agent(on_pending=lambda it: shop.admin.approve(it.id))
    assert "approver_revoked" in outputs(await approvals.resume(agent, id))[0]
    assert ([it.id for it in shop.admin.approvals()], shop.refunds()) == ([id], [])


@pytest.mark.asyncio
async def test_asking_again_for_a_rejected_call_prompts_no_one_and_pauses_the_grant(shop):
    prompts = []

    def reject(approval):
        prompts.append(shop.admin.reject(approval.id))

    approvals, agent = shop.agent(*([call("A", f"try-{n}")] for n in range(6)), on_pending=reject)
    result = await approvals.run(agent, "refund")
    assert ["rejected" in it for it in outputs(result)] == [True] * 6
    assert (len(prompts), shop.refunds(), shop.grant.show()["state"]) == (1, [], "paused")


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "changed",
    [
        {"environment": {"workspace": "other", "revision": "1"}},
        {"environment": {"workspace": "shop", "revision": "2"}},
        {"description": "Pays back twice."},
    ],
)
async def test_resuming_in_a_changed_environment_asks_again(shop, changed):
    same = {"environment": {"workspace": "shop", "revision": "1"}}
    id = await shop.abandoned(**same)
    shop.admin.approve(id)

    approvals, agent = shop.agent(**{**same, **changed})
    run = asyncio.create_task(approvals.resume(agent, id))

    (again,) = await shop.stored()
    assert (shop.admin.approval(id).void_because, shop.refunds()) == ("action_changed", [])
    shop.admin.approve(again.id)
    await run
    assert shop.refunds() == ["A 10"]


@pytest.mark.asyncio
async def test_automatic_calls_need_nobody_and_their_outcomes_are_recorded(shop):
    shop.plane.call("policy", {"text": "[tools.refund]\ntier = 'automatic'"})
    malformed = function_call("refund", "{not json", call_id="call-C")
    approvals, agent = shop.agent([call("A")], [call("B", amount=0)], [malformed])
    result = await approvals.run(agent, "refund", context={"user": "u1"})
    assert (result.final_output, result.context_wrapper.context) == ("done", {"user": "u1"})
    assert [it.state for it in shop.admin.approvals()] == ["failed", "succeeded"]
    assert "not a JSON object" in outputs(result)[2]
    assert shop.refunds() == ["A 10"]


@pytest.mark.asyncio
async def test_interruption_for_another_tool_is_left_to_the_app(shop):
    @function_tool(needs_approval=True)
    def wipe() -> str:
        raise AssertionError("it was never approved")

    shop.plane.call("policy", {"text": "[tools.refund]\ntier = 'automatic'"})
    step = [call("A"), function_call("wipe", {}, call_id="call-wipe")]
    approvals, agent = shop.agent(step, tools=[wipe])
    result = await approvals.run(agent, "refund")
    assert ([it.name for it in result.interruptions], shop.refunds()) == (["wipe"], ["A 10"])


@pytest.mark.asyncio
async def test_unguarded_tool_of_the_same_name_is_not_approved(shop):
    @function_tool(name_override="refund", needs_approval=True)
    def namesake(order: str) -> str:
        raise AssertionError("it was never approved")

    shop.plane.call("policy", {"text": "[tools.refund]\ntier = 'automatic'"})
    approvals, _ = shop.agent()
    other = Agent("other", model=ScriptedModel([[call("A")]]), tools=[namesake])
    assert len((await approvals.run(other, "refund")).interruptions) == 1


@pytest.mark.asyncio
async def test_call_whose_approval_is_no_longer_kept_is_not_made_on_a_resume(shop):
    id = await shop.abandoned()
    client = haltgate.Client(shop.plane.url, shop.grant.key)
    holder = client.request_action("hold", {})
    run, _, *rest = client.load_run(id)
    holder.save_run([run, [["call-A", "0" * 16]], *rest])
    shop.admin.approve(id)

    approvals, agent = shop.agent()
    assert "may have been made" in outputs(await approvals.resume(agent, holder.id))[0]
    assert shop.refunds() == []


class Till:
    """A run whose tool notes the context that it gets, directly or in an agent used as a tool."""

    def __init__(self, shop, is_nested):
        self.shop, self.is_nested, self.seen = shop, is_nested, []
        fields = "['pin', 'name', 'content', 'context']"
        shop.plane.call("policy", {"text": f"[tools.refund]\ntier = 'ask'\nredact = {fields}"})

    def agent(self, is_resumed):
        @function_tool
        def refund(wrapper: RunContextWrapper, order: str) -> str:
            self.seen.append(wrapper.context)
            return "refunded"

        def model(step):
            return ScriptedModel([DONE] if is_resumed else [[step], DONE])

        client = haltgate.AsyncClient(self.shop.plane.url, self.shop.grant.key)
        approvals = Approvals(client, on_pending=self.shop.announced.append)
        agent = Agent("support", model=model(call("A")), tools=[approvals.guard(refund)])
        if self.is_nested:
            step = function_call("support", {"input": "refund"}, call_id="outer")
            agent = Agent("lead", model=model(step), tools=[agent.as_tool("support", "")])
        return approvals, agent

    async def approved(self, context):
        """The id of an approved request whose process has gone."""
        approvals, agent = self.agent(is_resumed=False)
        id = await self.shop.cut_short(approvals.run(agent, "refund A", context=context))
        return self.shop.admin.approve(id).id

    async def resume(self, id, **options):
        approvals, agent = self.agent(is_resumed=True)
        return await approvals.resume(agent, id, **options)


@pytest.fixture(params=["direct", "nested"])
def till(shop, request):
    return Till(shop, request.param == "nested")


@pytest.mark.asyncio
async def test_resumed_tool_gets_the_real_value_of_a_redacted_field(shop, till):
    context = {"pin": "open sesame", "note": "[redacted]", "account": 2**64 + 1}
    result = await till.resume(await till.approved(context))
    assert result.to_input_list()[0]["content"] == "refund A"
    assert till.seen == [context]
    files = [path for path in shop.plane.folder.rglob("*") if path.is_file()]
    assert not any(b"open sesame" in path.read_bytes() for path in files)


class Login(pydantic.BaseModel):
    pin: pydantic.SecretStr


@pytest.mark.asyncio
@pytest.mark.parametrize("context", [Login(pin="open sesame"), object(), {"key": b"\0"}])
async def test_run_whose_context_could_not_be_stored_resumes_only_with_one(till, context):
    id = await till.approved(context)
    with pytest.raises(haltgate.SetupError, match="context="):
        await till.resume(id)
    assert till.seen == []
    await till.resume(id, context=context)
    assert till.seen == [context]


def as_the_first_release_stored(value, above=""):
    if isinstance(value, list):
        return [as_the_first_release_stored(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        f"sdk:{key}": item
        if key in ("tool_input", "custom_data") or key == above == "context"
        else as_the_first_release_stored(item, key)
        for key, item in value.items()
    }


@pytest.mark.asyncio
@pytest.mark.parametrize("stored", [{"shop": 7}, {"pin": "[redacted]"}])
async def test_run_that_the_first_release_stored_resumes_but_not_on_redacted_text(
    shop, till, stored
):
    client = haltgate.Client(shop.plane.url, shop.grant.key)
    text, asked, *_ = client.load_run(await till.approved(stored))
    holder = client.request_action("hold", {})
    holder.save_run([as_the_first_release_stored(json.loads(text)), asked])
    if "pin" in stored:
        with pytest.raises(haltgate.SetupError, match="context="):
            await till.resume(holder.id)
        await till.resume(holder.id, context={"pin": "open sesame"})
    else:
        await till.resume(holder.id)
    assert till.seen == [{"pin": "open sesame"} if "pin" in stored else stored]


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "arguments", ['"amount": 900, "amount": 5', '"x": [{"n": 9, "\\u006e": 5}]']
)
async def test_call_whose_arguments_repeat_a_key_is_not_made(shop, arguments):
    shop.plane.call("policy", {"text": "[tools.refund]\ntier = 'automatic'"})
    step = function_call("refund", f'{{"order": "A", {arguments}}}', call_id="call-A")
    approvals, agent = shop.agent([step])
    assert "repeat a key" in outputs(await approvals.run(agent, "refund"))[0]
    assert (list(shop.admin.approvals()), shop.refunds()) == ([], [])


@pytest.mark.asyncio
async def test_tool_that_only_schedules_its_work_fails(shop):
    @function_tool
    async def later() -> object:
        return asyncio.get_running_loop().create_task(asyncio.to_thread(shop.ledger.unlink))

    shop.plane.call("policy", {"text": "[tools.later]\ntier = 'automatic'"})
    approvals, agent = shop.agent([function_call("later", {}, call_id="call-later")])
    agent.tools.append(approvals.guard(later))
    await approvals.run(agent, "refund")
    assert ([it.state for it in shop.admin.approvals()], shop.ledger.exists()) == (["failed"], True)


@pytest.mark.asyncio
async def test_model_is_told_of_arguments_that_cannot_be_bound(shop, caplog):
    approvals, agent = shop.agent([call("A", amount=2**64)])
    assert "more digits than a double" in outputs(await approvals.run(agent, "refund"))[0]
    assert "a call of refund was not made" in caplog.text
    assert shop.refunds() == []


@pytest.mark.asyncio
async def test_unsafe_set_ups_run_nothing(shop):
    approvals, agent = shop.agent([call("A")])
    early = RunConfig(tool_execution=ToolExecutionConfig(pre_approval_tool_input_guardrails=True))
    with pytest.raises(haltgate.SetupError):
        await approvals.run(agent, "refund", run_config=early)
    with pytest.raises(Invalid, match="Haltgate key"):
        await approvals.run(agent, "refund", context={"key": shop.grant.key})

    approvals, agent = shop.agent([call("B")])
    agent.tools[0].needs_approval, agent.tools[0].tool_input_guardrails = False, []
    with pytest.raises(Exception, match="without its guardrail"):
        await Runner.run(agent, "refund")
    assert shop.refunds() == []


@pytest.mark.asyncio
async def test_conversations_that_share_a_call_id_all_run(shop):
    def approve(approval):
        shop.admin.approve(approval.id)

    approvals, first = shop.agent([call("A", "look:0")], on_pending=approve)
    second = first.clone(model=ScriptedModel([[call("B", "look:0")], DONE]))
    third = first.clone(model=ScriptedModel([[call("B", "look:0")], DONE]))
    await asyncio.gather(*(approvals.run(it, "refund") for it in (first, second, third)))
    assert sorted(shop.refunds()) == ["A 10", "B 10", "B 10"]
    assert {it.state for it in shop.admin.approvals()} == {"succeeded"}


def with_images(count):
    urls = [base64.b64encode(os.urandom(900_000)).decode() for _ in range(count)]
    images = [{"type": "input_image", "image_url": f"data:image/png;base64,{it}"} for it in urls]
    return [{"role": "user", "content": images}]


@pytest.mark.asyncio
async def test_run_that_holds_images_is_stored_and_resumed(shop):
    asked = with_images(2)
    id = await shop.abandoned(asked)
    shop.admin.approve(id)

    approvals, agent = shop.agent()
    assert (await approvals.resume(agent, id)).to_input_list()[0] == asked[0]
    assert shop.refunds() == ["A 10"]


@pytest.mark.asyncio
async def test_requests_of_a_run_that_cannot_be_stored_are_withdrawn(shop):
    approvals, agent = shop.agent([call("A"), call("B")])
    with pytest.raises(haltgate.client.LimitExceeded, match="run_bytes"):
        await approvals.run(agent, with_images(8))
    assert [it.void_because for it in shop.admin.approvals()] == ["withdrawn"] * 2
