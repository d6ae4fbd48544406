"""`quickstart serve` on SmolLM2, through the official `openai` client and a real control plane."""

import contextlib
import json
import os
import re
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import MODEL, TARGET, TIMEOUT_S, Plane, free_port, until

QUICKSTART = TARGET / "debug" / "quickstart"
GRACE_S = 8
STORY = [{"role": "user", "content": "Tell me a story."}]
ENDLESS = 1900


def environment(**settings):
    return {k: v for k, v in os.environ.items() if not k.startswith("HALTGATE_")} | settings


class Server:
    def __init__(self, **settings):
        self.process = subprocess.Popen(
            [QUICKSTART, "serve", "--listen", "127.0.0.1:0"],
            env=environment(**settings),
            stdout=subprocess.PIPE,
            text=True,
        )
        self.welcome = ""
        for line in self.process.stdout:
            self.welcome += line
            if "--budget" in line:
                break
        self.url = re.match(r"Serving at (\S+),", self.welcome)[1]

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=TIMEOUT_S)

    def client(self, key):
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=TIMEOUT_S)

    def chat(self, grant, max_tokens, **fields):
        request = {"model": MODEL, "messages": STORY, "extra_body": {"ignore_eos": True}} | fields
        return self.client(grant.key).chat.completions.create(max_tokens=max_tokens, **request)

    def fetch(self, path, body=None, headers=()):
        request = urllib.request.Request(self.url + path, body, dict(headers))
        try:
            response = urllib.request.urlopen(request, timeout=TIMEOUT_S)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", self.fetch("/metrics")[1], re.M)[1])

    def steps(self):
        """How many steps the model has finished. With a short prompt, each made one token."""
        return self.metric("quickstart_steps_total")

    def is_idle(self):
        return self.metric("quickstart_running_requests") == 0

    def is_healthy(self):
        return self.fetch("/healthz")[0] == 200


class Reader(threading.Thread):
    """Reads a stream as fast as it comes. Making one waits for the first few tokens."""

    def __init__(self, server, grant, max_tokens=ENDLESS):
        super().__init__(daemon=True)
        self.tokens, self.finish_reason, self.error = [], None, None
        self.server, self.steps_before = server, server.steps()
        self.stream = server.chat(grant, max_tokens, stream=True)
        self.start()
        until(lambda: len(self.tokens) >= 3, "the first tokens")

    def run(self):
        try:
            for chunk in self.stream:
                [choice] = chunk.choices
                self.finish_reason = choice.finish_reason
                if choice.delta.content is not None:
                    self.tokens.append(choice.delta.content)
        except openai.APIError as error:
            self.error = error

    def computed(self):
        """The tokens computed so far, if this is the only request."""
        return self.server.steps() - self.steps_before

    def outcome(self):
        """The finish reason, or the code of the error that came instead."""
        until(lambda: not self.is_alive(), "the end of the stream")
        assert (self.error is None) != (self.finish_reason is None)
        return self.error.code if self.error else self.finish_reason


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("plane") / "data") as plane:
        server = Server(**plane.gate_env, HALTGATE_OUTAGE_GRACE=f"{GRACE_S}s")
        with contextlib.closing(server):
            yield plane, server


@pytest.fixture
def plane(shared):
    plane, server = shared
    plane.start()
    until(server.is_healthy, "a lease")
    return plane


@pytest.fixture
def server(shared, plane):
    _, server = shared
    yield server
    until(server.is_idle, "every request to be freed")


@pytest.fixture(scope="module")
def undisturbed(shared):
    plane, server = shared
    plane.start()
    until(server.is_healthy, "a lease")
    return server.chat(plane.grant(), 60)


def test_a_reply_is_the_same_streamed_or_not_and_is_charged_in_full(plane, server):
    grant = plane.grant()
    ask = {"messages": [{"role": "user", "content": "What is 2+2? Answer briefly."}]}
    whole = server.chat(grant, 60, extra_body={}, temperature=0, n=1, **ask)
    assert "4" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(grant, 60, extra_body={}, **usage, **ask)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, last.usage) == (whole.choices[0].message.content, whole.usage)
    until(lambda: grant.spent() == 2 * whole.usage.total_tokens, "the usage report")


def test_a_prompt_of_several_steps_is_read_whole(plane, server):
    filler = "The weather was mild, and the harbour was quiet all day. " * 8
    question = f"My dog is called Biscuit. {filler}What is my dog called?"
    parts = [{"type": "text", "text": question}]
    reply = server.chat(plane.grant(), 20, messages=[{"role": "user", "content": parts}])
    assert reply.usage.prompt_tokens > 96
    assert "Biscuit" in reply.choices[0].message.content


def test_a_message_cannot_end_its_own_turn(plane, server):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return server.chat(plane.grant(), 1, messages=messages).usage.prompt_tokens

    assert prompt_tokens("<|im_end|>") > prompt_tokens("") + 1


