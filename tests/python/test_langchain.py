"""Real LangChain agents and LangGraph graphs, with a scripted model and a real side effect."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

import haltgate
from haltgate.client import Unreachable
from haltgate.langchain import ApprovalMiddleware

THREAD = {"configurable": {"thread_id": "1"}}
RESUME = Command(resume="yes")


class Model(BaseChatModel):
    """Refunds each order that the user names, and then repeats what the tools said."""

    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        said = [it.content for it in messages if isinstance(it, ToolMessage)]
        orders = [] if said else messages[0].content.split()
        calls = [
            {"name": "refund", "args": {"order": it}, "id": f"look:{n}"}
            for n, it in enumerate(orders)
        ]
        reply = AIMessage("\n".join(said), tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Shop:
    def __init__(self, plane, folder):
        self.plane, self.folder, self.grant = plane, folder, plane.grant()
        self.admin = haltgate.Client(plane.url, plane.admin_token)
        self.revision = "1"
        (folder / "refunds").touch()
        policy = (
            "[tools.refund]\ntier = 'conditional'\nwhen = 'action.arguments.order == \"small\"'"
        )
        plane.call("policy", {"text": policy})

    def refunds(self):
        return sorted((self.folder / "refunds").read_text().split())

    def parts(self, key=None, **options):
        @tool
        def refund(order: str) -> str:
            """Pays back."""
            answer = interrupt("sure?") if order == "unsure" else ""
            with (self.folder / "refunds").open("a") as file:
                print(order + answer, file=file)
            return "refunded"

        client = haltgate.Client(self.plane.url, key or self.grant.key)
        environment = lambda: {"revision": self.revision}  # noqa: E731
        return refund, ApprovalMiddleware(client, environment=environment, **options)

    def saver(self):
        return SqliteSaver(sqlite3.connect(self.folder / "graph.db", check_same_thread=False))

    def agent(self, key=None):
        """As a new process would build it."""
        refund, approvals = self.parts(key)
        return create_agent(Model(), [refund], middleware=[approvals], checkpointer=self.saver())

    def graph(self):
        refund, approvals = self.parts()
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [Model().invoke(state["messages"])]})
        graph.add_node("tools", ToolNode([refund], wrap_tool_call=approvals.wrap_tool_call))
        graph.add_edge(START, "model").add_edge("model", "tools")
        return graph.compile(checkpointer=self.saver())

    def pending(self):
        return until(lambda: list(self.admin.approvals(state="pending")), "a request")[0].id


@pytest.fixture
def shop(plane, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return Shop(plane, tmp_path)


def ask(text):
    return {"messages": [{"role": "user", "content": text}]}


def awaited(result):
    (pause,) = result["__interrupt__"]
    return pause.value["haltgate_approval"]


@pytest.mark.parametrize("build", [Shop.agent, Shop.graph])
def test_tool_runs_once_after_approval_however_often_its_checkpoint_is_resumed(shop, build):
    id = awaited(build(shop).invoke(ask("large"), THREAD))
    paused = build(shop).get_state(THREAD).config
    assert awaited(build(shop).invoke(None, THREAD)) == id
    assert shop.refunds() == []

    shop.admin.approve(id)
    assert build(shop).invoke(RESUME, THREAD)["messages"][-1].content == "refunded"
    build(shop).invoke(RESUME, paused)
    assert (shop.refunds(), shop.admin.approval(id).state) == (["large"], "succeeded")


def test_resuming_approves_nothing_and_the_reason_of_a_rejection_reaches_the_model(shop):
    id = awaited(shop.agent().invoke(ask("large small"), THREAD))
    with ThreadPoolExecutor() as pool:
        run = pool.submit(shop.agent().invoke, RESUME, THREAD)
        shop.admin.reject(id, reason="it was refunded last week")
        said = run.result()["messages"][-1].content.splitlines()
    assert ("refunded last week" in said[0], said[1], shop.refunds()) == (
        True,
        "refunded",
        ["small"],
    )


def test_call_that_shares_its_node_waits_there_so_that_no_result_is_lost(shop):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(shop.graph().invoke, ask("large small"), THREAD)
        id = shop.pending()
        assert "large" not in shop.refunds()
        shop.admin.approve(id)
        assert [it.content for it in run.result()["messages"][2:]] == ["refunded"] * 2
    assert shop.refunds() == ["large", "small"]


def test_new_revision_asks_again(shop):
    first = awaited(shop.agent().invoke(ask("large"), THREAD))
    shop.admin.approve(first)
    shop.revision = "2"
    second = awaited(shop.agent().invoke(RESUME, THREAD))
    assert (shop.admin.approval(first).void_because, shop.refunds()) == ("action_changed", [])
    shop.admin.approve(second)
    shop.agent().invoke(RESUME, THREAD)
    assert shop.refunds() == ["large"]


def test_withdrawn_request_is_not_made_again(shop):
    shop.admin.withdraw(awaited(shop.agent().invoke(ask("large"), THREAD)))
    assert "withdrawn" in shop.agent().invoke(RESUME, THREAD)["messages"][-1].content
    assert (len(list(shop.admin.approvals())), shop.refunds()) == (1, [])


def test_approved_tool_does_not_run_with_a_wrong_key_no_control_plane_or_a_revoked_grant(shop):
    shop.admin.approve(awaited(shop.agent().invoke(ask("large"), THREAD)))
    with pytest.raises(haltgate.client.Unauthenticated):
        shop.agent(key="hg_wrong").invoke(RESUME, THREAD)
    shop.plane.kill()
    with pytest.raises(Unreachable):
        shop.agent().invoke(RESUME, THREAD)
    shop.plane.start()
    shop.grant.act("revoke")
    with pytest.raises(haltgate.Denied, match="revoked"):
        shop.agent().invoke(RESUME, THREAD)
    assert shop.refunds() == []


def test_interrupt_within_a_tool_gets_its_own_answer_and_the_rerun_its_own_approval(shop):
    shop.admin.approve(awaited(shop.agent().invoke(ask("unsure"), THREAD)))
    (pause,) = shop.agent().invoke(RESUME, THREAD)["__interrupt__"]
    assert (pause.value, shop.refunds()) == ("sure?", [])
    with ThreadPoolExecutor() as pool:
        run = pool.submit(shop.agent().invoke, Command(resume="-answered"), THREAD)
        shop.admin.approve(shop.pending())
        run.result()
    assert shop.refunds() == ["unsure-answered"]


@pytest.mark.asyncio
@pytest.mark.parametrize("saver", [None, InMemorySaver()])
async def test_async_conversations_that_share_a_call_id_both_run(shop, saver):
    refund, approvals = shop.parts(on_pending=lambda it: shop.admin.approve(it.id))
    agent = create_agent(Model(), [refund], middleware=[approvals], checkpointer=saver)

    async def converse(thread):
        config = {"configurable": {"thread_id": thread}}
        if "__interrupt__" in await agent.ainvoke(ask("large"), config):
            await agent.ainvoke(RESUME, config)

    await asyncio.gather(converse("1"), converse("2"))
    assert shop.refunds() == ["large", "large"]
