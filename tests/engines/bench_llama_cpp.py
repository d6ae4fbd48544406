"""How soon a revoke stops a long prefill. Run it with `make -C examples/llama-cpp bench`.

The whole prompt is one call of llama_decode, so only abort_callback can cut it short. A stop is
timed from just before the revoke is sent until the sequence has ended and its KV cells are free.
"""

import sys
import tempfile
import time
from statistics import median

from engines.llama_program import Program, prompt_of
from harness import Plane

TOKENS = 2000
WHOLE_RUNS = 3
STOPS = 15


def start_prefill(program, grant):
    stream = program.request(grant.key, prompt_of(TOKENS), 1)
    began = stream.wait("prefill")
    assert began["to"] == stream.prompt_tokens == TOKENS
    return stream, began["at_ns"]


def whole_prefill_ms(program, grant):
    stream, began_ns = start_prefill(program, grant)
    return (stream.wait("end")["at_ns"] - began_ns) / 1e6


def stop_ms(program, grant, after_ms):
    stream, _ = start_prefill(program, grant)
    time.sleep(after_ms / 1e3)
    sent_ns = time.monotonic_ns()
    grant.act("revoke")
    end = stream.wait("end")
    assert stream.events("aborted"), "the prefill was over before the revoke"
    return (end["at_ns"] - sent_ns) / 1e6


def measure(command, plane):
    with Program([*command, "--prefill-chunk", str(TOKENS)], plane.gate_env) as program:
        wholes = [whole_prefill_ms(program, plane.grant()) for _ in range(WHOLE_RUNS)]
        # Spread over the prefill, since its operations grow with the context.
        moments = [0.8 * min(wholes) * (i + 1) / STOPS for i in range(STOPS)]
        stops = [stop_ms(program, plane.grant(), moment) for moment in moments]
    whole, stop = median(wholes), median(stops)
    print(f"A prefill of {TOKENS} tokens: {whole:.0f} ms (median of {WHOLE_RUNS})")
    print(f"Revoke to stop: {stop:.1f} ms (median of {STOPS}; {min(stops):.1f}-{max(stops):.1f})")
    print(
        f"{stop / whole:.2%} of the prefill; at most 1%:",
        "met" if stop <= whole / 100 else "MISSED",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Plane(folder) as plane:
        measure(sys.argv[1:], plane)
