"""Both clients, against a real control plane."""

import asyncio
import dataclasses
import inspect
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone

import pytest
from harness import HALTGATE, TIMEOUT_S, Plane, free_port

import haltgate
from haltgate import client as api


class Awaited:
    """An AsyncClient that is called like a Client, so that each test covers both."""

    def __init__(self, *args, **kwargs):
        self.client = haltgate.AsyncClient(*args, **kwargs)
        self.loop = asyncio.new_event_loop()

    def __getattr__(self, name):
        def method(*args, **kwargs):
            result = getattr(self.client, name)(*args, **kwargs)
            if inspect.isasyncgen(result):
                return self.iterate(result)
            return self.loop.run_until_complete(result)

        return method

    def iterate(self, items):
        while item := self.loop.run_until_complete(anext(items, None)):
            yield item

    def close(self):
        self.aclose()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()


@pytest.fixture(params=[haltgate.Client, Awaited], ids=["sync", "async"])
def connect(request, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HALTGATE_")]:
        monkeypatch.delenv(name)
    clients = []

    def connect(*args):
        clients.append(request.param(*args))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def admin(connect, plane):
    return connect(plane.url, plane.admin_token)


def names(grants):
    return [grant.name for grant in grants]


def test_a_created_grant_reads_back_typed_and_frozen(admin):
    created = admin.create_grant(
        "team",
        owner="Zoë",
        purpose="a & b",
        models={"m2", "m1"},
        labels={"k": "v=1"},
        budget=50,
        expires=timedelta(hours=2),
        review="7d",
    )
    grant = admin.grant("team")
    assert (grant.owner, grant.purpose, grant.state) == ("Zoë", "a & b", "active")
    assert (grant.models, grant.labels, grant.remaining) == (("m1", "m2"), {"k": "v=1"}, 50)
    assert grant.expires_at - grant.created_at == pytest.approx(timedelta(hours=2), rel=1e-3)
    assert grant.review_at - grant.created_at == pytest.approx(timedelta(days=7), rel=1e-3)
    assert admin.grant(f"id:{created.id}") == grant
    assert admin.receipt(created.receipt).action == "create"
    with pytest.raises(dataclasses.FrozenInstanceError):
        grant.state = "revoked"


def test_each_stop_has_reached_the_gate_when_it_returns(admin, gate):
    permit = gate.admit(admin.create_grant("a", owner="ana").key, "m")
    admin.pause("a")
    assert permit.check().reason == "paused"
    admin.resume("a")
    assert permit.wait(TIMEOUT_S)
    switch = admin.pause_all()
    assert admin.fleet().paused
    assert not permit.check()
    admin.resume_all(if_version=switch.version)
    assert permit.wait(TIMEOUT_S)

    receipt = admin.revoke("a", reason="looping")
    assert permit.check().reason == "revoked"
    assert receipt
    assert (receipt.reason, receipt.grants, receipt.actor) == ("looping", ("a",), "token:admin")
    assert [outcome.id for outcome in receipt.gates] == [info.id for info in admin.gates()] != []


def test_a_key_delegates_within_its_own_subtree(admin, connect, plane):
    admin.create_grant("other", owner="bo")
    agent = connect(plane.url, admin.create_grant("team", owner="ana", budget=100).key)
    assert agent.whoami() == api.Identity(name="team", role="agent")
    child = agent.create_grant("helper.1+x@y", budget=10, expires="10m")
    assert (child.name, child.owner, child.delegated) == ("team/helper.1+x@y", "ana", True)
    assert names(agent.grants()) == ["team", child.name]
    with pytest.raises(api.Refused):
        agent.create_grant("greedy", budget=101)
    with pytest.raises(api.Forbidden):
        agent.pause_all()
    agent.complete(child.name)
    assert admin.grant(child.name).state == "completed"


def test_a_grant_is_changed_through_its_whole_life(admin, connect, plane):
    old_key = admin.create_grant("a", owner="ana", budget=10, review="1d").key
    admin.create_grant("kept", parent="a")
    admin.top_up("a", 5)
    assert admin.grant("a").budget == 15
    admin.set_budget("a", 0)
    assert admin.grant("a").budget == 0
    admin.set_budget("a", "unlimited")
    assert admin.grant("a").budget is None

    moment = datetime(2999, 1, 2, 3, tzinfo=timezone(timedelta(hours=2)))
    admin.extend("a", moment)
    admin.renew("a", date(2998, 1, 1))
    grant = admin.grant("a")
    assert (grant.expires_at, grant.review_at.year) == (moment, 2998)
    admin.extend("a", "never")
    admin.transfer("a", "bo")
    assert (admin.grant("a").expires_at, admin.grant("a/kept").owner) == (None, "bo")

    assert connect(plane.url, admin.rotate("a").key).whoami().name == "a"
    with pytest.raises(api.Unauthenticated):
        connect(plane.url, old_key).whoami()

    admin.revoke("a")
    admin.archive("a")
    assert names(admin.grants()) == []
    assert names(admin.grants(state="archived")) == ["a", "a/kept"]
    admin.erase("a")
    assert admin.grant(f"id:{grant.id}").state == "erased"


def test_release_ends_the_quarantine_of_a_restore(admin, plane, connect, tmp_path):
    for name, owner in [("a", "ana"), ("a/child", "ana"), ("b", "bo")]:
        admin.create_grant(name, owner=owner)
    backup = tmp_path / "backup"
    environment = {"HALTGATE_URL": plane.url, "HALTGATE_TOKEN": plane.admin_token}
    subprocess.run([HALTGATE, "backup", backup], env=environment, check=True)
    plane.kill()
    subprocess.run([HALTGATE, "restore", backup, "--data", plane.folder], check=True)
    plane.start()
    admin = connect(plane.url, (plane.folder / "admin.token").read_text())
    admin.release("a", tree=True)
    assert names(admin.grants(state="quarantined")) == ["b"]
    admin.release_matching(owner="bo")
    assert names(admin.grants(state="quarantined")) == []


def test_a_listing_follows_its_pages_and_every_filter(admin):
    for number in range(5):
        labels = {"odd": str(number % 2), "big&": str(number > 1), "a": "b=c"}
        admin.create_grant(f"g{number}", owner="a&b=c #d", labels=labels)
    admin.create_grant("z", owner="a")
    assert names(admin.grants(owner="a&b=c #d", page_size=2)) == [f"g{n}" for n in range(5)]
    assert names(admin.grants(labels={"odd": "0", "big&": "True"}, page_size=1)) == ["g2", "g4"]
    assert len(names(admin.grants(labels={"a": "b=c"}))) == 5
    assert names(admin.grants(under="g3")) == ["g3"]


def test_a_selection_is_previewed_and_guarded_by_its_version(admin):
    for name, owner in [("a", "ana"), ("b", "ana"), ("c", "bo")]:
        admin.create_grant(name, owner=owner, labels={"run": "1"})
    preview = admin.preview("revoke", owner="ana", labels={"run": "1"})
    assert preview.grants == ("a", "b")
    assert admin.pause_matching(labels={"run": "1"}).grants_affected == 3
    with pytest.raises(api.VersionMismatch):
        admin.revoke_matching(owner="ana", if_version=preview.version)
    admin.resume_matching(owner="bo")
    admin.revoke_matching(owner="ana")
    assert [grant.state for grant in admin.grants()] == ["revoked", "revoked", "active"]


def test_the_audit_trail_is_filtered_followed_and_verified(admin):
    admin.create_grant("a", owner="ana")
    pause = admin.pause("a", reason="why")
    (entry,) = admin.audit(grant="a", kind="paused", since="1h 30m")
    assert (entry.revision, entry.reason, entry.events[0]["name"]) == (pause.id, "why", "a")
    assert list(admin.audit(until=timedelta(hours=1))) == []
    assert list(admin.audit(since="2999-01-01")) == []

    followed = admin.audit(after=pause.id - 1, follow=True)
    assert next(followed) == entry
    revoke = admin.revoke("a")
    assert next(followed).revision == revoke.id
    verification = admin.verify_audit()
    assert verification
    assert verification.hash == list(admin.audit(usage=True))[-1].hash


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../fleet", "a/pause?", "a#", "a/../a", "%61", "a\r\nX: y", "\ud800"]
)
def test_a_name_cannot_steer_a_request_to_another_route(plane, name):
    admin = haltgate.Client(plane.url, plane.admin_token)
    admin.create_grant("a", owner="ana")
    with pytest.raises((api.NotFound, api.Invalid)):
        admin.pause(name)
    assert admin.grant("a").state == "active"


