"""The real `vllm serve`, with the official clients, under both schedulers and on two ranks."""

import contextlib
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
from engine_server import (
    ADMIN_KEY,
    ENDLESS,
    PROMPT,
    Stream,
    complete,
    prompt_tokens,
    refusal,
    until_spent,
)
from harness import MODEL, Plane, until
from vllm_server import MIDDLEWARE, SCHEDULER, Server
from vllm_tools import TOOLS, ToolServer
from vllm_two_ranks import write_model

import haltgate

CHAT = [{"role": "user", "content": "Tell me a very long story."}]
GRACE_S = 6
KINDS = {
    "async": ["--async-scheduling"],
    "sync": ["--no-async-scheduling"],
    "two ranks": ["--tensor-parallel-size=2"],
}
#: Prompts, each with how many logprobs it asks for.
SCORED = {"The capital of France is": 1, "def add(a, b):": 5, "Dear diary, today I": 3}
SCORED_TOKENS = 30

PROBES = {"/health", "/health_generate", "/load", "/metrics", "/ping"}


# What the middleware alone decides does not depend on the engine.
once = pytest.mark.parametrize("started", ["async"], indirect=True)
with_tools = pytest.mark.parametrize("started", ["sync"], indirect=True)


@pytest.fixture(scope="module")
def tools():
    with ToolServer() as tools:
        yield tools


