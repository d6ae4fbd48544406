"""What gating adds to a step of vLLM's real scheduler, with made-up model output.

Two stock schedulers and a gated one take their steps in turn. The second stock one shows the noise.
"""

import functools
import gc
import statistics
import tempfile
import time
from typing import Any

from harness import Plane
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm_loop import Loop

import haltgate
from haltgate._kit.stamps import Stamp
from haltgate.vllm._internals.engine_core import scheduler

RUNNING = 256
WARM_UP = 100
STEPS = 1500


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Plane(f"{folder}/data") as plane:
        keys = [plane.grant(budget=10**9).key for _ in range(RUNNING)]
        with haltgate.Gate.connect(plane.url, plane.gate_token) as gate:
            stamps = [Stamp(gate.admit(key).ticket()).encode() for key in keys]
            for stock in (Scheduler, AsyncScheduler):
                compare(stock, functools.partial(scheduler.gated, gate), stamps)


def compare(stock: Any, gated: Any, stamps: list[str]) -> None:
    blocks = RUNNING * (WARM_UP + STEPS) // 15
    loops = [Loop(each, stock is AsyncScheduler, RUNNING, blocks) for each in (stock, stock, gated)]
    for index, stamp in enumerate(stamps):
        for loop in loops:
            loop.add(f"request-{index}", stamp if loop is loops[-1] else None)
    gc.freeze()
    rounds = []
    for step in range(WARM_UP + STEPS):
        order = [(step + offset) % len(loops) for offset in range(len(loops))]
        times = {index: timed_step(loops[index]) for index in order}
        if step >= WARM_UP:
            rounds.append(times)
    if any(len(loop.scheduler.running) != RUNNING for loop in loops):
        raise SystemExit("some requests were not running, so the steps do not compare")
    floor = statistics.median(times[0] for times in rounds)
    noise, added = (
        statistics.median(times[index] / times[0] for times in rounds) - 1 for index in (1, 2)
    )
    print(
        f"{stock.__name__:15}{floor / 1e3:7.0f} us a step; gated {added:+.2%}; noise {noise:+.2%}"
    )


def timed_step(loop: Loop) -> int:
    """Nanoseconds in the scheduler alone."""
    began = time.perf_counter_ns()
    step = loop.scheduler.schedule()
    scheduled = time.perf_counter_ns()
    output = loop.run_model(step)
    executed = time.perf_counter_ns()
    replies = loop.scheduler.update_from_output(step, output)
    elapsed = time.perf_counter_ns() - executed + scheduled - began
    del replies
    return elapsed


if __name__ == "__main__":
    main()
    print("target: at most +2%")