def test_bad_arguments_are_refused_and_change_nothing(admin):
    created = admin.create_grant("a", owner="ana", budget=5)
    for error, attempt in [
        (api.Conflict, lambda: admin.create_grant("a", owner="ana")),
        (api.Invalid, lambda: admin.create_grant("b", owner="ana", models="name")),
        (api.Invalid, lambda: admin.create_grant("b", owner="\ud800")),
        (api.Invalid, lambda: admin.extend("a", datetime(2999, 1, 1))),
        (api.Invalid, lambda: admin.extend("a", timedelta(hours=-1))),
        (api.Invalid, lambda: admin.set_budget("a", None)),
        (api.Invalid, lambda: admin.top_up("a", -1)),
        (api.Invalid, lambda: admin.revoke("a", wait="soon")),
        (api.Invalid, lambda: admin.revoke("a", wait=float("nan"))),
        (api.Invalid, lambda: admin.revoke("a", idempotency_key="")),
        (api.Invalid, lambda: admin.revoke(created.key)),
        (api.Invalid, lambda: admin.revoke_matching()),
        (api.Invalid, lambda: admin.audit(follow=True, until="1h")),
        (api.NotFound, lambda: admin.revoke_matching(owner="nobody")),
        (api.LimitExceeded, lambda: admin.revoke("a", reason="x" * 2000)),
        (api.LimitExceeded, lambda: admin.revoke("a", reason="x" * 10_000_000)),
        (api.LimitExceeded, lambda: admin.revoke("a" * 100_000)),
        (api.VersionMismatch, lambda: admin.revoke("a", if_version=0)),
        (TypeError, lambda: admin.revoke_matching(owner="ana", dry_run=True)),
    ]:
        with pytest.raises(error) as raised:
            attempt()
        assert created.key not in repr(raised.value)
    assert [(grant.name, grant.version) for grant in admin.grants()] == [("a", created.version)]