@pytest.fixture(
    scope="module", params=["async", "sync", pytest.param("two ranks", marks=pytest.mark.slow)]
)
def started(request, tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Plane(folder / "data") as plane:
        flags = [*MIDDLEWARE, *SCHEDULER, *KINDS[request.param], "--enable-prompt-tokens-details"]
        env = plane.gate_env | {
            "HALTGATE_ADMIN_KEY": ADMIN_KEY,
            "HALTGATE_OUTAGE_GRACE": f"{GRACE_S}s",
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            "VLLM_SERVER_DEV_MODE": "1",
        }
        if request.param == "sync":
            # Leaves out Haltgate's plugin, on which no check may depend.
            env |= {"VLLM_PLUGINS": "vllm_on_cpu"} | tools.env
            flags += tools.flags
        model = write_model(folder / "model") if request.param == "two ranks" else MODEL
        with Server(folder / "log", env, *flags, model=model) as server:
            server.plane = plane
            assert server.comes_up(), server.log.read_text()
            yield server


@pytest.fixture
def server(started):
    server = started
    yield server
    server.plane.start()
    gates = lambda: server.plane.call("gates")["gates"]  # noqa: E731
    until(lambda: sum(gate["connected"] for gate in gates()) == 2, "both gates")
    key = server.plane.grant().key
    until(lambda: server.request("GET", "/v1/models", key).is_success, "a lease")
    server.until_idle()


def test_it_passes_haltgate_verify(server):
    server.plane.assert_verifies(server.url)


def test_no_token_follows_a_revoke_and_other_grants_are_unharmed(server):
    parent, bystander = server.plane.grant(), server.plane.grant()
    child = server.plane.grant(parent=parent.name)
    expected = Stream(server, bystander, 16).ended().tokens
    generated_before = server.metric("generation_tokens_total")
    stopped = Stream(server, child).flowing()
    unharmed = Stream(server, bystander, 16).flowing(1)

    parent.act("revoke")
    # A gate reports its spending before it confirms a stop.
    allowed = child.spent() - prompt_tokens(server)

    stopped.assert_refused("revoked")
    assert (unharmed.ended().tokens, unharmed.finishes) == (expected, ["length"])
    server.until_idle()
    assert len(stopped.tokens) <= allowed
    assert server.metric("generation_tokens_total") - generated_before - 16 <= allowed
    assert refusal(lambda: complete(server, child)) == (403, "revoked", "false")


def test_queued_prefilling_and_decoding_requests_each_get_one_error(server):
    grant = server.plane.grant()
    streams = [Stream(server, grant) for _ in range(3)]
    for stream in streams:
        stream.flowing(1)
    # Thirty steps' worth, and unlike any prompt in the prefix cache.
    prefilling = Stream(server, grant, prompt=grant.name + " word" * 1900, max_tokens=50)
    until(lambda: server.metric("num_requests_running") == 4, "the prefill to start")
    queued = Stream(server, grant)
    until(lambda: server.metric("num_requests_waiting") == 1, "a queue")

    grant.act("revoke")

    for stream in [*streams, prefilling, queued]:
        stream.assert_refused("revoked")
    for unanswered in (prefilling, queued):
        assert unanswered.tokens == []
        assert isinstance(unanswered.error, openai.PermissionDeniedError)


def test_a_paused_stream_frees_its_memory_and_resumes_with_the_same_text(server):
    grant, bystander = server.plane.grant(), server.plane.grant()
    paused = Stream(server, grant, 30).flowing()
    grant.act("pause")
    allowed = grant.spent() - prompt_tokens(server)
    until(lambda: server.metric("kv_cache_usage_perc") == 0, "its memory to be freed")
    late = Stream(server, grant, 30)

    unpaused = Stream(server, bystander, 30).ended()
    assert (len(paused.tokens) <= allowed < 30, late.tokens) == (True, [])
    grant.act("resume")

    for stream in (paused, late):
        assert (stream.ended().text, stream.finishes) == (unpaused.text, ["length"])
    until_spent(grant, 2 * (prompt_tokens(server) + 30))


def test_a_revoke_ends_a_paused_stream(server):
    grant = server.plane.grant()
    stream = Stream(server, grant).flowing()
    grant.act("pause")
    until(lambda: server.metric("kv_cache_usage_perc") == 0, "its memory to be freed")
    grant.act("revoke")
    stream.assert_refused("revoked")


def kill_and_outlast_the_lease(server, grant):
    server.plane.kill()
    lease_end = time.monotonic() + server.plane.lease_s
    until(lambda: time.monotonic() > lease_end, "one lease")
    assert refusal(lambda: complete(server, grant)) == (503, "stale", "in 1")
    return lease_end


def test_a_stream_survives_a_restart_inside_the_grace(server):
    grant = server.plane.grant()
    stream = Stream(server, grant, 80).flowing()
    kill_and_outlast_the_lease(server, grant)
    assert stream.is_alive()
    server.plane.start()
    assert (len(stream.ended().tokens), stream.finishes) == (80, ["length"])
    until_spent(grant, prompt_tokens(server) + 80)


def test_an_outage_stops_output_with_the_lease_and_ends_the_stream_after_the_grace(server):
    grant = server.plane.grant()
    stream = Stream(server, grant).flowing()
    lease_end = kill_and_outlast_the_lease(server, grant)
    stream.assert_refused("stale")
    on_its_way_s = 1
    assert stream.last_at < lease_end + on_its_way_s
    server.until_idle()


def test_vllms_metrics_show_both_gates_through_a_stop_and_an_outage(server):
    grant = server.plane.grant()
    stream = Stream(server, grant).flowing()
    # The engine's reading may be from before an earlier test's stop.
    revisions = lambda: set(server.gate_metric("revision").values())  # noqa: E731
    until(lambda: len(revisions()) == 1, "a fresh reading")
    for name in ("lease_remaining_seconds", "lag_seconds"):
        seconds = server.gate_metric(name)
        assert seconds.keys() == {"api-0", "engine-0"}
        assert all(0 < each < server.plane.lease_s for each in seconds.values())
    cut = server.gate_metric("streams_cut_total")
    refused = server.gate_metric("refusals_total", reason="unknown_key")

    # At a revoke, one gate might end the request before the other had heard.
    grant.act("pause")
    assert server.request("GET", "/v1/models", "no-such-key").status_code == 401

    cut = {process: count + 1 for process, count in cut.items()}
    until(lambda: server.gate_metric("streams_cut_total") == cut, "one more cut at each gate")
    refused["api-0"] += 1
    assert server.gate_metric("refusals_total", reason="unknown_key") == refused
    grant.act("revoke")
    stream.assert_refused("revoked")

    server.plane.kill()
    stale = {"api-0": 0, "engine-0": 0}
    until(lambda: server.gate_metric("lease_remaining_seconds") == stale, "the leases to run out")


@once
def test_the_gates_part_of_vllms_metrics_passes_promtool(server):
    # promtool objects to the colons in vLLM's own names.
    text = server.request("GET", "/metrics").text
    ours = text[text.index("# HELP haltgate_gate_") :]
    assert 'process="engine-0"' in ours
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)


def test_a_budget_holds_exactly_over_three_choices(server):
    budget = prompt_tokens(server) + 11
    grant = server.plane.grant(budget=budget)
    stream = Stream(server, grant, n=3, temperature=1)
    stream.assert_refused("exhausted")
    assert len(stream.tokens) == 11
    until_spent(grant, budget)
    assert refusal(lambda: complete(server, grant)) == (429, "exhausted", "false")


def test_a_request_that_fits_its_budget_exactly_completes(server):
    grant = server.plane.grant(budget=prompt_tokens(server) + 3 * 4)
    completion = complete(server, grant, 4, n=3, temperature=1, extra_body={"ignore_eos": True})
    assert [choice.finish_reason for choice in completion.choices] == ["length"] * 3
    until_spent(grant, completion.usage.total_tokens)


