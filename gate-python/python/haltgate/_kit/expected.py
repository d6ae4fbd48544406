"""The releases of an engine that can be gated, and checks of a private name before it is used."""

import inspect
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

from haltgate._errors import SetupError

# Not a development build, which is numbered after the last release and leads to the next.
_RELEASE = re.compile(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?")


@dataclass(frozen=True)
class Engine:
    name: str
    #: Minor releases, each with its patch releases.
    window: tuple[str, ...]

    def check_version(self) -> None:
        release = _RELEASE.fullmatch(metadata.version(self.name.lower()))
        variable = f"HALTGATE_ALLOW_UNTESTED_{self.name.upper()}"
        if (release is None or release[1] not in self.window) and os.environ.get(variable) != "1":
            raise self.unexpected(f"it is untested, and {variable} is not 1")

    def unexpected(self, what: object) -> SetupError:
        found = f"{self.name} {metadata.version(self.name.lower())}"
        tested = ", ".join(f"{minor}.x" for minor in self.window)
        return SetupError(f"cannot gate {found}, since {what}. Tested versions: {tested}")

    def require(self, owner: object, *names: str) -> None:
        for name in names:
            if not hasattr(owner, name):
                raise self.unexpected(f"{getattr(owner, '__name__', type(owner))} has no `{name}`")

    def require_hook(
        self, owner: type, name: str, *parameters: str, uses: Iterable[str] = ()
    ) -> None:
        """`owner.name` must begin with these parameters, and still use the names that we hook."""
        self.require(owner, name)
        function = inspect.unwrap(getattr(owner, name))
        found = [each for each in inspect.signature(function).parameters if each != "self"]
        if found[: len(parameters)] != list(parameters):
            raise self.unexpected(f"`{owner.__name__}.{name}` takes ({', '.join(found)})")
        for used in set(uses) - set(function.__code__.co_names):
            raise self.unexpected(f"`{owner.__name__}.{name}` does not use `{used}`")
