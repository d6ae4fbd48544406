"""What both clients make of a bad link, against a scripted server on loopback."""

import asyncio
import json
import pickle
import threading
import traceback
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import TIMEOUT_S, free_port

import haltgate
from haltgate import client as api

TOKEN = "hgt_" + "ab" * 32
RECEIPT = {
    **dict.fromkeys(["reason", "version", "notice"]),
    "id": 7,
    "action": "revoke",
    "at": "2027-01-31T12:00:00.123456789Z",
    "actor": "token:admin",
    "complete": True,
    "grants": ["a"],
    "grants_affected": 1,
    "tokens_spent": 0,
    "gates": [],
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        script = self.server.script
        (script.pop(0) if len(script) > 1 else script[0])(self)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def answer(status, body, **headers):
    def step(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    return step


def refuse(status, code, message="no"):
    return answer(status, {"error": {"code": code, "message": message}})


def hang_up(handler):
    handler.close_connection = True


@pytest.fixture
def serve():
    """Starts a server that takes these steps in turn, and then repeats the last."""
    servers = []

    def serve(*script):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.script, server.requests = list(script), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(params=[haltgate.Client, haltgate.AsyncClient])
def call(request):
    def call(url, method, *args, token=TOKEN, **settings):
        result = getattr(request.param(url, token, **settings), method)(*args)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    return call


def test_a_write_whose_answer_is_lost_is_repeated_and_applied_once(call, serve, plane):
    def forward(handler):
        request = urllib.request.Request(plane.url + handler.path, handler.body, handler.headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
            return response.read()

    grant = plane.grant(budget=10)
    proxy = serve(forward, lambda handler: answer(200, forward(handler))(handler))
    assert call(proxy.url, "top_up", grant.name, 5, token=plane.admin_token)
    assert len(proxy.requests) == 2
    assert grant.show()["budget"] == 15


@pytest.mark.parametrize(
    ("script", "attempts"),
    [
        ([hang_up], 4),
        ([refuse(500, "outcome_unknown")], 4),
        ([refuse(502, "bad_gateway")], 4),
        ([answer(200, b"<html>\xff")], 1),
        ([answer(200, {**RECEIPT, "complete": "false"})], 1),
        ([hang_up, refuse(401, "unauthenticated")], 2),
        ([hang_up, refuse(503, "unavailable")], 2),
    ],
)
def test_a_write_that_no_answer_settles_has_an_unknown_outcome(call, serve, script, attempts):
    server = serve(*script)
    with pytest.raises(api.OutcomeUnknown) as raised:
        call(server.url, "revoke", "a")
    key = pickle.loads(pickle.dumps(raised.value)).idempotency_key
    assert [request.headers["Idempotency-Key"] for request in server.requests] == [key] * attempts


def test_the_ledgers_refusal_settles_an_earlier_doubt(call, serve):
    with pytest.raises(api.Conflict):
        call(serve(hang_up, refuse(409, "conflict")).url, "revoke", "a")


def test_a_write_that_times_out_is_in_doubt_and_not_repeated(call, serve):
    over = threading.Event()
    server = serve(lambda _: over.wait(TIMEOUT_S))
    try:
        with pytest.raises(api.OutcomeUnknown):
            call(server.url, "revoke", "a", timeout="200ms")
    finally:
        over.set()
    assert len(server.requests) <= 1


def test_a_write_that_never_left_is_unreachable(call):
    with pytest.raises(api.Unreachable, match="haltgate serve"):
        call(f"http://127.0.0.1:{free_port()}", "revoke", "a")


def test_a_read_is_retried_and_is_never_in_doubt(call, serve):
    assert call(serve(hang_up, answer(200, RECEIPT)).url, "receipt", 7).id == 7
    with pytest.raises(api.Unreachable):
        call(serve(answer(200, b"<html>")).url, "receipt", 7)


def test_the_token_follows_no_redirect_and_no_proxy(call, serve, monkeypatch):
    elsewhere = serve(answer(200, RECEIPT))
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, elsewhere.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server = serve(answer(307, b"", Location=elsewhere.url))
    with pytest.raises(api.Unreachable, match="HTTP 307"):
        call(server.url, "revoke", "a")
    assert (len(server.requests), elsewhere.requests) == (1, [])


def test_a_later_release_may_add_fields_states_and_codes(call, serve):
    outcome = {"gate": "g", "id": "1", "outcome": "new", "latency_us": 1, "cut": 0, "open": 0}
    body = {**RECEIPT, "attestations": [], "gates": [{**outcome, "region": "x"}]}
    assert call(serve(answer(200, body)).url, "revoke", "a").gates[0].outcome == "new"
    with pytest.raises(api.Refused) as raised:
        call(serve(refuse(429, "slow_down")).url, "revoke", "a")
    assert pickle.loads(pickle.dumps(raised.value)).code == "slow_down"


@pytest.mark.parametrize(
    "step",
    [
        refuse(400, "invalid", f"{TOKEN} \x1b[2J"),
        answer(200, {**RECEIPT, "id": TOKEN}),
        lambda handler: handler.wfile.write(f"{TOKEN}\r\n\r\n".encode()),
    ],
)
def test_an_answer_cannot_put_a_secret_or_an_escape_in_a_traceback(call, serve, step):
    with pytest.raises(haltgate.HaltgateError) as raised:
        call(serve(step).url, "receipt", 7)
    shown = "".join(traceback.format_exception(raised.value)) + repr(raised.value)
    assert TOKEN not in shown
    assert "\x1b" not in shown


def test_a_listing_reads_past_an_empty_page_and_stops_at_the_first_head(serve):
    pages = [{"entries": [], "next": 5, "head": 9}, {"entries": [], "next": 9, "head": 20}]
    server = serve(*(answer(200, page) for page in pages), refuse(400, "invalid"))
    assert list(haltgate.Client(server.url, TOKEN).audit(since="2h")) == []
    first, second = (request.path for request in server.requests)
    assert second == first.replace("after=0", "after=5")
    assert "2h" not in first


@pytest.mark.parametrize(
    ("url", "token"),
    [
        (TOKEN, "http://127.0.0.1:1"),
        (f"http://ana:{TOKEN}@127.0.0.1:1", "t"),
        (f"http://127.0.0.1:1/{TOKEN}", "t"),
        ("127.0.0.1:1", TOKEN),
        ("http://127.0.0.1:99999", TOKEN),
        ("", TOKEN),
        ("http://127.0.0.1:1", f"{TOKEN}\nX: y"),
        ("http://127.0.0.1:1", f"“{TOKEN}”"),
    ],
)
def test_bad_settings_are_refused_without_being_repeated(url, token):
    with pytest.raises(api.ConfigError) as raised:
        haltgate.Client(url, token)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


READY = answer(200, b"ok\n")


def posts(*servers):
    return [it for server in servers for it in server.requests if it.command == "POST"]


def test_dead_unready_and_silent_replicas_are_passed_over(serve, call):
    released = threading.Event()
    silent = serve(lambda _: released.wait(TIMEOUT_S))
    unready, sound = serve(refuse(503, "unavailable")), serve(READY, answer(200, RECEIPT))
    urls = f"http://127.0.0.1:{free_port()}, {unready.url},{silent.url}/,{sound.url},"

    receipt = call(urls, "revoke", "a")

    released.set()
    assert receipt.id == 7
    assert posts(unready, silent) == []


@pytest.mark.parametrize("ending", [hang_up, answer(202, {**RECEIPT, "complete": False})])
def test_write_that_one_replica_leaves_unfinished_is_repeated_under_its_key(serve, call, ending):
    first = serve(READY, ending, refuse(503, "unavailable"))
    second = serve(READY, answer(200, RECEIPT))

    assert call(f"{first.url},{second.url}", "revoke", "a").complete

    sent, repeated = posts(first, second)
    assert sent.headers["Idempotency-Key"] == repeated.headers["Idempotency-Key"]


def test_refusal_by_one_replica_is_final_but_settles_no_doubt_about_another(serve, call):
    refusing, spare = serve(READY, refuse(404, "not_found")), serve(READY)
    with pytest.raises(api.NotFound):
        call(f"{refusing.url},{spare.url}", "revoke", "a")
    assert spare.requests == []

    with pytest.raises(api.OutcomeUnknown):
        call(f"{serve(READY, hang_up).url},{refusing.url}", "revoke", "a")