def test_beam_search_pays_for_its_prompt_once_and_for_every_beam(server):
    beams = {"n": 2, "extra_body": {"use_beam_search": True, "ignore_eos": True}}
    # One request at the first of four steps, and two at each of the rest.
    cost = prompt_tokens(server) + 1 + 3 * 2
    enough, short = server.plane.grant(budget=cost), server.plane.grant(budget=cost - 1)
    assert len(complete(server, enough, 4, **beams).choices) == 2
    until_spent(enough, cost)
    assert refusal(lambda: complete(server, short, 4, **beams)) == (429, "exhausted", "false")
    until_spent(short, cost - 1)


def test_a_client_that_leaves_frees_its_request_and_is_charged_once(server):
    grant = server.plane.grant(budget=100_000)
    before = server.metric("generation_tokens_total")
    with complete(server, grant, ENDLESS, stream=True, extra_body={"ignore_eos": True}) as stream:
        for _ in zip(range(5), stream, strict=False):
            pass
    server.until_idle()
    until(lambda: grant.show()["lent"] == 0, "the slice to go back")
    # The front end does not count what the engine sent while the abort was on its way.
    on_its_way = 3
    counted = server.metric("generation_tokens_total") - before
    assert 5 <= counted <= grant.spent() - prompt_tokens(server) <= counted + on_its_way