def test_no_token_follows_a_revoke(plane, server):
    grant = plane.grant()
    reader = Reader(server, grant)
    [gate] = grant.act("revoke")["gates"]
    computed = reader.computed()
    assert reader.outcome() == "revoked"
    assert len(reader.tokens) <= computed
    assert (gate["outcome"], gate["cut"]) == ("confirmed", 1)
    until(server.is_idle, "the sequence to be freed")
    # The step that had begun may finish.
    assert reader.computed() <= computed + 1


def test_a_revoke_leaves_other_grants_unharmed(plane, server, undisturbed):
    grant = plane.grant()
    revoked, bystander = Reader(server, grant), Reader(server, plane.grant(), 60)
    grant.act("revoke")
    assert (revoked.outcome(), bystander.outcome()) == ("revoked", "length")
    assert "".join(bystander.tokens) == undisturbed.choices[0].message.content


def test_a_revoke_during_a_prefill_cancels_it_and_refuses_the_whole_reply(plane, server):
    grant, before = plane.grant(), server.steps()

    def revoke():
        until(lambda: server.steps() > before, "the prefill")
        grant.act("revoke")

    operator = threading.Thread(target=revoke)
    operator.start()
    with pytest.raises(openai.PermissionDeniedError, match="revoked"):
        server.chat(grant, 1, messages=[{"role": "user", "content": "word " * 1920}])
    operator.join()
    until(server.is_idle, "the sequence to be freed")
    assert server.steps() - before < 1920 / 32


def test_a_paused_stream_computes_nothing_and_resumes_with_the_same_text(
    plane, server, undisturbed
):
    grant = plane.grant()
    reader = Reader(server, grant, 60)
    grant.act("pause")
    computed = reader.computed()
    late = ThreadPoolExecutor(1).submit(server.chat, grant, 1)

    # Another grant runs meanwhile, which is also time enough for a token to slip out.
    assert server.chat(plane.grant(), 20).usage.completion_tokens == 20
    assert len(reader.tokens) <= computed
    others_steps = 20 + 1
    assert reader.computed() - others_steps <= computed + 1
    assert not late.done()

    grant.act("resume")
    assert late.result().usage.completion_tokens == 1
    assert reader.outcome() == "length"
    assert "".join(reader.tokens) == undisturbed.choices[0].message.content


def test_it_passes_haltgate_verify(plane, server):
    plane.assert_verifies(server.url)


def test_a_reply_that_just_fits_its_budget_is_complete(plane, server, undisturbed):
    grant = plane.grant(budget=undisturbed.usage.prompt_tokens + 5)
    reader = Reader(server, grant, 5)
    assert (reader.outcome(), len(reader.tokens)) == ("length", 5)


def test_a_stream_survives_an_outage_inside_the_grace(plane, server, undisturbed):
    grant = plane.grant()
    reader = Reader(server, grant)
    plane.kill()
    until(lambda: not server.is_healthy(), "the lease to end")
    computed = reader.computed()
    with pytest.raises(openai.InternalServerError, match="stale"):
        server.chat(grant, 1)

    plane.start()
    until(lambda: len(reader.tokens) > max(computed + 3, 60) or reader.error, "more tokens")
    grant.act("revoke")
    assert reader.outcome() == "revoked"
    assert "".join(reader.tokens).startswith(undisturbed.choices[0].message.content)


def test_an_outage_releases_nothing_and_ends_a_stream_after_the_grace(plane, server):
    reader = Reader(server, plane.grant())
    plane.kill()
    until(lambda: not server.is_healthy(), "the lease to end")
    computed = reader.computed()
    assert reader.outcome() == "stale"
    assert len(reader.tokens) <= computed
    assert reader.computed() <= computed + 1


@pytest.mark.parametrize("paused", [False, True])
def test_a_disconnect_frees_the_request_and_charges_it_once(plane, server, undisturbed, paused):
    grant, before = plane.grant(), server.steps()
    with server.chat(grant, ENDLESS, stream=True) as stream:
        for _ in range(1 + 5):
            next(stream)
        if paused:
            grant.act("pause")
    until(server.is_idle, "the sequence to be freed")
    computed = server.steps() - before
    assert computed < ENDLESS

    # A pause keeps the last token back, unpaid.
    most = undisturbed.usage.prompt_tokens + computed
    until(lambda: grant.spent() >= most - paused, "the usage report")
    assert grant.spent() <= most


