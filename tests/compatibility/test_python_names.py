"""A program written for the baseline's names must still run."""

from types import ModuleType

import pytest
from python_names import BASELINE, breaks, describe, documented, installed

SAMPLE = """
from dataclasses import dataclass

__all__ = ["Error", "Result", "Stop", "admit"]

def admit(key, model=None, *, timeout=5.0): ...

class Error(Exception): ...

class Stop(Error):
    def __init__(self):
        self.reason = "revoked"
    async def wait(self): ...

@dataclass
class Result:
    spent: int
"""


def breaks_after(old, new):
    def names(source):
        module = ModuleType("haltgate.sample")
        exec(source, vars(module))
        return describe([module])

    assert old in SAMPLE
    return breaks(names(SAMPLE), names(SAMPLE.replace(old, new)))


def test_the_package_keeps_its_baseline():
    baseline = BASELINE.read_text().splitlines()
    assert "haltgate.Gate.admit(key, model=None)" in baseline
    assert breaks(baseline, installed()) == []


def test_the_baseline_has_only_what_the_docs_show():
    assert breaks(BASELINE.read_text().splitlines(), documented()) == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (', "admit"]', "]", "admit"),
        ("key, model", "secret, model", "admit"),
        ("key, model=None", "key, scope=None, model=None", "admit"),
        ("model=None, *", "*, model=None", "admit"),
        ("model=None", "model", "admit"),
        ("timeout=5.0", "timeout=1.0", "admit"),
        ("timeout=5.0", "timeout=5.0, owner", "admit"),
        (", *, timeout=5.0", "", "admit"),
        ("Stop(Error)", "Stop(Exception)", "Stop extends Error"),
        ("self.reason", "self.why", "Stop.reason"),
        ("async def wait", "def wait", "Stop.wait"),
        ("spent: int", "used: int", "Result.spent"),
    ],
)
def test_a_breaking_change_is_caught(old, new, named):
    assert any(line.startswith(f"haltgate.sample.{named}") for line in breaks_after(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"admit"]', '"admit", "dataclass"]'),
        ("model=None,", "model=None, scope=None,"),
        ("timeout=5.0", "owner=None, timeout=5.0, **more"),
        ("*, timeout", "timeout"),
        ("key,", "key=None,"),
        ("spent: int", "spent: int\n    lent: int = 0"),
    ],
)
def test_additions_pass(old, new):
    assert breaks_after(old, new) == []
