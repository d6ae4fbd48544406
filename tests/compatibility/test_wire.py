"""A gate and a control plane of different releases must still understand each other."""

import subprocess
from pathlib import Path

import pytest
from harness import ROOT

BASELINE = Path(__file__).with_name("baseline")
CURRENT = (ROOT / "gate-core/protocol/haltgate.proto").read_text()
RULES = '{"version": "v2", "breaking": {"use": ["FILE"]}}'
FOUND_BREAKS = 100


@pytest.fixture
def breaks(tmp_path):
    def breaks(proto):
        (tmp_path / "haltgate.proto").write_text(proto)
        command = ["buf", "breaking", tmp_path, "--against", BASELINE, "--config", RULES]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode in (0, FOUND_BREAKS), ended.stderr
        return ended.stdout

    return breaks


def test_the_wire_format_keeps_its_baseline(breaks):
    assert breaks(CURRENT) == ""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("bool metered = 7;", "", "was deleted"),
        ("bool metered = 7;", "bool metered = 99;", "was deleted"),
        ("fixed64 id = 1;", "uint64 id = 1;", "changed type"),
        ("optional fixed64 parent", "fixed64 parent", "changed cardinality"),
        ("RECALL_ALL = 2;", "RECALL_ALL = 99;", "was deleted"),
        ("rpc Follow", "rpc Watch", "was deleted"),
        ("package haltgate.v1;", "package haltgate.v2;", "changed from"),
    ],
)
def test_a_breaking_change_is_caught(breaks, old, new, complaint):
    assert complaint in breaks(CURRENT.replace(old, new))


def test_additions_pass(breaks):
    grown = CURRENT.replace("Hold hold = 4;", "Hold hold = 4; Novel novel = 99;")
    grown = grown.replace("bool metered = 7;", "bool metered = 7; bool novel = 99;")
    assert grown.count("novel = 99") == 2
    assert breaks(grown + "message Novel {}") == ""
