"""Lists the package's names, and compares such lists. Run, it writes the baseline.

The baseline has the names that the user docs show. A line is `NAME`, `NAME(PARAMETERS)`,
`NAME(PARAMETERS) async`, or `CLASS extends BASE`.
"""

import dataclasses
import dis
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import haltgate

BASELINE = Path(__file__).with_name("baseline") / "python.txt"
ROOT = Path(__file__).resolve().parents[2]
PAGES = (
    "approvals/python",
    "engines/python",
    "engines/sglang",
    "engines/transformers",
    "engines/vllm",
    "reference/python-client",
)
#: The docs call this the gate's reference.
STUB = ROOT / "gate-python/python/haltgate/_native.pyi"
PROTOCOLS = "aenter aexit bool contains delitem enter exit getitem len setitem"
SPECIAL = {f"__{name}__" for name in PROTOCOLS.split()}
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def installed() -> list[str]:
    found = pkgutil.iter_modules(haltgate.__path__)
    names = [f"haltgate.{each.name}" for each in found if not each.name.startswith("_")]
    return describe(map(importlib.import_module, ["haltgate", *names]))


def documented() -> list[str]:
    """The installed lines whose every name is in the docs' code, and the fields of the results."""
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in PAGES) + STUB.read_text()
    code = [text for _, text in re.findall(r"(`+)(.+?)\1", pages, re.DOTALL)]
    stub = re.findall(r"(?:class|def) (\w+)", STUB.read_text())
    # An `action` shows the class `Action`, and `AsyncAction` is said to have the same calls.
    words = {*re.findall(r"\w+", " ".join(code)), *stub, *SPECIAL}
    words |= {prefix + word.capitalize() for word in words for prefix in ("", "Async")}

    def is_shown(line: str) -> bool:
        *owner, name = re.split(r"[( ]", line)[0].split(".")
        is_field = dataclasses.is_dataclass(pkgutil.resolve_name(".".join(owner)))
        return is_field or {owner[-1], name} <= words

    return list(filter(is_shown, installed()))


def describe(modules: Iterable[ModuleType]) -> list[str]:
    """What several modules export is listed under the first."""
    paths: dict[int, tuple[str, Any]] = {}
    for module in modules:
        for name in module.__all__:
            thing = getattr(module, name)
            paths.setdefault(id(thing), (f"{module.__name__}.{name}", thing))
    lines: set[str] = set()
    for path, thing in paths.values():
        lines.update(_class(path, thing) if inspect.isclass(thing) else [_line(path, thing)])
    return sorted(lines)


def breaks(baseline: Iterable[str], current: Iterable[str]) -> list[str]:
    """The baseline's lines that a caller can no longer rely on."""
    now = {name: rest for name, _, rest in (line.partition("(") for line in current)}
    broken = []
    for line in baseline:
        name, _, old = line.partition("(")
        if name not in now or (old and not (now[name] and _accepts(now[name], old))):
            broken.append(line)
    return broken


def _class(path: str, kind: type) -> Iterator[str]:
    # Only the client builds its results, actions and errors, so they may gain required fields.
    is_answer = path.startswith("haltgate.client.")
    yield path if is_answer else _line(path, kind)
    for base in kind.__mro__[:-1]:
        if base.__module__.startswith("haltgate"):
            if base is not kind and issubclass(kind, Exception):
                yield f"{path} extends {base.__name__}"
            for name in {*vars(base), *inspect.get_annotations(base), *_set_by_init(base)}:
                if not name.startswith("_") or name in SPECIAL:
                    yield _line(f"{path}.{name}", getattr(kind, name, None))


def _set_by_init(kind: type) -> list[str]:
    init = vars(kind).get("__init__")
    steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _line(path: str, thing: Any) -> str:
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return path
    spelt = [one for each in parameters if each.name != "self" for one in _spelt_out(each, thing)]
    plain = inspect.Signature(list(map(_plain, spelt)))
    return f"{path}{plain}{' async' if inspect.iscoroutinefunction(thing) else ''}"


def _spelt_out(parameter: Parameter, function: Any) -> list[Parameter]:
    """`**options: Unpack[Options]` stands for that dictionary's keys."""
    unpacked = re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation))
    if unpacked is None:
        return [parameter]
    keys = inspect.unwrap(function).__globals__[unpacked[1]].__annotations__
    return [Parameter(key, Parameter.KEYWORD_ONLY, default=...) for key in keys]


def _plain(parameter: Parameter) -> Parameter:
    """Without its type, and with no default that is more than a simple literal."""
    default = parameter.default
    if default is not Parameter.empty and type(default) not in (bool, float, int, str, type(None)):
        default = ...
    return parameter.replace(annotation=Parameter.empty, default=default)


def _accepts(new_text: str, old_text: str) -> bool:
    """Whether every call of the old function means the same to the new one."""
    (new, new_suffix), (old, old_suffix) = _parse(new_text), _parse(old_text)
    unmatched = list(new)
    for place, was in enumerate(old):
        now = next((each for at, each in enumerate(new) if _fills(each, was, at == place)), None)
        if now is None or was.default not in (Parameter.empty, now.default):
            return False
        unmatched.remove(now)
    optional = [each.kind in VARIADIC or each.default is not Parameter.empty for each in unmatched]
    return new_suffix == old_suffix and all(optional)


def _fills(now: Parameter, was: Parameter, is_in_place: bool) -> bool:
    either_way = now.kind == Parameter.POSITIONAL_OR_KEYWORD
    match was.kind:
        case Parameter.POSITIONAL_ONLY:
            return is_in_place and (either_way or now.kind == was.kind)
        case Parameter.POSITIONAL_OR_KEYWORD:
            return is_in_place and either_way and now.name == was.name
        case Parameter.KEYWORD_ONLY:
            return now.name == was.name and (either_way or now.kind == was.kind)
        case Parameter.VAR_POSITIONAL:
            return is_in_place and now.kind == was.kind
    return now.kind == was.kind


def _parse(text: str) -> tuple[list[Parameter], str]:
    parameters, _, suffix = text.rpartition(")")
    return list(inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()), suffix


if __name__ == "__main__":
    BASELINE.write_text("".join(f"{line}\n" for line in documented()))
