"""Each scenario of the C and C++ programs, linked both ways, against a real control plane."""

import functools
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMPILERS = {".c": ["cc", "-std=c99"], ".cpp": ["c++", "-std=c++17", "-fno-exceptions"]}
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
# A thread that is still ending at exit shows as "possibly" lost, so that kind is no error.
LEAKS = ["--leak-check=full", "--show-leak-kinds=definite,indirect"]
LEAKS += ["--errors-for-leak-kinds=definite,indirect"]
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=99", "--fair-sched=yes", *LEAKS]
VALGRIND += ["--read-inline-info=no"]  # Reading it takes longer than most scenarios do.

both_linkages = pytest.mark.parametrize("package", ["haltgate", "haltgate-static"])


def scenarios(*sources):
    found = [
        (source, scenario)
        for source in sources
        for scenario in re.findall(r"SCENARIO\((\w+)\)", (HERE / source).read_text())
    ]
    assert {source for source, _ in found} == set(sources)
    return pytest.mark.parametrize(("source", "scenario"), found)


@pytest.fixture(scope="module")
def build(flags, tmp_path_factory):
    @functools.cache
    def build(source, package):
        program = tmp_path_factory.mktemp(package) / Path(source).stem
        compiler = [*COMPILERS[Path(source).suffix], *STRICT, "-g", "-pthread"]
        subprocess.run([*compiler, HERE / source, "-o", program, *flags(package)], check=True)
        needs = subprocess.check_output(["readelf", "--dynamic", program], text=True)
        assert ("[libhaltgate.so.1]" in needs) == (package == "haltgate")
        return program

    return build


@both_linkages
@scenarios("verdicts.c", "misuse.c", "handles.cpp")
def test_under_valgrind(build, serve, source, scenario, package):
    serve(*VALGRIND, build(source, package), scenario)


# Valgrind delivers signals itself, and these are about what the kernel does.
@both_linkages
@scenarios("host.c")
def test_as_a_guest(build, serve, source, scenario, package):
    serve(build(source, package), scenario)
