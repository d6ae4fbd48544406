"""What `make install` lays down, and how other builds find it."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent

NEIGHBOUR = """
#[unsafe(no_mangle)]
pub extern "C" fn neighbour_recovers() -> bool {
    std::panic::catch_unwind(|| panic!("expected")).is_err()
}
"""
HOST = """
#include <haltgate.h>
bool neighbour_recovers(void);
int main(void) { return !(neighbour_recovers() && *haltgate_reason_name(3) == 'r'); }
"""


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize(("library", "table"), [("libhaltgate.so", "-D"), ("libhaltgate.a", "-g")])
def test_library_exports_the_headers_functions_and_nothing_else(prefix, library, table):
    header = output("cc", "-E", prefix / "include/haltgate.h")
    declared = set(re.findall(r"\b(haltgate_\w+)\(", header))
    symbols = output("nm", table, "--defined-only", "--just-symbols", prefix / "lib" / library)
    assert "haltgate_permit_check" in declared
    assert set(symbols.split()) == declared


def test_shared_library_has_a_soname_and_outlives_a_dlclose(prefix):
    dynamic = output("readelf", "--dynamic", prefix / "lib/libhaltgate.so")
    assert "soname: [libhaltgate.so.1]" in dynamic
    assert "NODELETE" in dynamic


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_static_library_links_beside_another_rust_library(flags, tmp_path, order):
    (tmp_path / "neighbour.rs").write_text(NEIGHBOUR)
    (tmp_path / "host.c").write_text(HOST)
    output("rustc", "--crate-type=staticlib", "--out-dir", tmp_path, tmp_path / "neighbour.rs")
    ours, theirs = flags("haltgate-static"), [tmp_path / "libneighbour.a"]
    first, second = [ours, theirs][::order]
    output("cc", tmp_path / "host.c", "-o", tmp_path / "host", *first, *second)
    assert subprocess.run([tmp_path / "host"]).returncode == 0


def test_staged_install_names_only_its_final_home(install, prefix, tmp_path):
    stage, home = tmp_path / "a stage", tmp_path / "home"
    install(f"DESTDIR={stage}", f"PREFIX={home}")
    staged = stage / home.relative_to("/")

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*") if path.is_file()}

    assert not home.exists()
    assert files(staged) == files(prefix)
    assert "Apache License" in (staged / "share/doc/haltgate/LICENSE").read_text()
    for name in ["pkgconfig/haltgate.pc", "cmake/haltgate/haltgate-config.cmake"]:
        text = (staged / "lib" / name).read_text()
        assert f"{home}/lib" in text
        assert str(stage) not in text


def test_cmake_finds_both_libraries(prefix, serve, tmp_path):
    build = tmp_path / "build"
    output("cmake", "-S", HERE, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", build)
    for program, shared in [(build / "with_shared", True), (build / "with_static", False)]:
        assert ("libhaltgate.so" in output("readelf", "--dynamic", program)) == shared
        serve(program, "budget_is_spent_exactly")
