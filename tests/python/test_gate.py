"""The native surface, against a real control plane."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import TIMEOUT_S, free_port, until

import haltgate


def spend(permit, tokens):
    while (verdict := permit.spend(tokens)).held:
        permit.wait(TIMEOUT_S)
    return verdict


def run(plane, script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    env = os.environ | plane.gate_env
    return subprocess.run(command, env=env, check=True, timeout=TIMEOUT_S, capture_output=True)


def test_only_allow_is_true(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key, model="m")
    seen = [permit.check()]
    for action in ("pause", "revoke"):
        grant.act(action)
        seen.append(permit.check())
    assert [(bool(each), each.held, each.final, each.reason) for each in seen] == [
        (True, False, False, None),
        (False, True, False, "paused"),
        (False, False, True, "revoked"),
    ]


def test_a_refused_admission_says_why_and_whether_to_retry(plane, gate):
    scoped, paused = plane.grant(models=["m"]), plane.grant()
    paused.act("pause")
    assert gate.admit(scoped.key.encode(), "m").covers("m")
    for key, model, reason, retryable in [
        ("hg_nonsense", "m", "unknown_key", False),
        ("", "m", "unknown_key", False),
        (scoped.key, "other", "out_of_scope", False),
        (scoped.key, None, "out_of_scope", False),
        (paused.key, "m", "paused", True),
    ]:
        with pytest.raises(haltgate.Denied) as raised:
            gate.admit(key, model)
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (copy.reason, copy.retryable) == (reason, retryable)


def test_bad_arguments_raise_and_charge_nothing(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key)
    for error, call in [
        (TypeError, lambda: gate.admit(None)),
        (ValueError, lambda: gate.attach(grant.key)),
        (OverflowError, lambda: permit.spend(-1)),
        (TypeError, lambda: permit.spend(1.5)),
        (ValueError, lambda: permit.wait(float("nan"))),
        (ValueError, lambda: permit.wait_async(-1)),
        (TypeError, haltgate.Verdict),
        (TypeError, haltgate.Permit),
    ]:
        with pytest.raises(error) as raised:
            call()
        assert grant.key not in str(raised.value)
    assert permit.spend(3)
    gate.close()
    assert grant.spent() == 3


def test_connecting_fails_with_the_cause(plane, monkeypatch):
    with pytest.raises(haltgate.ConnectError, match="refused the token") as raised:
        haltgate.Gate.connect(plane.url, plane.admin_token, timeout=TIMEOUT_S)
    assert plane.admin_token not in str(raised.value)
    with pytest.raises(haltgate.ConnectError, match="no lease"):
        haltgate.Gate.connect(f"http://127.0.0.1:{free_port()}", "token", timeout=0.1)
    monkeypatch.setenv("HALTGATE_OUTAGE_GRACE", "soon")
    with pytest.raises(haltgate.ConnectError, match="HALTGATE_OUTAGE_GRACE"):
        haltgate.Gate.connect(plane.url, plane.gate_token)


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("90s", 90)])
def test_settings_come_from_the_environment(plane, monkeypatch, text, seconds):
    monkeypatch.delenv("HALTGATE_TOKEN", raising=False)
    monkeypatch.setenv("HALTGATE_TOKEN_FILE", str(plane.folder / "gate.token"))
    monkeypatch.setenv("HALTGATE_OUTAGE_GRACE", text)
    with haltgate.Gate.connect(plane.url, timeout=TIMEOUT_S) as gate:
        permit = gate.admit(plane.grant().key)
        assert permit.grace_remaining is None
        plane.kill()
        until(lambda: permit.check().reason == "stale", "the lease to end")
        assert seconds - TIMEOUT_S <= permit.grace_remaining <= seconds
        assert (permit.check().held, permit.check().final) == (False, False)


def test_a_final_verdict_ends_a_request_and_a_hold_does_not(plane, gate):
    grants = {name: plane.grant() for name in ("running", "paused", "revoked")}
    batch = gate.batch()
    for name, grant in grants.items():
        batch[name] = gate.admit(grant.key)
    grants["paused"].act("pause")
    grants["revoked"].act("revoke")
    assert [batch[name].must_end(batch[name].check()) for name in grants] == [False, False, True]
    endings = {name: batch[name].must_end(verdict) for name, verdict in batch.spend().items()}
    assert endings == {"paused": False, "revoked": True}
    with pytest.raises(TypeError):
        batch["running"].must_end("stale")


@pytest.mark.parametrize(("grace", "must_end"), [(0, True), (3600, False)])
def test_an_outage_ends_a_request_only_past_its_grace(plane, grace, must_end):
    with haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S, outage_grace=grace) as gate:
        permit = gate.admit(plane.grant().key)
        plane.kill()
        until(lambda: permit.check().reason == "stale", "the lease to end")
        assert permit.must_end(permit.check()) is must_end


def test_a_ticket_carries_the_grant_to_another_gate(plane, gate):
    grant = plane.grant(models=["m"])
    ticket = gate.admit_ignoring_scope(grant.key).ticket()
    with haltgate.Gate.connect(plane.url, plane.gate_token, timeout=TIMEOUT_S) as other:
        attached = other.attach(ticket, "m")
        assert attached.wait(TIMEOUT_S)
        assert other.attach(ticket, "other").wait(TIMEOUT_S).reason == "out_of_scope"
        grant.act("revoke")
        assert attached.check().reason == "revoked"


def test_a_permits_tree_is_the_id_of_its_root(plane, gate):
    root, stranger = plane.grant(), plane.grant()
    permit = gate.admit(plane.grant(parent=root.name).key)
    assert permit.tree == gate.attach(permit.ticket()).tree == int(root.show()["id"], 16)
    assert gate.admit(stranger.key).tree != permit.tree


def test_handles_neither_pickle_nor_show_a_secret(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key)
    for handle in (gate, permit, permit.check(), gate.batch(), gate.status(), gate.wakeups()):
        assert grant.key not in repr(handle)
        assert plane.gate_token not in repr(handle)
        for protocol in (0, pickle.HIGHEST_PROTOCOL):
            with pytest.raises(TypeError):
                pickle.dumps(handle, protocol)


def test_leaving_a_block_closes_the_permit_and_then_the_gate(plane):
    key = plane.grant().key
    with haltgate.Gate.connect(plane.url, plane.gate_token, timeout=TIMEOUT_S) as gate:
        with gate.admit(key) as first:
            second = gate.admit(key)
        assert (first.check().reason, second.check().reason) == ("closed", None)
    assert second.check().reason == "closed"


def test_a_permit_keeps_its_gate_open(plane):
    grant = plane.grant()
    permit = haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S).admit(grant.key)
    gc.collect()
    assert permit.spend(2)
    del permit
    assert (grant.spent(), plane.call("gates")["gates"]) == (2, [])


def test_a_process_that_exits_without_closing_strands_no_tokens(plane):
    grant = plane.grant(budget=5000)
    script = """
