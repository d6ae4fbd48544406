"""The asyncio waits."""

import asyncio
import os
import selectors

from harness import TIMEOUT_S

import haltgate


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def test_each_waiter_wakes_for_its_own_grant(plane, gate):
    grants = [plane.grant(), plane.grant()]
    permits = [gate.admit(grant.key) for grant in grants]
    stops = [await started(permit.ended()) for permit in permits]
    for grant in grants:
        grant.act("pause")
    assert (await permits[0].wait_async(0.01)).reason == "paused"
    waits = [await started(permit.wait_async()) for permit in permits]

    grants[0].act("resume")
    assert await waits[0]
    assert not any(task.done() for task in [waits[1], *stops])
    grants[1].act("revoke")
    assert [(await task).reason for task in (waits[1], stops[1])] == ["revoked"] * 2
    gate.close()
    assert (await stops[0]).reason == "closed"


async def test_a_wait_covers_the_refill(plane, gate):
    permit = gate.admit(plane.grant(budget=100_000).key)
    assert permit.spend(90_000).reason == "refilling"
    assert await permit.wait_async()
    assert permit.spend(90_000)
    assert permit.spend(90_000).reason == "refilling"
    assert (await permit.wait_async()).reason == "exhausted"


async def test_ended_sits_out_the_grace_and_no_longer(plane):
    key = plane.grant().key
    long_grace, short_grace = (
        haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S, outage_grace=grace).admit(key)
        for grace in (TIMEOUT_S * 2, 0.2)
    )
    surviving = await started(long_grace.ended())
    plane.kill()
    assert (await short_grace.ended()).reason == "stale"
    assert short_grace.grace_remaining == 0
    plane.start()
    assert await long_grace.wait_async()
    assert not surviving.done()
    long_grace.close()
    assert (await surviving).reason == "closed"


async def test_cancelled_waits_leave_no_descriptor_behind(plane, gate):
    permit = gate.admit(plane.grant().key)
    before = len(os.listdir("/proc/self/fd"))
    tasks = [await started(permit.ended()) for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) <= before + 2
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    del task, tasks
    await asyncio.sleep(0)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_waiting_loop_sleeps_without_a_timer(plane, gate):
    grant = plane.grant()
    permit = gate.admit(grant.key)
    grant.act("pause")
    sleeps = []

    class Watched(selectors.DefaultSelector):
        def select(self, timeout=None):
            if timeout != 0:
                sleeps.append(timeout)
                grant.act("resume")
            return super().select(timeout)

    loop = asyncio.SelectorEventLoop(Watched())
    assert loop.run_until_complete(permit.wait_async())
    loop.close()
    assert set(sleeps) == {None}
