"""A program built for the baseline's header must still build, and run on today's library.

The compiler decides: the baseline becomes assertions and declarations that follow today's header.
"""

import re
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

BASELINE = (Path(__file__).with_name("baseline") / "haltgate.h").read_text()
CURRENT = (ROOT / "gate-ffi/include/haltgate.h").read_text()
#: It starts with its own size, so it may grow at its end.
GROWS = "haltgate_options"
STRUCT = re.compile(r"typedef struct \{(.*?)\} (\w+);", re.DOTALL)


def demands(header):
    code = re.sub(r"//.*", "", header)
    for name, value in re.findall(r"^#define (HALTGATE_\w+) (\w+)$", code, re.MULTILINE):
        yield f'_Static_assert({name} == {value}, "{name}");'
    for body, name in STRUCT.findall(code):
        old = f"struct old_{name}"
        yield f"{old} {{{body}}};"
        if name != GROWS:
            yield f'_Static_assert(sizeof({name}) == sizeof({old}), "size of {name}");'
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            types = ", ".join(f"__typeof__(&(({each} *)0)->{field})" for each in (name, old))
            yield f'_Static_assert(__builtin_types_compatible_p({types}), "type of {field}");'
            offsets = f"offsetof({name}, {field}) == offsetof({old}, {field})"
            yield f'_Static_assert({offsets}, "offset of {field}");'
    # C lets a typedef or a function be declared again, but only as the same type.
    rest = re.sub(r'^(#|extern "C"|\}).*', "", STRUCT.sub("", code), flags=re.MULTILINE)
    for name in re.findall(r"\b(haltgate_\w+)[(;]", rest):
        yield f"typedef __typeof__({name}) *has_{name};"
    yield rest


def breaks(header):
    source = "\n".join([header, *demands(BASELINE)])
    command = ["cc", "-std=c11", "-fsyntax-only", "-Werror", "-x", "c", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_the_header_keeps_its_baseline():
    assert breaks(CURRENT) == ""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("haltgate_permit_close(", "haltgate_permit_end(", "haltgate_permit_close"),
        ("uint64_t tokens,", "uint32_t tokens,", "haltgate_permit_spend"),
        ("int haltgate_wakeups_fd", "long haltgate_wakeups_fd", "haltgate_wakeups_fd"),
        ("uint8_t haltgate_verdict", "uint32_t haltgate_verdict", "haltgate_verdict"),
        ("REASON_PAUSED 64", "REASON_PAUSED 99", "HALTGATE_REASON_PAUSED"),
        ("#define HALTGATE_REASON_STALE 32", "", "HALTGATE_REASON_STALE"),
        ("size_t size;", "size_t size; size_t novel;", "offset of url"),
        ("uint64_t timeout_ms;", "double timeout_ms;", "type of timeout_ms"),
        ("} haltgate_error;", "int novel; } haltgate_error;", "size of haltgate_error"),
    ],
)
def test_a_breaking_change_is_caught(old, new, named):
    assert named in breaks(CURRENT.replace(old, new))


def test_additions_pass():
    grown = CURRENT.replace(f"}} {GROWS};", f"size_t novel; }} {GROWS};")
    assert grown != CURRENT
    assert breaks(f"{grown}\n#define HALTGATE_REASON_NOVEL 99\nvoid haltgate_novel(void);") == ""
