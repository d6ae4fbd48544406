"""Haltgate beside the gateways that a user would otherwise pick, in front of the same server.

Usage: python -m gateways LITELLM, where that is the proxy's program. nginx must be on the PATH.
The set-ups take turns, and what is added is the median of the rounds' own differences.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from streaming_load import count_events, cpu_seconds, events

from gateways.servers import Setup, all_setups

ROUNDS = 9
STREAMS = 32
TOKENS = 100
FIRST_TOKENS = 11
REVOKED_AFTER = 10
CHAT = "/v1/chat/completions"


def chat(tokens: int) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens}


async def to_first_token(setup: Setup) -> float:
    key, times = setup.new_key().secret, []
    for _ in range(FIRST_TOKENS):
        start = time.perf_counter()
        arrivals = [time.perf_counter() async for _ in events(setup.port, key, CHAT, chat(1))]
        times.append(arrivals[0] - start)
    return statistics.median(times)


async def cpu_per_token(setup: Setup) -> float:
    keys, before = [setup.new_key().secret] * STREAMS, cpu_seconds(setup.process_ids)
    if await count_events(setup.port, keys, CHAT, chat(TOKENS)) < STREAMS * TOKENS:
        raise SystemExit("a stream ended early")
    return (cpu_seconds(setup.process_ids) - before) / (STREAMS * TOKENS)


async def after_revocation(setup: Setup) -> int:
    """The revoke is made as a token arrives, so none is on its way."""
    key, received, before = setup.new_key(), 0, 0
    async for count in events(setup.port, key.secret, CHAT, chat(TOKENS)):
        received += count
        if received >= REVOKED_AFTER and not before:
            key.revoke()
            before = received
    # The event that ends a whole stream holds no token.
    return min(received, TOKENS) - before


async def compare(setups: dict[str, Setup]) -> None:
    for setup in setups.values():
        await cpu_per_token(setup)
    rounds = [
        {name: (await to_first_token(it), await cpu_per_token(it)) for name, it in setups.items()}
        for _ in range(ROUNDS)
    ]
    first, cpu = (statistics.median(each["ungated"][part] for each in rounds) for part in (0, 1))
    print(f"ungated: {first * 1e3:.2f} ms to the first token, {cpu * 1e6:.1f} µs of CPU a token")
    added_cpu = {}
    for name in list(setups)[1:]:
        first, added_cpu[name] = (
            statistics.median(each[name][part] - each["ungated"][part] for each in rounds)
            for part in (0, 1)
        )
        print(
            f"{name:9} adds {first * 1e3:6.2f} ms and {added_cpu[name] * 1e6:6.1f} µs, and after a "
            f"revocation delivers {await after_revocation(setups[name])} more"
        )
    for name, times in (("nginx", 1), ("LiteLLM", 100)):
        outcome = "met" if added_cpu["Haltgate"] * times < added_cpu[name] else "MISSED"
        print(f"added CPU under 1/{times} of {name}'s: {outcome}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, all_setups(Path(folder), sys.argv[1]) as started:
        asyncio.run(compare(started))
