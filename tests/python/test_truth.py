"""Nothing but an Allow or an approval passes an `if`."""

import asyncio
import inspect

import anyio
import pytest

import haltgate


def test_a_permit_has_no_truth_value(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key)
    grant.act("revoke")
    for stopped in (permit, gate.attach(permit.ticket())):
        with pytest.raises(TypeError, match=r"permit\.check\(\)"):
            bool(stopped)


async def test_an_action_that_was_only_asked_for_has_no_truth_value(plane):
    key = plane.grant().key
    for action in (
        haltgate.Client(plane.url, key).request_action("deploy", {}),
        await haltgate.AsyncClient(plane.url, key).request_action("deploy", {}),
    ):
        with pytest.raises(TypeError, match=r"claim\(\)"):
            bool(action)


async def test_a_call_that_was_not_awaited_has_no_truth_value(plane, gate):
    grant = plane.grant()
    permit, agent = gate.admit(grant.key), haltgate.AsyncClient(plane.url, grant.key)
    admin = haltgate.AsyncClient(plane.url, plane.admin_token)
    action = await agent.request_action("deploy", {})
    for call in (
        permit.wait_async(),
        permit.ended(),
        agent.request_action("deploy", {}),
        action.wait(),
        action.claim(),
        admin.approval(action.id),
        admin.revoke(grant.name),
        admin.verify_audit(),
    ):
        with pytest.raises(TypeError, match="await"):
            bool(call)
        call.close()


def test_frameworks_still_take_those_calls_for_coroutines(plane):
    grant, admin = plane.grant(), haltgate.AsyncClient(plane.url, plane.admin_token)
    assert inspect.iscoroutinefunction(admin.revoke)
    assert next(iter(inspect.signature(admin.revoke).parameters)) == "name"
    assert asyncio.run(admin.verify_audit())

    async def in_tasks():
        async with anyio.create_task_group() as group:
            group.start_soon(admin.pause, grant.name)
        return await asyncio.create_task(admin.grant(grant.name))

    assert asyncio.run(in_tasks()).state == "paused"
