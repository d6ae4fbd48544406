"""The releases of vLLM that can be gated, and ways to check a private name before it is used."""

import inspect
import os
import re
from collections.abc import Iterable
from importlib import metadata

from haltgate._errors import SetupError

#: Minor releases, each with its patch releases.
WINDOW = ("0.35", "0.36")

# Not a development build, which is numbered after the last release and leads to the next.
_RELEASE = re.compile(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?")


def check_version() -> None:
    release = _RELEASE.fullmatch(metadata.version("vllm"))
    is_tested = release is not None and release[1] in WINDOW
    if not is_tested and os.environ.get("HALTGATE_ALLOW_UNTESTED_VLLM") != "1":
        raise unexpected("it is untested, and HALTGATE_ALLOW_UNTESTED_VLLM is not 1")


def unexpected(what: object) -> SetupError:
    found, tested = metadata.version("vllm"), ", ".join(f"{minor}.x" for minor in WINDOW)
    return SetupError(f"cannot gate vLLM {found}, since {what}. Tested versions: {tested}")


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise unexpected(f"{getattr(owner, '__name__', type(owner))} has no `{name}`")


def require_hook(owner: type, name: str, *parameters: str, uses: Iterable[str] = ()) -> None:
    """`owner.name` must begin with these parameters, and still use the names that we replace."""
    require(owner, name)
    function = inspect.unwrap(getattr(owner, name))
    found = [each for each in inspect.signature(function).parameters if each != "self"]
    if found[: len(parameters)] != list(parameters):
        raise unexpected(f"`{owner.__name__}.{name}` takes ({', '.join(found)})")
    for used in set(uses) - set(function.__code__.co_names):
        raise unexpected(f"`{owner.__name__}.{name}` does not use `{used}`")
