"""Rates, periods, usage and long pauses, over two real `vllm serve`s, one of each scheduling."""

import asyncio
import time
from datetime import datetime

import agents
import anthropic
import openai
import pytest
from engine_server import PROMPT, Stream, complete, prompt_tokens, until_spent
from harness import Plane, until
from vllm_server import MIDDLEWARE, SCHEDULER, Server

CHAT = [{"role": "user", "content": "Say hello."}]
PAUSE_S = 60


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("limits") / "data") as plane:
        yield plane


@pytest.fixture(scope="module")
def servers(plane):
    def start(flag):
        return Server(plane.folder.with_name(flag), plane.gate_env, *MIDDLEWARE, *SCHEDULER, flag)

    with start("--async-scheduling") as first, start("--no-async-scheduling") as second:
        for server in (first, second):
            server.plane = plane
            assert server.comes_up(), server.log.read_text()
        yield first, second


def test_a_rate_is_never_passed_and_throttled_text_is_unthrottled_text(plane, servers):
    rate, burst, length = 6, 16, 20
    expected, prompt = (
        Stream(servers[0], plane.grant(), length).ended().text,
        prompt_tokens(servers[0]),
    )
    began, team = time.monotonic(), plane.grant(rate=f"{rate}/s", burst=burst)
    agent, states = plane.grant(parent=team.name), set()
    streams = [Stream(server, agent, length) for server in servers * 2]

    def have_ended():
        received = sum(prompt + len(stream.tokens) for stream in streams if stream.tokens)
        assert received <= rate * (time.monotonic() - began) + burst
        states.add(agent.show()["state"])
        return not any(stream.is_alive() for stream in streams)

    until(have_ended, "the streams", timeout=120)
    assert [(it.text, it.finishes) for it in streams] == [(expected, ["length"])] * 4
    assert "throttled" in states
    until_spent(team, 4 * (prompt + length))


def test_a_periods_budget_is_reached_exactly_says_when_it_resets_and_comes_back(plane, servers):
    prompt, grant = prompt_tokens(servers[0]), plane.grant()
    budget = 4 * prompt + 30
    grant.act("edit", budget=budget, per="30s")

    def until_the_next_period():
        resets_at = datetime.fromisoformat(grant.show()["resets_at"]).timestamp()
        until(lambda: time.time() > resets_at, "the next period")

    for period in (1, 2):
        until_the_next_period()
        streams = [Stream(server, grant) for server in servers * 2]
        for stream in streams:
            stream.assert_refused("exhausted")
        until_spent(grant, period * budget)
        assert sum(len(stream.tokens) for stream in streams) <= budget - prompt
        with pytest.raises(openai.APIStatusError) as refused:
            complete(servers[0], grant)
        assert refused.value.body["resets_at"] == grant.show()["resets_at"]
        assert 0 < int(refused.value.response.headers["retry-after"]) <= 31


def test_usage_is_the_sum_of_what_clients_were_told(plane, servers):
    grant, told = plane.grant(), []
    for server in servers:
        client, chat = server.client(grant), {"model": "alias", "messages": CHAT, "max_tokens": 5}
        *_, last = client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
        answers = [last, client.chat.completions.create(**chat, n=2)]
        answers += [
            complete(server, grant, 9, stop=" "),
            complete(server, grant, 3, prompt=[PROMPT, "Hi"]),
        ]
        told += [(it.usage.prompt_tokens, it.usage.completion_tokens) for it in answers]
    prompt, output = map(sum, zip(*told, strict=True))

    def row():
        rows = plane.call("usage?since=1d")["rows"]
        return next(
            (it for it in rows if it["key"] == grant.name and it["tokens"] >= prompt + output), None
        )

    found = until(row, "the usage")
    assert (found["prompt_tokens"], found["output_tokens"]) == (prompt, output)


def test_a_paused_model_is_held_under_any_name_and_the_receipt_has_vllms_ids(plane, servers):
    grant = plane.grant()
    expected = Stream(servers[0], grant, 40).ended().text
    running = [
        Stream(it, grant, 40, model="alias", extra_headers={"X-Request-Id": "mine"}).flowing(1)
        for it in servers
    ]

    receipt = plane.call("fleet/pause", {"model": "m"})

    allowed, late = grant.spent(), Stream(servers[0], grant, 40)
    for server in servers:
        until(lambda server=server: server.metric("kv_cache_usage_perc") == 0, "freed memory")
    assert (receipt["complete"], grant.spent(), late.tokens) == (True, allowed, [])
    assert {(it["grant"], it["model"]) for it in receipt["requests"]} == {(grant.name, "m")}
    ids = [it["request_id"] for it in receipt["requests"] if it["request_id"]]
    assert len(ids) >= 2 and all("mine" in it for it in ids), receipt
    plane.call("fleet/resume", {"model": "m"})
    assert [stream.ended().text for stream in [*running, late]] == [expected] * 3


@pytest.mark.slow
async def test_stock_clients_that_are_paused_for_a_minute_between_calls_all_finish(plane, servers):
    grant, url = plane.grant(), servers[0].url
    chat = {"model": "m", "messages": CHAT, "max_tokens": 4}
    gpt = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=grant.key)
    claude = anthropic.AsyncAnthropic(base_url=url, api_key=grant.key)
    settings = agents.ModelSettings(max_tokens=4, temperature=0)
    agent = agents.Agent(
        "a", model=agents.OpenAIChatCompletionsModel("m", gpt), model_settings=settings
    )
    untraced = agents.RunConfig(tracing_disabled=True)

    async def with_openai():
        return (await gpt.chat.completions.create(**chat, temperature=0)).choices[0].message.content

    async def streamed_with_openai():
        chunks = await gpt.chat.completions.create(**chat, temperature=0, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def with_anthropic():
        return (await claude.messages.create(**chat, extra_body={"temperature": 0})).content[0].text

    async def streamed_with_anthropic():
        async with claude.messages.stream(**chat, extra_body={"temperature": 0}) as stream:
            return await stream.get_final_text()

    async def with_agents():
        return (await agents.Runner.run(agent, CHAT, run_config=untraced)).final_output

    calls = [
        with_openai,
        streamed_with_openai,
        with_anthropic,
        streamed_with_anthropic,
        with_agents,
    ]
    before = [await call() for call in calls]
    grant.act("pause")
    held = [asyncio.create_task(call()) for call in calls]
    finished, _ = await asyncio.wait(held, timeout=PAUSE_S, return_when="FIRST_COMPLETED")
    assert not finished
    grant.act("resume")
    assert all(before) and await asyncio.gather(*held) == before
