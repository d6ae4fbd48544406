"""Tokens a second from the real `vllm serve`, gated and ungated, in runs that alternate.

Both servers stay up, and only one has work at a time. Each round runs ungated, gated, gated and
ungated, so that a steady drift cancels.
"""

import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Plane
from vllm_server import ENGINE, MIDDLEWARE, SCHEDULER, Server

ROUNDS = 12
TOKENS = 32
STREAMS = int(str(ENGINE["max_num_seqs"]))


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        plane = stack.enter_context(Plane(f"{folder}/data"))
        keys = [plane.grant(budget=10**9).key for _ in range(STREAMS)]
        stock = stack.enter_context(Server(f"{folder}/stock", {}))
        flags = [*MIDDLEWARE, *SCHEDULER]
        gated = stack.enter_context(Server(f"{folder}/gated", plane.gate_env, *flags))
        for server in (stock, gated):
            if not server.comes_up():
                raise SystemExit(server.log.read_text())
            throughput(server, keys)
        order = (stock, gated, gated, stock)
        rounds = [[throughput(server, keys) for server in order] for _ in range(ROUNDS)]

    changes = [100 * ((b + c) / (a + d) - 1) for a, b, c, d in rounds]
    change, noise = statistics.mean(changes), 2 * statistics.stdev(changes) / ROUNDS**0.5
    outcome = "met" if change >= -max(1, noise) else "MISSED"
    print(f"ungated {statistics.mean(a + d for a, _, _, d in rounds) / 2:.1f} tokens/s")
    print(f"gated   {statistics.mean(b + c for _, b, c, _ in rounds) / 2:.1f} tokens/s")
    print(f"{change:+.1f}% ± {noise:.1f}% (two standard errors); within 1% or the noise: {outcome}")


def throughput(server: Server, keys: list[str]) -> float:
    body = {"model": "m", "prompt": "Once upon a time", "max_tokens": TOKENS, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    def stream(key: str) -> None:
        text = server.request("POST", "/v1/completions", key, json=body).text
        if f'"completion_tokens":{TOKENS}' not in text:
            raise SystemExit(f"a stream ended early: {text[-300:]}")

    start = time.perf_counter()
    with ThreadPoolExecutor(len(keys)) as pool:
        list(pool.map(stream, keys))
    return len(keys) * TOKENS / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
