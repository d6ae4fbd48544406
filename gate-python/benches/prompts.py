"""How long a budgeted agent's prompts wait for a control plane that is 50 ms away."""

import asyncio
import tempfile
import time

from harness import Plane

import haltgate

ROUND_TRIP_S = 0.05
PERIOD_S = 1.5
#: A conversation, which grows by an answer and a tool's result at each turn.
PROMPTS = [4000 + 300 * turn + 150 * (turn % 3 == 2) for turn in range(20)]
OUTPUT_TOKENS = 40
TOKEN_S = 0.005


async def carry_late(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    while data := await reader.read(1 << 16):
        loop.call_later(ROUND_TRIP_S / 2, writer.write, data)
    loop.call_later(ROUND_TRIP_S, writer.close)


async def spend(permit: haltgate.Permit, tokens: int) -> float:
    """Returns the seconds that it had to wait."""
    start, waited = time.perf_counter(), 0.0
    while not (verdict := permit.spend(tokens)):
        if verdict.reason != "refilling":
            raise SystemExit(f"the agent was refused as {verdict.reason}")
        await permit.wait_async()
        waited = time.perf_counter() - start
    return waited


async def measure(plane: Plane) -> None:
    async def link(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_plane, to_plane = await asyncio.open_connection(*plane.address.split(":"))
        await asyncio.gather(carry_late(reader, to_plane), carry_late(from_plane, writer))

    grant = plane.grant(budget=10**7)
    proxy = await asyncio.start_server(link, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    gate = await asyncio.to_thread(haltgate.Gate.connect, url, plane.gate_token)
    waits, start = [], time.perf_counter()
    for turn, prompt in enumerate(PROMPTS):
        await asyncio.sleep(start + turn * PERIOD_S - time.perf_counter())
        with gate.admit(grant.key) as permit:
            waits.append(await spend(permit, prompt))
            for _ in range(OUTPUT_TOKENS):
                await asyncio.sleep(TOKEN_S)
                waits[-1] += await spend(permit, 1)
    await asyncio.sleep(PERIOD_S / 2)
    lent = (await asyncio.to_thread(grant.show))["lent"]
    await asyncio.to_thread(gate.close)
    await asyncio.sleep(2 * ROUND_TRIP_S)

    later = sum(wait > 0 for wait in waits[2:])
    print(f"the first two calls waited {waits[0] * 1e3:.0f} and {waits[1] * 1e3:.0f} ms")
    print(f"{later} of the next {len(waits) - 2} waited; none: {'MISSED' if later else 'met'}")
    print(f"between calls the gate held {lent} tokens, {lent / PROMPTS[-1]:.2f}x the last prompt")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Plane(f"{folder}/data", lease_s=0.5) as plane:
        asyncio.run(measure(plane))


if __name__ == "__main__":
    main()
