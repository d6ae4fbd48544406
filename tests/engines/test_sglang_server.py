"""Real SGLang with the official client, with overlap scheduling on and off."""

import functools
import re
import time

import engine_server
import openai
import pytest
from engine_server import ADMIN_KEY, ENDLESS, PROMPT, complete, prompt_tokens, refusal, until_spent
from harness import Plane, until
from sglang_server import Server

KINDS = {"overlap": [], "no overlap": ["--disable-overlap-schedule"]}
GRACE_S = 6

# Its stream has no token ids, but it names each token beside its logprobs.
Stream = functools.partial(engine_server.Stream, logprobs=1)
once = pytest.mark.parametrize("started", ["overlap"], indirect=True)


@pytest.fixture(
    scope="module", params=["overlap", pytest.param("no overlap", marks=pytest.mark.slow)]
)
def started(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    with Plane(folder / "data") as plane:
        # No check may depend on a plugin.
        env = plane.gate_env | {"HALTGATE_OUTAGE_GRACE": f"{GRACE_S}s", "SGLANG_PLUGINS": "none"}
        flags = [*KINDS[request.param], "--enable-cache-report", "--enable-response-store"]
        with Server(folder / "log", env, *flags, "--chunked-prefill-size=64") as server:
            server.plane = plane
            assert server.comes_up(), server.log.read_text()
            yield server


@pytest.fixture
def server(started):
    yield started
    started.plane.start()
    key = started.plane.grant().key
    until(lambda: started.request("GET", "/v1/models", key).is_success, "a lease")
    started.until_idle()


def test_it_passes_haltgate_verify(server):
    server.plane.assert_verifies(server.url)


@pytest.mark.parametrize("ids", [("id-1", "id-12"), ("id-12", "id-1")])
def test_no_token_follows_a_revoke_and_a_stream_with_a_like_id_is_unharmed(server, ids):
    grant, bystander = server.plane.grant(), server.plane.grant()
    expected = Stream(server, bystander, 24).ended().text
    stopped = Stream(server, grant, fields={"rid": ids[0]}).flowing()
    unharmed = Stream(server, bystander, 24, fields={"rid": ids[1]}).flowing(1)

    receipt = grant.act("revoke")
    allowed = grant.spent() - prompt_tokens(server)

    stopped.assert_refused("revoked")
    assert len(stopped.tokens) <= allowed
    assert (unharmed.ended().text, unharmed.finishes) == (expected, ["length"])
    assert {it["request_id"] for it in receipt["requests"]} == {ids[0]}
    server.until_idle()
    assert grant.spent() - prompt_tokens(server) == allowed


@once
def test_a_request_that_takes_anothers_id_does_not_end_that_one(server):
    running = Stream(server, server.plane.grant(), fields={"rid": "taken"}).flowing()
    body = {"text": PROMPT, "rid": "taken", "stream": True}
    assert (
        "Duplicate" in server.request("POST", "/generate", server.plane.grant().key, json=body).text
    )
    # SGLang aborts that id two seconds after the answer.
    aborted_at = time.monotonic() + 2
    until(lambda: running.flowing().last_at > aborted_at + 1, "tokens after that")
    server.plane.call("fleet/pause", {"model": "m"})
    server.until_idle()
    server.request("POST", "/abort_request", ADMIN_KEY, json={"abort_all": True})
    server.plane.call("fleet/resume", {"model": "m"})
    assert running.ended().finishes == ["abort"]


def test_a_revoke_ends_a_long_prefill_with_its_status(server):
    grant = server.plane.grant()
    prefilling = Stream(server, grant, 5, prompt=grant.name + " word" * 1900)
    until(lambda: server.load()[1] > 0, "the prefill to start")
    grant.act("revoke")
    prefilling.assert_refused("revoked")
    assert isinstance(prefilling.error, openai.PermissionDeniedError)


def test_a_paused_stream_frees_its_memory_and_resumes_with_the_same_text(server):
    grant = server.plane.grant()
    paused = Stream(server, grant, 40).flowing()
    grant.act("pause")
    allowed = grant.spent() - prompt_tokens(server)
    server.until_idle()
    assert server.request("GET", "/health").is_success

    unpaused = Stream(server, server.plane.grant(), 40).ended()
    assert len(paused.tokens) <= allowed < 40
    grant.act("resume")

    assert (paused.ended().tokens, paused.finishes) == (unpaused.tokens, ["length"])
    assert paused.text == unpaused.text
    until_spent(grant, prompt_tokens(server) + 40)


@pytest.mark.parametrize("how", ["revoke", "leave"])
def test_a_paused_request_can_still_be_ended(server, how):
    grant = server.plane.grant()
    with complete(server, grant, ENDLESS, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        receipt = grant.act("pause")
        server.until_idle()
        if how == "revoke":
            grant.act("revoke")
    path = f"receipts/{receipt['id']}"
    until(lambda: [it["open"] for it in server.plane.call(path)["gates"]] == [0, 0], "its end")


@pytest.mark.parametrize("n", [1, 3])
def test_a_budget_holds_exactly(server, n):
    budget = prompt_tokens(server) + 11
    grant = server.plane.grant(budget=budget)
    stream = Stream(server, grant, n=n, temperature=1)
    stream.assert_refused("exhausted")
    assert len(stream.tokens) == 11 if n == 1 else len(stream.tokens) <= 11
    until_spent(grant, budget)
    assert refusal(lambda: complete(server, grant)) == (429, "exhausted", "false")


def test_a_request_that_fits_its_budget_exactly_completes(server):
    grant = server.plane.grant(budget=prompt_tokens(server) + 3 * 4)
    completion = complete(server, grant, 4, n=3, temperature=1, extra_body={"ignore_eos": True})
    assert [choice.finish_reason for choice in completion.choices] == ["length"] * 3
    until_spent(grant, completion.usage.total_tokens)


def test_a_rate_is_never_passed_and_changes_no_text(server):
    rate, burst, prompt = 5, 12, prompt_tokens(server)
    expected = Stream(server, server.plane.grant(), 25).ended()
    began, grant = time.monotonic(), server.plane.grant(rate=f"{rate}/s", burst=burst)
    stream = Stream(server, grant, 25)

    def has_ended():
        assert len(stream.tokens) <= rate * (time.monotonic() - began) + burst - prompt
        return not stream.is_alive()

    until(has_ended, "the stream")
    assert (stream.tokens, stream.text, stream.finishes) == (
        expected.tokens,
        expected.text,
        ["length"],
    )
    until_spent(grant, prompt + 25)


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_outage_withholds_output_and_ends_a_stream_only_after_the_grace(server, comes_back):
    grant = server.plane.grant()
    stream = Stream(server, grant, 150 if comes_back else ENDLESS).flowing()
    server.plane.kill()
    lease_end = time.monotonic() + server.plane.lease_s
    until(lambda: time.monotonic() > lease_end, "one lease")
    assert refusal(lambda: complete(server, grant)) == (503, "stale", "in 1")
    if comes_back:
        server.plane.start()
        assert (len(stream.ended().tokens), stream.finishes) == (150, ["length"])
        until_spent(grant, prompt_tokens(server) + 150)
    else:
        stream.assert_refused("stale")
        assert stream.last_at < lease_end + 1


@once
def test_scope_is_that_of_the_model_that_runs_and_so_is_the_list_of_models(server):
    own, other = server.plane.grant(models=["m"]), server.plane.grant(models=["other"])
    assert refusal(lambda: complete(server, other, model="other")) == (403, "out_of_scope", "false")
    assert complete(server, own).usage.completion_tokens == 2
    listed = [[model.id for model in server.client(it).models.list()] for it in (own, other)]
    assert listed == [["m"], []]
    assert server.client(own).models.retrieve("m").id == "m"


@once
def test_the_prefix_cache_is_shared_within_a_tree_and_not_between_trees(server):
    root, stranger = server.plane.grant(), server.plane.grant()
    child, prompt = server.plane.grant(parent=root.name), root.name + PROMPT * 5

    def is_cached(grant):
        details = complete(server, grant, prompt=prompt).usage.prompt_tokens_details
        return bool(details and details.cached_tokens)

    assert [is_cached(it) for it in (root, child, stranger)] == [False, True, False]


@once
def test_every_route_of_the_running_app_but_its_probes_needs_a_key_and_few_open_to_a_grant(server):
    paths = server.request("GET", "/openapi.json", ADMIN_KEY).json()["paths"]
    routes = {
        (method.upper(), re.sub(r"\{.*?\}", "x", path)) for path in paths for method in paths[path]
    }
    assert len(routes) > 90
    unkeyed = {path for method, path in routes if server.request(method, path).status_code != 401}
    assert unkeyed == {"/health", "/health_generate", "/ping", "/ready"}
    key = server.plane.grant().key
    for path in (
        "/flush_cache",
        "/abort_request",
        "/pause_generation",
        "/update_weights_from_disk",
    ):
        assert server.request("POST", path, key, json={}).status_code == 403


@once
def test_the_admin_key_and_a_late_warm_up_header_run_no_model(server):
    body = {"text": PROMPT, "sampling_params": {"max_new_tokens": 2}}
    assert (
        server.request("PUT", "/generate", ADMIN_KEY, json=body)
        .json()["error"]["message"]
        .endswith("(internal)")
    )
    assert (
        server.request(
            "POST", "/generate", headers={"x-haltgate-warm-up": ""}, json=body
        ).status_code
        == 401
    )


@once
def test_a_request_that_sglang_turns_away_keeps_its_error_and_costs_nothing(server):
    grant = server.plane.grant(budget=10_000)
    for fields in ({"session_params": {"id": "none"}}, {"sampling_params": {"regex": "("}}):
        answer = server.request("POST", "/generate", grant.key, json={"text": PROMPT} | fields)
        assert answer.status_code == 400, answer.text
    grant.act("pause")
    assert grant.spent() == 0


@once
def test_stored_responses_belong_to_their_grant_and_a_cut_one_ends_in_that_apis_error(server):
    owner, other = (server.client(server.plane.grant()) for _ in range(2))
    stored = owner.responses.create(model="m", input="Hi", max_output_tokens=16)
    assert owner.responses.retrieve(stored.id).id == stored.id
    with pytest.raises(openai.NotFoundError):
        other.responses.retrieve(stored.id)

    body = {"model": "m", "input": "Tell me a very long story.", "stream": True}
    events = server.request(
        "POST", "/v1/responses", server.plane.grant(budget=45).key, json=body
    ).text
    last = openai.types.responses.ResponseErrorEvent.model_validate_json(
        events.rpartition("data: ")[2]
    )
    assert (last.code, last.sequence_number) == ("exhausted", events.count("data: ") - 1)


@once
def test_its_metrics_show_both_gates_and_a_browser_can_read_a_refusal(server):
    until(lambda: server.gate_metric("revision").keys() == {"api-0", "engine-0"}, "both gates")
    origin = {"Origin": "https://app.example"}
    preflight = origin | {"Access-Control-Request-Method": "POST"}
    assert server.request("OPTIONS", "/v1/completions", headers=preflight).is_success
    refused = server.request("POST", "/v1/completions", headers=origin)
    assert (refused.status_code, "access-control-allow-origin" in refused.headers) == (401, True)
