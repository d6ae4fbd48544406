"""vLLM's real API server at saturation, gated and ungated, under an engine that computes nothing.

At a GPU's token rate that process is the bottleneck, so its events for each second of its own CPU
are what the server can deliver. Each round runs ungated, gated, gated and ungated.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from harness import Plane
from streaming_load import count_events, cpu_seconds
from vllm_made_up import flags_for
from vllm_server import MIDDLEWARE, SCHEDULER, Server

ROUNDS = 10
STREAMS = 256
TOKENS = 200
LEAST_PERCENT = 98


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = stack.enter_context(Plane(folder / "data"))
        keys = [plane.grant().key for _ in range(STREAMS)]
        flags = flags_for(STREAMS)
        stock = stack.enter_context(Server(folder / "stock", {}, *flags))
        flags += [*MIDDLEWARE, *SCHEDULER]
        gated = stack.enter_context(Server(folder / "gated", plane.gate_env, *flags))
        for server in (stock, gated):
            if not server.comes_up():
                raise SystemExit(server.log.read_text())
        busy = min(load(server, keys)[1] for server in (stock, gated))
        order = (stock, gated, gated, stock)
        rounds = [[load(server, keys)[0] for server in order] for _ in range(ROUNDS)]

    shares = [100 * (b + c) / (a + d) for a, b, c, d in rounds]
    share, noise = statistics.median(shares), 2 * statistics.stdev(shares) / ROUNDS**0.5
    ungated = statistics.median(a + d for a, _, _, d in rounds) / 2
    print(f"ungated {ungated:.0f} events/s of the API server's CPU, which was {busy:.0%} busy")
    outcome = f"at least {LEAST_PERCENT}%: {'met' if share >= LEAST_PERCENT else 'MISSED'}"
    print(f"gated   {share:.1f}% of that ± {noise:.1f}% (two standard errors); {outcome}")


def load(server: Server, keys: list[str]) -> tuple[float, float]:
    """Events for each second of CPU, and the share of the time that it was busy."""
    port, body = int(server.url.rpartition(":")[2]), {"prompt": "Once", "max_tokens": TOKENS}
    start, before = time.perf_counter(), cpu_seconds([server.process.pid])
    events = asyncio.run(count_events(port, keys, "/v1/completions", body))
    used = cpu_seconds([server.process.pid]) - before
    return events / used, used / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
