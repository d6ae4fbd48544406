"""What a check and a batch cost from Python, beside a read of the clock in the same run."""

import statistics
import tempfile
import time
import timeit

from harness import Plane

import haltgate

BATCH = 256
ROUNDS = 201


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Plane(f"{folder}/data") as plane:
        keys = [plane.grant().key for _ in range(BATCH)]
        with haltgate.Gate.connect(plane.url, plane.gate_token) as gate:
            measure(gate, keys)


def measure(gate: haltgate.Gate, keys: list[str]) -> None:
    batch = gate.batch()
    ids = [f"request-{index}" for index in range(BATCH)]
    for id_, key in zip(ids, keys, strict=True):
        batch[id_] = gate.admit(key)
    permit, outputs = batch[ids[0]], [[1] for _ in ids]
    names = {"time": time, "permit": permit, "batch": batch, "ids": ids, "outputs": outputs}
    calls = {
        "time.monotonic_ns()": 20_000,
        "permit.check()": 20_000,
        "permit.spend(1)": 20_000,
        "batch.check()": 2_000,
        "batch.spend()": 500,
        "batch.spend_outputs(ids, outputs)": 200,
    }
    timers = {call: timeit.Timer(call, globals=names) for call in calls}
    # Taken in turn, so that a slow spell of the machine falls on all of them.
    rounds = [
        {call: timers[call].timeit(n) / n for call, n in calls.items()} for _ in range(ROUNDS)
    ]
    if len(batch.check()) > 0:
        raise SystemExit("the gate was refusing, so this measured the wrong path")
    for call in calls:
        nanoseconds = statistics.median(each[call] for each in rounds) * 1e9
        ratio = statistics.median(each[call] / each["time.monotonic_ns()"] for each in rounds)
        print(f"{call:36}{nanoseconds:8.1f} ns {ratio:7.2f}x the clock")
    print(f"targets: permit.check() at most 1.6x the clock; a batch of {BATCH} at most 2000 ns")


if __name__ == "__main__":
    main()
