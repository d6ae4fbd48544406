"""The engine kit gates an engine that it knows nothing of."""

import subprocess
import sys

from harness import until

from haltgate._kit.scheduler_gate import SchedulerGate
from haltgate._kit.stamps import Stamp

IMPORT_ALL = """
import importlib, pkgutil, sys
import haltgate._kit as kit
for module in pkgutil.iter_modules(kit.__path__):
    importlib.import_module(f"{kit.__name__}.{module.name}")
print(*sys.modules)
"""


def started(gate, grant, prompt_tokens):
    """One request, whose outputs are text with a token to a letter."""
    scheduler = SchedulerGate(gate, lambda text, tokens: text[:tokens])
    stamp = Stamp(gate.admit(grant.key).ticket())
    scheduler.open("a", "request", stamp, model="m", prompt_tokens=prompt_tokens)
    until(lambda: scheduler.check() or scheduler.may_start("a"), "the prompt to be paid for")
    return scheduler


def test_the_kit_imports_no_engine_and_no_adapter():
    loaded = set(subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True).split())
    assert "haltgate._kit.scheduler_gate" in loaded
    engines = {"vllm", "transformers", "torch", "haltgate.vllm", "haltgate.transformers"}
    assert loaded.isdisjoint(engines)


def test_outputs_wait_out_a_pause_in_order_and_are_charged_once(plane, gate):
    grant = plane.grant()
    scheduler = started(gate, grant, prompt_tokens=2)
    grant.act("pause")
    assert scheduler.charge(["a"], ["one"]) == {"a"}
    scheduler.defer("a", "one", 3)
    assert (scheduler.release_deferred(), scheduler.held) == ([], {"a": "paused"})

    grant.act("resume")
    assert scheduler.charge(["a"], ["two"]) == {"a"}
    scheduler.defer("a", "two", 3)
    assert scheduler.release_deferred() == [("request", "one"), ("request", "two")]
    gate.close()
    assert grant.spent() == 2 + 3 + 3


def test_an_output_is_cut_at_the_last_token_that_the_budget_covers(plane, gate):
    scheduler, released = started(gate, plane.grant(budget=6), prompt_tokens=2), []
    assert scheduler.charge(["a"], ["generated"]) == {"a"}
    scheduler.defer("a", "generated", 9)
    refused = until(
        lambda: released.extend(scheduler.release_deferred()) or scheduler.take_refused(), "the end"
    )
    assert (released, refused) == ([("request", "gene")], [("request", ("exhausted", None))])
