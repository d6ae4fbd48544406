"""What the manual says of the architecture, where the compiler does not check it."""

import json
import re
import subprocess
from itertools import combinations
from pathlib import Path

import pytest
from harness import ROOT

MOST_LINES = 9000
# A runtime, HTTP, SQL, a command line, and the crates above the ledger's.
NOT_IN_THE_LEDGER = {"tokio", "http", "hyper", "tonic", "axum", "ureq", "rusqlite", "clap"}
NOT_IN_THE_LEDGER |= {f"gate-control-{it}" for it in ("store", "driver", "server", "policy")}
# Each is one module of the design, whose files are the methods and rows of one type.
OF_ONE_TYPE = {"gate-control-ledger", "gate-control-plane"}


def cargo(*arguments):
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, text=True)


PACKAGES = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["packages"]
LIBRARIES = {
    package["name"]: Path(target["src_path"]).parent
    for package in PACKAGES
    for target in package["targets"]
    if target["src_path"].endswith("lib.rs") and package["name"].startswith("gate-")
}


def code(path):
    """Without comments, or the tests at its end."""
    text = path.read_text().split("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r"//.*", "", text)


def names_after(prefix, text):
    """`a` and `b`, from `prefix::a::x` and from `prefix::{a::{x, y}, b}`."""
    for match in re.finditer(rf"(?<![\w:]){prefix}::(\w+|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})", text):
        items = re.sub(r"\{[^{}]*\}", "", match[1].removeprefix("{").removesuffix("}"))
        yield from re.findall(r"(?:^|,)\s*(\w+)", items)


def imports(source):
    """For each top-level module, the others that it names, directly or through the root."""
    root = code(source / "lib.rs")
    owners = {module: module for module in re.findall(r"^(?:pub )?mod (\w+);", root, re.M)}
    found = {module: set() for module in owners}
    for module in found:
        owners |= dict.fromkeys(names_after(f"(?:self::|crate::)?{module}", root), module)
    owners |= {module: module for module in found}
    for path in source.rglob("*.rs"):
        parts = path.relative_to(source).with_suffix("").parts
        if parts[0] in found and "tests" not in parts:
            is_top = len(parts) == 1 or parts[1:] == ("mod",)
            named = names_after("(?:crate|super)" if is_top else "crate", code(path))
            found[parts[0]] |= {owners[name] for name in named if name in owners}
    return found


@pytest.mark.parametrize("crate", sorted(LIBRARIES.keys() - OF_ONE_TYPE))
def test_no_two_top_level_modules_import_each_other(crate):
    found = imports(LIBRARIES[crate])
    assert [(a, b) for a, b in combinations(found, 2) if a in found[b] and b in found[a]] == []


def test_a_cycle_is_found_however_it_is_spelt(tmp_path):
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use self::a::{One, Two};\n")
    (tmp_path / "a.rs").write_text("use super::{b::{X, Y}, Result};")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/inner.rs").write_text("fn f(_: crate::Two) {}")
    assert imports(tmp_path) == {"a": {"b"}, "b": {"a"}}


@pytest.mark.parametrize("crate", LIBRARIES)
def test_a_crate_is_small_enough_to_read(crate):
    files = LIBRARIES[crate].rglob("*.rs")
    assert sum(len(path.read_text().splitlines()) for path in files) <= MOST_LINES


def test_the_ledger_and_the_plane_link_no_runtime_http_sql_or_command_line():
    tree = cargo("tree", "--package=gate-control-plane", "--edges=normal", "--prefix=none")
    linked = {line.split()[0] for line in tree.splitlines()}
    assert "gate-control-ledger" in linked
    assert not linked & NOT_IN_THE_LEDGER
