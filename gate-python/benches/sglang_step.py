"""What gating adds to a step of SGLang's real scheduler, with 256 requests under 256 budgets.

Two processes would differ by more than the target. So one gated scheduler is timed, with made-up
logits, and so is each call into the gate's leader. The clock is the thread's own, since the other
processes share its cores. SGLang's environment runs this file too.
"""

import contextlib
import functools
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

RUNNING = 256
STEPS = 300
TARGET = 0.01


def main() -> None:
    from harness import Plane, until
    from sglang_server import Server

    with tempfile.TemporaryDirectory() as folder, Plane(f"{folder}/data", lease_s=10) as plane:
        times = Path(folder, "times")
        env = plane.gate_env | {"STEP_TIMES": str(times), "PYTHONPATH": str(Path(__file__).parent)}
        flags = [f"--max-running-requests={RUNNING}", "--max-total-tokens=2000000"]
        with Server(f"{folder}/log", env, *flags, is_tiny=True, module="sglang_step") as server:
            if not server.comes_up():
                raise SystemExit(server.log.read_text())
            body: dict[str, Any] = {"input_ids": [1, 2, 3], "stream": True}
            body["sampling_params"] = {"temperature": 0, "max_new_tokens": 7000, "ignore_eos": True}
            keys = [plane.grant(budget=10**9).key for _ in range(RUNNING)]
            limits = httpx.Limits(max_connections=RUNNING)
            with httpx.Client(base_url=server.url, timeout=900, limits=limits) as client:
                for key in keys:
                    headers = {"Authorization": f"Bearer {key}"}
                    threading.Thread(target=ask, args=(client, headers, body), daemon=True).start()
                until(times.exists, "the steps", 120)
        steps = [list(map(int, line.split())) for line in times.read_text().splitlines()]
    stock = statistics.median(whole - gate for whole, gate in steps)
    added = statistics.median(gate / (whole - gate) for whole, gate in steps)
    outcome = "met" if added <= TARGET else "MISSED"
    print(
        f"SGLang {stock / 1e3:.0f} us a step; gated {added:+.2%}; at most {TARGET:.0%}: {outcome}"
    )


def ask(client: httpx.Client, headers: dict[str, str], body: dict[str, Any]) -> None:
    with contextlib.suppress(httpx.HTTPError):
        client.post("/generate", headers=headers, json=body)


def run_timed_scheduler(*args: Any) -> None:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.models.llama import LlamaForCausalLM

    from haltgate.sglang._internals import leader, scheduler

    spent, steps = {"whole": 0, "gate": 0}, list[str]()

    def timed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time_ns()
            result = function(*args, **kwargs)
            spent[kind] += time.thread_time_ns() - began
            return result

        return call

    def end_step(self: Any, batch: Any, *args: Any) -> Any:
        if len(batch.reqs) == RUNNING and batch.forward_mode.is_decode():
            steps.append(f"{spent['whole']} {spent['gate']}\n")
            if len(steps) == STEPS:
                Path(os.environ["STEP_TIMES"]).write_text("".join(steps))
        spent.update(whole=0, gate=0)
        return run_batch(self, batch, *args)

    def make_up(_model: Any, _ids: Any, _positions: Any, batch: Any, *_: Any, **__: Any) -> Any:
        return LogitsProcessorOutput(next_token_logits=torch.eye(4)[3].repeat(batch.batch_size, 1))

    LlamaForCausalLM.forward = make_up
    run_batch, Scheduler.run_batch = timed("whole", Scheduler.run_batch), end_step
    for name in ("ingest_requests", "get_next_batch_to_run", "process_batch_result"):
        setattr(Scheduler, name, timed("whole", getattr(Scheduler, name)))
    for name in ("orders", "releasable"):
        setattr(leader.Leader, name, timed("gate", getattr(leader.Leader, name)))
    scheduler.run(*args)


def serve() -> None:
    import sglang_step

    from haltgate.sglang._internals import launch, scheduler

    scheduler.run = sglang_step.run_timed_scheduler  # type: ignore[assignment]
    launch.launch(sys.argv[1:])


if __name__ == "__main__":
    (serve if "STEP_TIMES" in os.environ else main)()
