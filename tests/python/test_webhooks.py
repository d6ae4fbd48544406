"""Webhooks, as a receiver with the Standard Webhooks library sees them."""

import json
import stat
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import HALTGATE, TIMEOUT_S, Plane, until
from standardwebhooks import Webhook, WebhookVerificationError

import haltgate


class Receiver(HTTPServer):
    request_queue_size = 16

    def __init__(self):
        self.attempts, self.status, self.door = [], 204, threading.Lock()
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook/s3cret"

    def of(self, kind, count=1, status=204):
        def look():
            found = [it for it in self.attempts if it[2] == status and kind.encode() in it[1]]
            return len(found) >= count and found

        return until(look, kind)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        with self.server.door:
            self.server.attempts.append((dict(self.headers), body, status))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture
def plane(tmp_path, receiver):
    with Plane(tmp_path / "data", options=["--webhook", receiver.url]) as plane:
        yield plane


def test_pending_approvals_and_stops_are_signed(plane, receiver):
    secret = plane.folder / "webhook.secret"
    verifier, grant = Webhook(secret.read_text().strip()), plane.grant()
    plane.call("tokens", {"name": "on-call", "role": "approver"})
    policy = "[defaults]\nbackup='on-call'\nescalate_after='1ms'\n[tools.search]\ntier='automatic'"
    plane.call("policy", {"text": policy})
    agent = haltgate.Client(plane.url, grant.key)
    agent.request_action("search", {})
    action = agent.request_action("deploy", {"note": "private"})
    receiver.of("approval.escalated")
    receipt = grant.act("revoke", reason="naïve loop")
    receiver.of("stop.committed")

    events = [verifier.verify(body, headers) for headers, body, _ in receiver.attempts]
    events = {event["type"]: event["data"] for event in events}
    assert len(receiver.attempts) == 3
    assert events["approval.pending"]["id"] == events["approval.escalated"]["id"] == action.id
    assert events["stop.committed"] == {
        "receipt": receipt["id"],
        "action": "revoke",
        "actor": "token:admin",
        "reason": "naïve loop",
        "grants": [grant.name],
        "model": None,
    }
    assert "private" not in json.dumps(events)
    headers, body, _ = receiver.attempts[0]
    with pytest.raises(WebhookVerificationError):
        verifier.verify(body + b" ", headers)
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600


def test_a_low_budget_an_empty_one_and_a_missed_check_in_are_each_sent_once(plane, gate, receiver):
    grant = plane.grant(budget=100, warn_at=50)
    for tokens, kind in [(60, "budget.low"), (40, "budget.exhausted"), (1, "budget.exhausted")]:
        with gate.admit(grant.key, model="m") as permit:
            while permit.spend(tokens).held:
                permit.wait(1)
        receiver.of(kind)
    grant.act("edit", check_in="1s")
    receiver.of("grant.unattended")

    events = [json.loads(body) for _, body, _ in receiver.attempts]
    named = {"grant": grant.name, "owner": "tests"}
    assert [(it["type"], it["data"]) for it in events if it["type"] != "stop.committed"] == [
        ("budget.low", named | {"used": 60, "budget": 100, "resets_at": None}),
        ("budget.exhausted", named | {"used": 100, "budget": 100, "resets_at": None}),
        ("grant.unattended", named),
    ]


def test_withdrawal_and_a_revoked_token_are_each_sent_once(plane, receiver):
    action = haltgate.Client(plane.url, plane.grant().key).request_action("deploy", {})
    plane.call("tokens", {"name": "leaver", "role": "approver"})

    plane.call(f"approvals/{action.id}/withdraw", {"reason": "wrong host"})
    ((_, body, _),) = receiver.of("approval.withdrawn")
    plane.call("tokens/leaver/revoke", {})
    ((_, stop, _),) = receiver.of("stop.committed")

    data = json.loads(body)["data"]
    assert (data["id"], data["actor"], data["reason"]) == (action.id, "token:admin", "wrong host")
    assert json.loads(stop)["data"]["action"] == "revoke-token"


def test_event_is_retried_under_one_id_across_a_restart(capfd, plane, receiver):
    # So that its log is this test's.
    plane.kill()
    plane.start()
    receiver.status = 500
    plane.grant().act("pause")
    failed = receiver.of("stop.committed", count=2, status=500)

    plane.kill()
    receiver.status = 204
    plane.start()

    attempts = failed + receiver.of("stop.committed")
    assert len({(headers["webhook-id"], body) for headers, body, _ in attempts}) == 1
    log = "".join(capfd.readouterr())
    assert "a webhook failed" in log
    assert "s3cret" not in log


def test_stop_overtakes_a_backlog_of_requests(plane, receiver):
    grant, other = plane.grant(), plane.grant()
    agent = haltgate.Client(plane.url, grant.key)
    # The receiver hangs, so the sender is busy while the rest is written.
    with receiver.door:
        for number in range(40):
            agent.request_action("deploy", {"number": number})
        other.act("revoke")

    receiver.of("approval.pending", count=40)
    (stop,) = receiver.of("stop.committed")
    assert receiver.attempts.index(stop) < 24


@pytest.mark.parametrize("url", ["hooks.example/s3cret", "ftp://localhost/s3cret"])
def test_malformed_url_is_refused_without_being_repeated(tmp_path, url):
    command = [HALTGATE, "serve", "--data", tmp_path, "--listen", "127.0.0.1:0", "--webhook", url]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert refused.returncode == 1
    assert "webhook" in refused.stderr
    assert "s3cret" not in refused.stderr
