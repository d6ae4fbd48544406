"""Whether a healthy gate keeps its lease on a saturated machine, and whether memory stays flat.

Busy processes outnumber the cores two to one. In the gate's process, one thread serves requests,
and another keeps the GIL for longer than a lease at a time.
"""

import argparse
import contextlib
import ctypes
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import Plane

import haltgate

DEFAULT_LEASE_S = 0.5
GIL_HELD_S = 2
SAMPLES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = parser.parse_args().minutes * 60
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        plane = stack.enter_context(Plane(f"{folder}/data", DEFAULT_LEASE_S))
        keys = [plane.grant(budget=budget).key for budget in [None, 10**12] * 8]
        gate = stack.enter_context(haltgate.Gate.connect(plane.url, plane.gate_token))
        for _ in range(2 * len(os.sched_getaffinity(0))):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        threading.Thread(target=hog_the_gil, daemon=True).start()

        began = time.monotonic()
        print("seconds    requests  stale  lapses  gate KiB  control plane KiB")
        for sample in range(1, SAMPLES + 1):
            served, stale = serve(gate, keys, until=began + seconds * sample / SAMPLES)
            memory = f"{resident_kib(os.getpid()):9} {resident_kib(plane.process.pid):18}"
            print(
                f"{time.monotonic() - began:7.0f} {served:11} {stale:6} {lapses(gate):7} {memory}"
            )
        sys.exit("the lease ran out" if lapses(gate) else 0)


def hog_the_gil() -> None:
    # Calls through a PyDLL do not release it.
    libc = ctypes.PyDLL(None)
    while True:
        libc.sleep(GIL_HELD_S)
        time.sleep(GIL_HELD_S)


def serve(gate: haltgate.Gate, keys: list[str], until: float) -> tuple[int, int]:
    """Returns how many requests were served, and how many were refused as stale."""
    served = stale = 0
    while time.monotonic() < until:
        for key in keys:
            try:
                with gate.admit(key) as permit:
                    while (verdict := permit.spend(100)).held:
                        permit.wait(1)
                reason = verdict.reason
            except haltgate.Denied as denied:
                reason = denied.reason
            served += reason is None
            stale += reason == "stale"
        time.sleep(0.005)
    return served, stale


def lapses(gate: haltgate.Gate) -> int:
    return int(re.findall(r"^haltgate_gate_lapses_total (\d+)", gate.metrics(), re.MULTILINE)[0])


def resident_kib(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


if __name__ == "__main__":
    main()