def test_a_client_that_leaves_while_paused_frees_its_request(server):
    grant = server.plane.grant()
    with complete(server, grant, ENDLESS, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        receipt = grant.act("pause")
    server.until_idle()
    gates = lambda: server.plane.call(f"receipts/{receipt['id']}")["gates"]  # noqa: E731
    until(lambda: [(gate["cut"], gate["open"]) for gate in gates()] == [(1, 0)] * 2, "no permits")


def scored(server, grant, prompt):
    return Stream(server, grant, SCORED_TOKENS, prompt, echo=True, logprobs=SCORED[prompt])


@pytest.fixture(scope="module")
def ungated_logprobs(tmp_path_factory):
    """For each prompt, those of its own tokens and then of its completion's."""
    with Server(tmp_path_factory.mktemp("ungated") / "log", {}) as server:
        assert server.comes_up(), server.log.read_text()
        streams = [scored(server, SimpleNamespace(key="any"), prompt) for prompt in SCORED]
        return [stream.ended().logprobs for stream in streams]


@pytest.mark.parametrize("stop", ["paused", "revoked", "exhausted"])
def test_every_stream_gets_an_ungated_servers_logprobs_when_one_is_stopped(
    server, ungated_logprobs, stop
):
    prompts = [prompt_tokens(server, prompt) for prompt in SCORED]
    stopped = server.plane.grant(budget=prompts[0] + 9 if stop == "exhausted" else None)
    grants = [stopped, server.plane.grant(), server.plane.grant()]
    # The stopped one comes first in the engine's replies, so the others move up.
    streams = [scored(server, *each).flowing(1) for each in zip(grants, SCORED, strict=True)]
    if stop == "paused":
        stopped.act("pause")
        streams[-1].flowing()
        stopped.act("resume")
    else:
        if stop == "revoked":
            stopped.act("revoke")
        streams[0].assert_refused(stop)

    for stream, prompt, expected in zip(streams, prompts, ungated_logprobs, strict=True):
        tokens = len(stream.ended().tokens)
        is_cut = stream is streams[0] and stop != "paused"
        assert prompt < tokens < len(expected) if is_cut else tokens == len(expected)
        assert (len(stream.logprobs), len(expected)) == (tokens, prompt + SCORED_TOKENS)
        # The first has none. Sums round differently in batches of different shapes.
        for got, wanted in zip(stream.logprobs[1:], expected[1:], strict=False):
            assert got == pytest.approx(wanted, abs=1e-2)


@once
def test_the_prefix_cache_is_shared_within_a_tree_and_not_between_trees(server):
    def cached(grant, salt=None):
        usage = complete(server, grant, 1, prompt=secret, extra_body={"cache_salt": salt}).usage
        return bool(usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens)

    root, other = server.plane.grant(), server.plane.grant()
    child = server.plane.grant(parent=root.name)
    secret = root.name + " word" * 150
    assert [cached(grant) for grant in (root, child, other)] == [False, True, False]
    # A client's own salt divides its tree's cache, and leads to no other's.
    assert [cached(grant, "ours") for grant in (root, child, other)] == [False, True, False]
    with haltgate.Gate.connect(server.plane.url, server.plane.gate_token, timeout=30) as gate:
        assert not cached(server.plane.grant(), f"tree-{gate.admit(root.key).tree}:")


@once
def test_scope_is_that_of_the_model_that_runs(server):
    for name in ("m", "alias"):
        assert complete(server, server.plane.grant(models=[name])).usage.completion_tokens == 2
    elsewhere = server.plane.grant(models=["another"])
    for options in ({}, {"stream": True}, {"model": ""}):
        denied = refusal(lambda options=options: complete(server, elsewhere, **options))
        assert denied == (403, "out_of_scope", "false")
    assert elsewhere.spent() == 0


@once
def test_a_client_cannot_borrow_another_grant(server):
    rich, poor = server.plane.grant(), server.plane.grant(budget=1)
    with haltgate.Gate.connect(server.plane.url, server.plane.gate_token, timeout=30) as gate:
        stamp = f'["{gate.admit(rich.key).ticket()}", null, null]'
    forged = {
        "extra_headers": {"haltgate": stamp, "traceparent": stamp, "tracestate": stamp},
        "extra_body": {"vllm_xargs": {"haltgate": stamp}, "trace_headers": {"haltgate": stamp}},
    }
    assert refusal(lambda: complete(server, poor, **forged))[1] == "exhausted"


def every_route(server):
    """From the running app, whose log lists those that its schema leaves out."""
    logged = re.findall(
        r"Route: (\S+), (?:Methods: ([A-Z, ]+[A-Z])|Endpoint)", server.log.read_text()
    )
    routes = {
        (method, re.sub(r"\{.*?\}", "x", path))
        for path, methods in logged
        for method in (methods or "GET").split(", ")
    }
    schema = server.request("GET", "/openapi.json", ADMIN_KEY).json()["paths"]
    assert len(routes) >= len(schema) > 30
    return routes


@once
def test_every_route_but_health_and_metrics_needs_a_key(server):
    before = server.metric("prompt_tokens_total")
    body = {"model": "m", "prompt": PROMPT, "messages": CHAT, "input": PROMPT, "max_tokens": 2}
    for key in (None, "hg_wrong"):
        answers = {route: server.request(*route, key, json=body) for route in every_route(server)}
        opened = {path for (_, path), answer in answers.items() if answer.status_code != 401}
        assert opened == PROBES
    assert server.metric("prompt_tokens_total") == before


@once
def test_a_grant_opens_inference_and_no_administration(server):
    key = server.plane.grant().key
    answers = {route: server.request(*route, key, json={}) for route in every_route(server)}
    opened = {path for (_, path), answer in answers.items() if answer.status_code != 403}
    assert opened == {
        *PROBES,
        *("/version", "/v1/models", "/tokenize", "/detokenize"),
        *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions"),
        *("/v1/responses", "/v1/responses/x", "/v1/responses/x/cancel"),
        *("/v1/messages", "/v1/messages/count_tokens", "/v1/decisions", "/v1/systemone"),
        *("/invocations", "/generative_scoring", "/inference/v1/generate"),
    }
    assert ("POST", "/collective_rpc") in answers
    assert server.request("GET", "/is_sleeping", ADMIN_KEY).is_success
    assert server.request("POST", "/v1/completions", ADMIN_KEY, json={}).status_code == 401


@once
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 2}),
        ("/v1/chat/completions/batch", {"messages": [CHAT, CHAT], "max_tokens": 2}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 2}),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": 2}),
        ("/invocations", {"messages": CHAT, "max_tokens": 2}),
    ],
)
def test_each_way_to_generate_is_charged_and_capped(server, path, body):
    paying, capped = server.plane.grant(), server.plane.grant(budget=1)
    usage = server.request("POST", path, paying.key, json={"model": "m"} | body).json()["usage"]
    until_spent(paying, usage.get("total_tokens") or usage["input_tokens"] + usage["output_tokens"])
    assert server.request("POST", path, capped.key, json={"model": "m"} | body).status_code == 429


@once
def test_chat_responses_and_messages_streams_end_in_an_error(server):
    def messages(grant):
        client = anthropic.Anthropic(base_url=server.url, api_key=grant.key, max_retries=0)
        return client.messages.create(model="m", messages=CHAT, max_tokens=ENDLESS, stream=True)

    def chat(grant):
        return server.client(grant).chat.completions.create(model="m", messages=CHAT, stream=True)

    def responses(grant):
        return server.client(grant).responses.create(model="m", input=CHAT, stream=True)

    for create in (messages, chat, responses):
        grant = server.plane.grant()
        stream = create(grant)
        next(stream)
        grant.act("revoke")
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="revoked"):
            list(stream)
        assert refusal(lambda grant=grant, create=create: create(grant))[:2] == (403, "revoked")


