"""What `guard` shows of a call, and the results that it refuses since they would run later."""

import asyncio
import contextlib
import enum
import functools
import io
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import haltgate
from haltgate.client import Invalid
from haltgate.client._endpoint import Endpoint


@pytest.fixture
def key(plane):
    plane.call("policy", {"text": "[tools.tool]\ntier = 'automatic'"})
    return plane.grant().key


@pytest.fixture
def agent(plane, key):
    return haltgate.Client(plane.url, key)


def states(agent):
    return [it.state for it in agent.approvals()]


def last_arguments(agent):
    return next(agent.approvals()).action.arguments


async def test_automatic_call_is_claimed_as_it_is_asked_for(plane, key, agent, monkeypatch):
    routes, states_in_body, post = [], [], Endpoint.post

    def recording(endpoint, kind, route, *rest, **options):
        routes.append(route.rpartition("/")[2])
        return post(endpoint, kind, route, *rest, **options)

    def tool():
        states_in_body.append(states(agent)[0])

    async def async_tool():
        tool()

    monkeypatch.setattr(Endpoint, "post", recording)
    agent.guard()(tool)()
    await haltgate.AsyncClient(plane.url, key).guard("tool")(async_tool)()
    assert routes == ["approvals", "outcome"] * 2
    assert (states_in_body, states(agent)) == (["unknown"] * 2, ["succeeded"] * 2)


def deferred_work(ran):
    async def coroutine():
        ran.append(1)

    def generator():
        yield ran.append(1)

    async def async_generator():
        yield ran.append(1)

    class Awaitable:
        def __await__(self):
            return coroutine().__await__()

    class Transaction(contextlib.AbstractContextManager):
        def __exit__(self, *_):
            ran.append(1)

    return [
        coroutine,
        generator,
        async_generator,
        Awaitable,
        Transaction,
        contextlib.contextmanager(generator),
        contextlib.asynccontextmanager(async_generator),
        lambda: map(ran.append, [1]),
    ]


def test_plain_wrapper_whose_body_would_run_later_is_refused(agent):
    ran = []
    for work in deferred_work(ran):
        with pytest.raises(TypeError, match="could start after a stop"):
            agent.guard("tool")(lambda: work())()  # noqa: B023
    assert (set(states(agent)), ran) == ({"failed"}, [])


async def test_async_function_that_only_schedules_its_work_is_refused(plane, key, agent):
    ran, client = [], haltgate.AsyncClient(plane.url, key)
    works = deferred_work(ran)
    for work in (*works, lambda: asyncio.create_task(works[0]())):

        @client.guard()
        async def tool():
            return work()  # noqa: B023

        with pytest.raises(TypeError, match="could start after a stop"):
            await tool()
    assert (set(states(agent)), ran) == ({"failed"}, [])


def test_queued_future_is_cancelled_and_a_running_one_stays_unknown(agent):
    ran, started, finish = [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: (started.set(), finish.wait()))
        started.wait()
        try:
            for work in (lambda: running, lambda: pool.submit(ran.append, 1)):
                with pytest.raises(TypeError, match="Future"):
                    agent.guard("tool")(work)()
        finally:
            finish.set()
    assert (states(agent), ran) == (["failed", "unknown"], [])


def test_finished_work_is_returned_whatever_it_opened(agent, tmp_path):
    async def coroutine():
        return "done"

    @functools.wraps(coroutine)
    def blocking():
        return asyncio.run(coroutine())

    assert agent.guard("tool")(blocking)() == "done"
    for result in (io.StringIO(), tmp_path, [1], range(3)):
        assert agent.guard("tool")(lambda: result)() is result  # noqa: B023
    assert set(states(agent)) == {"succeeded"}


async def test_self_and_cls_are_no_arguments(plane, key, agent):
    guard = agent.guard("tool")

    def outside(shop, order):
        return order

    def nameless(function):
        return lambda *args: function(*args)

    @dataclass
    class Shop:
        password: str

        @guard
        def method(self, order):
            return order

        @nameless
        @guard
        def decorated(self, order):
            return order

        @guard
        def __private(self, order):
            return order

        @classmethod
        @guard
        def on_class(cls, order):
            return order

        @haltgate.AsyncClient(plane.url, key).guard("tool")
        async def awaited(self, order):
            return order

        assigned, variadic = guard(outside), guard(nameless(outside))

    class Branch(Shop):
        def method(self, order):
            return super().method(order)

    shop = Branch("open sesame")
    for call in (
        shop.method,
        shop.decorated,
        shop._Shop__private,
        shop.on_class,
        shop.assigned,
        lambda order: Shop.method(self=shop, order=order),
    ):
        assert (call(7), last_arguments(agent)) == (7, {"order": 7})
    assert (await shop.awaited(8), last_arguments(agent)) == (8, {"order": 8})
    assert (shop.variadic(9), last_arguments(agent)) == (9, {"args": [9]})


def test_first_argument_that_is_no_receiver_is_shown(agent):
    guard = agent.guard("tool")

    @guard
    def book(cls): ...

    @dataclass
    class Account:
        name: str

        def pay(self, payee): ...

        @staticmethod
        @guard
        def close(account): ...

    book("first")
    assert last_arguments(agent) == {"cls": "first"}
    guard(Account("a").pay)(Account("b"))
    assert last_arguments(agent) == {"payee": {"name": "b"}}
    Account.close(Account("c"))
    assert last_arguments(agent) == {"account": {"name": "c"}}


class Field(enum.Enum):
    N = "n"


@pytest.mark.parametrize(
    "amounts",
    [
        {1: 900, "1": 5},
        {Field.N: 900, "n": 5},
        [{"deep": {uuid.UUID(int=1): 900, str(uuid.UUID(int=1)): 5}}],
    ],
)
def test_keys_that_collide_as_text_are_refused(agent, amounts):
    ran = []
    with pytest.raises(Invalid, match="repeats a key"):
        agent.guard("tool")(ran.append)(amounts)
    with pytest.raises(Invalid, match="repeats a key"):
        agent.request_action("tool", {}, environment={"amounts": amounts})
    assert (states(agent), ran) == ([], [])


def test_keys_that_stay_apart_as_text_are_shown(agent):
    agent.request_action("tool", {1: 900, Field.N: 5})
    assert last_arguments(agent) == {"1": 900, "n": 5}
