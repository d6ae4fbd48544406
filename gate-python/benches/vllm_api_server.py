"""vLLM's real API server at saturation, gated and ungated, under an engine that computes nothing.

At a GPU's token rate that process is the bottleneck, so its events for each second of its own CPU
are what the server can deliver. In each round both run at once, so that
the machine's changes of speed fall on both.
"""

import asyncio
import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Plane
from streaming_load import count_events, cpu_seconds
from vllm_made_up import flags_for
from vllm_server import MIDDLEWARE, SCHEDULER, Server

ROUNDS = 16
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
        with ThreadPoolExecutor(2) as pool:
            rounds = [list(pool.map(load, (stock, gated), [keys] * 2)) for _ in range(ROUNDS + 1)][
                1:
            ]

    shares = [100 * gated / stock for stock, gated in rounds]
    share, noise = statistics.median(shares), 2 * statistics.stdev(shares) / ROUNDS**0.5
    ungated = statistics.median(stock for stock, _ in rounds)
    print(f"ungated {ungated:.0f} events/s of the API server's CPU")
    outcome = f"at least {LEAST_PERCENT}%: {'met' if share >= LEAST_PERCENT else 'MISSED'}"
    print(f"gated   {share:.1f}% of that ± {noise:.1f}% (two standard errors); {outcome}")


def load(server: Server, keys: list[str]) -> float:
    """Events for each second of CPU."""
    port, body = int(server.url.rpartition(":")[2]), {"prompt": "Once", "max_tokens": TOKENS}
    before = cpu_seconds([server.process.pid])
    events = asyncio.run(count_events(port, keys, "/v1/completions", body))
    return events / (cpu_seconds([server.process.pid]) - before)


if __name__ == "__main__":
    main()
