"""A real inference server on loopback, and its clients."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from harness import TIMEOUT_S, free_port, until
from prometheus_client.parser import text_string_to_metric_families

ADMIN_KEY = "a-key-for-the-operator-alone"
START_S = 500
PROMPT = "Once upon a time, in a land far away,"
ENDLESS = 1500

ENV = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


class EngineServer:
    #: What the engine's own metrics begin with.
    prefix = ""

    def __init__(self, log, env, command):
        self.log = Path(log)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=TIMEOUT_S)
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ | ENV | env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Its own group, which has the engine's process too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()

    def comes_up(self):
        """Waits until it answers or exits, and returns which."""

        def is_up():
            try:
                return self.request("GET", "/health").is_success
            except httpx.TransportError:
                return False

        def settled():
            # Asking is not free, and it needs both cores to start.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
            return self.process.poll() is not None or is_up()

        until(settled, "the server to start", START_S)
        return self.process.poll() is None

    def client(self, grant):
        options = {"max_retries": 0, "timeout": TIMEOUT_S}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=grant.key, **options)

    def request(self, method, path, key=None, **options):
        headers = options.pop("headers", {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        return self.http.request(method, path, headers=headers, **options)

    def samples(self, name):
        families = text_string_to_metric_families(self.request("GET", "/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name):
        values = [sample.value for sample in self.samples(self.prefix + name)]
        assert values, f"the server has no metric {name}"
        return sum(values)

    def gate_metric(self, name, **labels):
        """By process."""
        samples = self.samples(f"haltgate_gate_{name}")
        return {s.labels["process"]: s.value for s in samples if labels.items() <= s.labels.items()}

    def until_idle(self):
        until(self.is_idle, "the engine to free everything")


class Stream(threading.Thread):
    """A greedy completion, read in the background."""

    def __init__(self, server, grant, max_tokens=ENDLESS, prompt=PROMPT, fields=(), **options):
        super().__init__(daemon=True)
        self.tokens, self.text, self.finishes, self.error, self.last_at = [], "", [], None, None
        self.logprobs = []
        self.create = lambda: server.client(grant).completions.create(
            **{"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
            | options,
            stream=True,
            extra_body={
                "ignore_eos": True,
                "return_token_ids": "logprobs" not in options,
                **dict(fields),
            },
        )
        self.start()

    def run(self):
        try:
            for chunk in self.create():
                for choice in chunk.choices:
                    self.last_at = time.monotonic()
                    self.text += choice.text
                    self.finishes += [choice.finish_reason] if choice.finish_reason else []
                    # vLLM echoes the prompt's logprobs only if it is not asked for ids.
                    self.logprobs += choice.logprobs.top_logprobs if choice.logprobs else []
                    ids = getattr(choice, "token_ids", [])
                    self.tokens += choice.logprobs.tokens if choice.logprobs else ids
        except openai.APIError as error:
            self.error = error

    def flowing(self, tokens=3):
        enough = len(self.tokens) + tokens
        until(lambda: len(self.tokens) >= enough or not self.is_alive(), "tokens")
        assert self.is_alive(), self.error
        return self

    def ended(self):
        self.join(TIMEOUT_S)
        assert not self.is_alive()
        return self

    def assert_refused(self, reason):
        assert self.ended().error is not None
        assert (self.error.code, self.finishes) == (reason, [])


def prompt_tokens(server, prompt=PROMPT):
    key = server.plane.grant().key
    return server.request("POST", "/tokenize", key, json={"prompt": prompt}).json()["count"]


def until_spent(grant, tokens):
    until(lambda: grant.spent() >= tokens, f"a report of {tokens} tokens")
    assert grant.spent() == tokens


def refusal(call):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as raised:
        call()
    response = raised.value.response
    assert response.headers["x-haltgate-reason"] == response.json()["error"]["code"]
    advice = response.headers.get("x-should-retry") or f"in {response.headers['retry-after']}"
    return response.status_code, response.json()["error"]["code"], advice


def complete(server, grant, max_tokens=2, **options):
    request = {"model": "m", "prompt": PROMPT, "max_tokens": max_tokens, "temperature": 0}
    return server.client(grant).completions.create(**request | options)
