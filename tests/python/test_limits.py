"""Limits, check-ins and usage, through the Python client."""

import asyncio
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from harness import TIMEOUT_S, until

import haltgate

ORCHESTRATOR = """
import sys, haltgate
client = haltgate.Client(*sys.argv[1:])
with client.checking_in():
    print(client.create_grant("helper").key, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def admin(plane):
    with haltgate.Client(plane.url, plane.admin_token) as admin:
        yield admin


def until_checked_in(grant, times):
    seen = set()
    until(lambda: seen.add(grant.show()["checked_in_at"]) or len(seen) > times, "check-ins")


def test_limits_are_set_edited_and_removed(admin):
    admin.create_grant(
        "a", owner="ada", budget=9, per=timedelta(hours=6), rate="60k/min", check_in="1h"
    )
    admin.edit("a", burst=500, check_in="none", warn_at=50)
    admin.edit("a", rate="30k/min")
    grant = admin.grant("a")
    limits = (grant.per, grant.rate, grant.burst, grant.check_in, grant.warn_at)
    assert limits == ("6h", "30000/min", 500, None, 50)
    admin.edit("a", budget="unlimited")
    assert (admin.grant("a").budget, admin.grant("a").resets_at) == (None, None)


def test_killing_an_orchestrator_holds_its_sub_agents_within_its_interval_and_a_lease(plane, gate):
    lead, interval_s = plane.grant(), 3
    command = [sys.executable, "-c", ORCHESTRATOR, plane.url, lead.key]
    lead.act("edit", check_in=f"{interval_s}s")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as orchestrator:
        permit = gate.admit(orchestrator.stdout.readline().decode().strip(), model="m")
        until_checked_in(lead, times=interval_s + 1)
        assert permit.check()
        orchestrator.kill()
    deadline = time.monotonic() + interval_s + plane.lease_s

    def is_held():
        began, verdict = time.monotonic(), permit.check()
        assert began < deadline or not verdict
        return verdict.reason == "unattended"

    until(is_held, "the hold")
    assert haltgate.Client(plane.url, lead.key).check_in().was_unattended
    assert permit.wait(TIMEOUT_S)


async def test_checking_in_outlasts_a_restart_and_ends_with_its_block(plane):
    lead = plane.grant(check_in="1s")
    async with haltgate.AsyncClient(plane.url, lead.key) as client:
        async with client.checking_in() as first:
            assert (first.name, first.interval_ms) == (lead.name, 1000)
            plane.kill()
            await asyncio.to_thread(plane.start)
            await asyncio.to_thread(until_checked_in, lead, times=2)
        await asyncio.to_thread(until, lambda: lead.show()["state"] == "unattended", "the hold")


def test_a_paused_models_receipt_names_its_request_and_usage_counts_it(plane, gate, admin):
    grant = plane.grant()
    with gate.admit(grant.key, model="m") as permit:
        permit.set_request_id("request-1")
        assert permit.spend(7)
        (cut,) = admin.pause_model("m").requests
        assert (cut.grant, cut.model, cut.request_id) == (grant.name, "m", "request-1")
        assert (permit.check().reason, admin.fleet().paused_models) == ("paused", ("m",))
        admin.resume_model("m")
        assert permit.check()
    (row,) = until(lambda: admin.usage(timedelta(days=1), by="model").rows, "the usage")
    assert (row.key, row.tokens) == ("m", 7)


def test_no_model_does_not_mean_the_whole_fleet(admin):
    with pytest.raises(haltgate.client.ClientError, match="model"):
        admin.pause_model(None)
    assert not admin.fleet().paused