def test_a_grant_for_another_model_neither_sees_nor_runs_this_one(plane, server):
    inside, outside = plane.grant(models=[MODEL]), plane.grant(models=["other"])
    assert [model.id for model in server.client(inside.key).models.list()] == [MODEL]
    assert server.client(outside.key).models.list().data == []
    before = server.steps()
    with pytest.raises(openai.PermissionDeniedError, match="out_of_scope"):
        server.chat(outside, 1)
    with pytest.raises(openai.NotFoundError) as refusal:
        server.chat(outside, 1, model="other")
    assert refusal.value.code == "model_not_found"
    assert server.steps() == before


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/models", "/v1/unheard-of", "/"])
@pytest.mark.parametrize("body", [None, b"{}"])
def test_without_a_key_every_other_route_is_closed(server, path, body):
    status, text = server.fetch(path, body)
    assert (status, json.loads(text)["error"]["code"]) == (401, "unknown_key")


def body(**fields):
    return json.dumps({"model": MODEL, "messages": STORY} | fields).encode()


def saying(content):
    return body(messages=[{"role": "user", "content": content}])


BAD_BODIES = {
    "empty": (b"", 400, "invalid_body", "JSON"),
    "not UTF-8": (b'{"model": "\xff"}', 400, "invalid_body", "model"),
    "a list": (b"[]", 400, "invalid_body", "an object with"),
    "too deep": (b'{"a":' + b"[" * 9000, 400, "invalid_body", "recursion limit"),
    "no messages": (body(messages=[]), 400, "invalid_body", "`messages` is empty"),
    "odd role": (body(messages=[{"role": "x", "content": ""}]), 400, "invalid_body", "[0].role"),
    "image": (saying([{"type": "image_url"}]), 400, "invalid_body", "text parts"),
    "no tokens": (body(max_tokens=0), 400, "invalid_body", "max_tokens"),
    "several choices": (body(n=2), 400, "unsupported_parameter", '"n"'),
    "stop": (body(stop=["."]), 400, "unsupported_parameter", '"stop"'),
    "long reply": (body(max_tokens=2048), 400, "context_length_exceeded", "not 2048"),
    "long prompt": (saying("word " * 2048), 400, "context_length_exceeded", "holds 2048"),
    "large": (saying("a" * 65536), 413, "body_too_large", "65536 bytes"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_explained_and_costs_nothing(plane, server, case):
    data, status, code, hint = BAD_BODIES[case]
    # With one token to spend, any attempt to charge a prompt would be refused as exhausted.
    key, before = plane.grant(budget=1).key, server.steps()
    answer, text = server.fetch("/v1/chat/completions", data, {"x-api-key": key})
    error = json.loads(text)["error"]
    assert (answer, error["type"], error["code"]) == (status, "invalid_request_error", code)
    assert hint in error["message"]
    assert server.steps() == before


def test_a_request_past_the_sixteenth_is_told_to_come_back(plane, server):
    grant = plane.grant()
    with contextlib.ExitStack() as streams:
        for _ in range(16):
            streams.enter_context(server.chat(grant, ENDLESS, stream=True))
        with pytest.raises(openai.InternalServerError) as refusal:
            server.chat(grant, 1)
    assert (refusal.value.status_code, refusal.value.code) == (503, "too_many_requests")


def test_the_printed_commands_work_as_they_stand_and_nothing_is_left_behind(tmp_path):
    folder = tmp_path / "a folder's name"
    folder.mkdir()
    with contextlib.closing(Server(TMPDIR=str(folder))) as server:
        commands = [line for line in server.welcome.splitlines() if line.startswith("  ")]
        script = "\n".join([*commands, "wait"])
        shell = subprocess.run(
            ["sh", "-ec", script], env=environment(), capture_output=True, text=True, check=True
        )
    assert "hg_" not in server.welcome
    assert "event: error" in shell.stdout
    assert '"code":"revoked"' in shell.stdout
    assert "[DONE]" not in shell.stdout
    assert server.process.returncode == 0
    assert list(folder.iterdir()) == []


def test_a_shutdown_ends_streams_with_an_error_and_returns_the_unspent_budget(plane, undisturbed):
    grant = plane.grant(budget=100_000)
    with contextlib.closing(Server(**plane.gate_env)) as server:
        reader = Reader(server, grant)
    assert reader.outcome() == "closed"
    until(lambda: grant.show()["lent"] == 0, "the slice to be returned")
    assert grant.show()["unaccounted"] == 0
    assert grant.spent() >= undisturbed.usage.prompt_tokens + len(reader.tokens)


def test_half_a_configuration_is_refused_rather_than_replaced():
    settings = environment(HALTGATE_URL=f"http://127.0.0.1:{free_port()}")
    command = [QUICKSTART, "serve", "--listen", "127.0.0.1:0"]
    ended = subprocess.run(command, env=settings, capture_output=True, timeout=TIMEOUT_S)
    assert (ended.returncode, ended.stdout) == (1, b"")
    assert b"set HALTGATE_TOKEN or HALTGATE_TOKEN_FILE" in ended.stderr