import haltgate, sys, threading
permit = haltgate.Gate.connect(timeout=60).admit(sys.argv[1])
threading.Thread(target=lambda kept=permit: threading.Event().wait(), daemon=True).start()
while not permit.spend(7):
    permit.wait()
"""
    run(plane, script, grant.key)
    assert (grant.spent(), grant.show()["remaining"]) == (7, 4993)


def test_a_wait_lets_other_threads_run_and_ends_at_the_resume(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key)
    grant.act("pause")
    assert permit.wait(0.01).reason == "paused"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(permit.wait)
        grant.act("resume")
        assert waiting.result(TIMEOUT_S)


def test_a_signal_interrupts_a_wait(plane, gate, request):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    grant = plane.grant()
    permit = gate.admit(grant.key)
    grant.act("pause")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        permit.wait()


def test_64_streams_on_three_gates_share_a_budget_exactly(plane):
    grant = plane.grant(budget=1000)
    gates = [haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S) for _ in range(3)]

    def stream(index):
        with gates[index % 3].admit(grant.key) as permit:
            tokens = 0
            while verdict := spend(permit, 1):
                tokens += 1
            assert verdict.reason == "exhausted"
            return tokens

    with ThreadPoolExecutor(64) as pool:
        assert sum(pool.map(stream, range(64))) == 1000


def test_importing_starts_no_thread_and_loads_no_engine(plane):
    script = """
import haltgate, haltgate.asgi, haltgate.vllm, os, sys
print(len(os.listdir("/proc/self/task")), sorted({"httpx", "torch", "vllm"} & set(sys.modules)))
"""
    assert run(plane, script).stdout == b"1 []\n"


def test_after_a_fork_the_inherited_gate_denies_and_a_new_one_works(plane):
    script = """
import asyncio, gc, haltgate, os, sys, threading
key = sys.argv[1]
gate = haltgate.Gate.connect(timeout=60)
permit, batch, wakeups = gate.admit(key), gate.batch(), gate.wakeups()
batch["a"] = permit

def churn():
    while True:
        gate.admit(key).close()
        permit.wait(0)
threading.Thread(target=churn, daemon=True).start()

for _ in range(20):
    if (child := os.fork()) == 0:
        verdicts = [permit.check(), permit.spend(1), permit.wait(), batch.check()["a"]]
        verdicts += [asyncio.run(permit.wait_async()), asyncio.run(permit.ended())]
        assert {verdict.reason for verdict in verdicts} == {"forked"}
        try:
            gate.admit(key)
            sys.exit("admitted")
        except haltgate.Denied as denied:
            assert denied.reason == "forked"
        wakeups.clear()
        del wakeups
        gate.close()
        assert haltgate.Gate.connect(timeout=60).admit(key).check()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
print(permit.wait(60).reason)
"""
    assert run(plane, script, plane.grant().key).stdout == b"None\n"


def test_the_stubs_match_the_native_module():
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "haltgate._native"], check=True)
