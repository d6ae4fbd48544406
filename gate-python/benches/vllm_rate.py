"""How near greedy streams on two real `vllm serve`s come to their team's rate."""

import contextlib
import tempfile
import time

from engine_server import Stream
from harness import Plane
from vllm_server import MIDDLEWARE, SCHEDULER, Server

RATE = 10
SECONDS = 60


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        plane = stack.enter_context(Plane(f"{folder}/data"))
        starts = (Server(f"{folder}/{n}", plane.gate_env, *MIDDLEWARE, *SCHEDULER) for n in "ab")
        servers = [stack.enter_context(server) for server in starts]
        for server in servers:
            if not server.comes_up():
                raise SystemExit(server.log.read_text())
        team = plane.grant(rate=f"{RATE}/s", burst=2 * RATE)
        streams = [Stream(server, plane.grant(parent=team.name)) for server in servers * 2]
        # The burst and the prompts go first.
        for stream in streams:
            stream.flowing(RATE)
        began, before = time.monotonic(), sum(len(stream.tokens) for stream in streams)
        time.sleep(SECONDS)
        received = sum(len(stream.tokens) for stream in streams) - before
        share = received / (time.monotonic() - began) / RATE
    print(f"{share:.1%} of the rate; within 5%: {'met' if abs(share - 1) <= 0.05 else 'MISSED'}")


if __name__ == "__main__":
    main()