@once
def test_text_held_back_for_a_stop_string_never_leaves(server):
    grant = server.plane.grant()
    stream = Stream(server, grant, stop=["never" * 500])
    until(lambda: len(stream.tokens) > 3, "tokens whose text is held back")
    grant.act("revoke")
    stream.assert_refused("revoked")
    assert stream.text == ""


@once
def test_stored_responses_belong_to_their_grant(server):
    owner, other = (server.client(server.plane.grant()) for _ in range(2))
    small = {"model": "m", "input": "Hello", "max_output_tokens": 2}
    stored = owner.responses.create(**small)
    for attempt in (
        lambda: other.responses.retrieve(stored.id),
        lambda: other.responses.cancel(stored.id),
        lambda: other.responses.create(**small, previous_response_id=stored.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    other.responses.create(**small, metadata={"by": "other"}, extra_body={"request_id": stored.id})
    assert owner.responses.retrieve(stored.id) == stored
    assert owner.responses.create(**small, previous_response_id=stored.id).usage.output_tokens == 2


@once
def test_a_background_response_is_gated_after_its_request_has_ended(server):
    grant = server.plane.grant(budget=45)
    client = server.client(grant)
    started = client.responses.create(model="m", input=CHAT, background=True, temperature=0)
    until(lambda: client.responses.retrieve(started.id).status == "failed", "the response to fail")
    until_spent(grant, 45)


def respond_with_tools(server, grant, background):
    return server.client(grant).responses.create(
        model="m", input="Hello", tools=TOOLS, max_output_tokens=2, background=background
    )


def until_no_permit_is_open(server, receipt):
    gates = lambda: server.plane.call(f"receipts/{receipt['id']}")["gates"]  # noqa: E731
    until(lambda: not any(gate["open"] for gate in gates()), "no permits")


@with_tools
@pytest.mark.parametrize("background", [False, True])
def test_after_a_revoke_the_server_starts_no_tool(server, tools, background):
    grant, receipts = server.plane.grant(), []
    tools.call_tool_after(lambda: receipts.append(grant.act("revoke")))
    with contextlib.suppress(openai.PermissionDeniedError):
        respond_with_tools(server, grant, background)
    until_no_permit_is_open(server, until(lambda: receipts, "the revoke")[0])

    # Another's tool, asked for later, is the only one to run.
    runs = tools.runs
    tools.call_tool_after(lambda: None)
    assert respond_with_tools(server, server.plane.grant(), False).output[0].type == "mcp_call"
    assert (runs, tools.runs) == (0, 1)


@with_tools
@pytest.mark.parametrize("background", [False, True])
def test_a_pause_holds_the_servers_next_tool_until_the_resume(server, tools, background):
    grant, receipts = server.plane.grant(), []
    tools.call_tool_after(lambda: receipts.append(grant.act("pause")))
    with ThreadPoolExecutor() as pool:
        responding = pool.submit(respond_with_tools, server, grant, background)
        until(lambda: receipts, "the pause")
        Stream(server, server.plane.grant(), 10).ended()
        runs = tools.runs
        grant.act("resume")
        retrieve = lambda: server.client(grant).responses.retrieve(responding.result().id)  # noqa: E731
        until(lambda: retrieve().output, "the response")
    assert (runs, tools.runs, retrieve().output[0].type) == (0, 1, "mcp_call")


@with_tools
def test_a_revoke_cancels_a_background_response_that_waits_for_its_tool(server, tools):
    grant = server.plane.grant()
    tools.call_tool_after(tools.may_return.clear)
    respond_with_tools(server, grant, background=True)
    until(lambda: tools.runs, "the tool to start")
    receipt = grant.act("revoke")
    until(lambda: tools.abandoned, "the server to give the tool up")
    until_no_permit_is_open(server, receipt)


@once
def test_tokens_waiting_in_the_front_end_at_a_revoke_never_leave(server):
    grant, prompt = server.plane.grant(), prompt_tokens(server)
    stream = Stream(server, grant).flowing()
    server.process.send_signal(signal.SIGSTOP)
    try:
        until(lambda: grant.spent() - prompt > len(stream.tokens) + 10, "tokens to pile up")
        written = len(stream.tokens)
        grant.act("revoke")
    finally:
        server.process.send_signal(signal.SIGCONT)
    stream.assert_refused("revoked")
    # The freeze can fall between one check and its write.
    assert len(stream.tokens) <= written + 1