def test_a_stop_that_a_gate_has_not_confirmed_raises(connect, tmp_path):
    plane = Plane(tmp_path / "data", lease_s=60)
    admin = connect(plane.url, plane.admin_token)
    script = "import haltgate; g = haltgate.Gate.connect(timeout=60); print(flush=True); input()"
    engine = subprocess.Popen(
        [sys.executable, "-c", script],
        env={**os.environ, **plane.gate_env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        assert engine.stdout.readline()
        engine.send_signal(signal.SIGSTOP)
        os.waitpid(engine.pid, os.WUNTRACED)
        with pytest.raises(api.Incomplete) as creation:
            admin.create_grant("a", owner="ana", wait=0)
        assert creation.value.result.key not in repr(creation.value)
        assert connect(plane.url, creation.value.result.key).whoami().name == "a"

        with pytest.raises(api.Incomplete) as raised:
            admin.revoke("a", wait="10ms")
        stop = pickle.loads(pickle.dumps(raised.value))
        assert [gate.outcome for gate in stop.result.gates] == ["pending"]
        assert not stop.result
        assert not admin.receipt(stop.receipt_id)

        engine.send_signal(signal.SIGCONT)
        assert admin.revoke("a", idempotency_key=stop.idempotency_key).id == stop.receipt_id
    finally:
        engine.kill()
        engine.communicate()
        plane.kill()


def test_a_repeat_under_one_idempotency_key_gets_the_first_answer(admin):
    options = {"owner": "ana", "expires": timedelta(hours=1), "idempotency_key": "k"}
    first = admin.create_grant("a", labels={"x": "1", "y": "2"}, **options)
    assert admin.create_grant("a", labels={"y": "2", "x": "1"}, **options).key == first.key


def test_no_repr_or_pickle_holds_a_secret(plane):
    admin = haltgate.Client(plane.url, plane.admin_token)
    created, rotated = admin.create_grant("a", owner="ana"), admin.rotate("a")
    shown = repr([admin, vars(admin), created, rotated])
    assert not any(secret in shown for secret in (plane.admin_token, created.key, rotated.key))
    with pytest.raises(TypeError):
        pickle.dumps(admin)


def test_settings_come_from_the_environment(connect, plane, monkeypatch):
    monkeypatch.setenv("HALTGATE_URL", f"{plane.url}/")
    monkeypatch.setenv("HALTGATE_TOKEN", "")
    with pytest.raises(api.ConfigError, match="no token"):
        connect()
    monkeypatch.setenv("HALTGATE_TOKEN_FILE", str(plane.folder / "admin.token"))
    assert connect().whoami().role == "admin"
    with pytest.raises(api.ConfigError, match="empty"):
        connect(None, "")
    monkeypatch.setenv("HALTGATE_TOKEN", plane.gate_token)
    assert connect().whoami().role == "gate"


def test_threads_and_tasks_share_a_client(plane):
    admin = haltgate.Client(plane.url, plane.admin_token)
    shared = haltgate.AsyncClient(plane.url, plane.admin_token)
    wanted = [f"g{number}" for number in range(8)]

    async def show_all():
        return await asyncio.gather(*map(shared.grant, wanted))

    with ThreadPoolExecutor(8) as pool:
        assert names(pool.map(lambda name: admin.create_grant(name, owner="a"), wanted)) == wanted
    assert names(asyncio.run(show_all())) == names(asyncio.run(show_all())) == wanted


def issue_certificate(folder, name, *options):
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", f"/CN={name}"]
    files = ["-out", f"{name}.pem", "-keyout", f"{name}.key"]
    subprocess.run([*command, *files, *options], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def tls_url(tmp_path):
    issue_certificate(tmp_path, "ca")
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    for name in ("server", "client"):
        issue_certificate(tmp_path, name, "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    address = f"127.0.0.1:{free_port()}"
    tls = ["--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca", "ca.pem"]
    command = [HALTGATE.resolve(), "serve", "--data", "data", "--listen", address, *tls]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        assert b"listening on" in server.stdout.readline()
        yield f"https://{address}"
        server.kill()


def test_mutual_tls_uses_the_files_in_the_environment(connect, tls_url, tmp_path, monkeypatch):
    monkeypatch.setenv("HALTGATE_TOKEN_FILE", str(tmp_path / "data" / "admin.token"))
    with pytest.raises(api.Unreachable, match="HALTGATE_CA_FILE"):
        connect(tls_url).pause_all()
    monkeypatch.setenv("HALTGATE_CA_FILE", str(tmp_path / "ca.pem"))
    with pytest.raises(api.Unreachable, match="HALTGATE_CERT_FILE"):
        connect(tls_url).whoami()
    monkeypatch.setenv("HALTGATE_CERT_FILE", str(tmp_path / "client.pem"))
    with pytest.raises(api.ConfigError, match="needs both"):
        connect(tls_url)
    monkeypatch.setenv("HALTGATE_KEY_FILE", str(tmp_path / "server.key"))
    with pytest.raises(api.ConfigError, match="HALTGATE_KEY_FILE"):
        connect(tls_url)
    monkeypatch.setenv("HALTGATE_KEY_FILE", str(tmp_path / "client.key"))
    assert connect(tls_url).pause_all()
