"""An authorization gate for LLM inference servers that is checked for every token.

    gate = haltgate.Gate.connect()
    with gate.admit(key, model="m") as permit:
        if permit.spend(1):
            send(token)

Importing this package starts nothing.
"""

import copyreg
from typing import TYPE_CHECKING, NoReturn

from haltgate._errors import ConnectError, Denied, HaltgateError, SetupError
from haltgate._native import Batch, Gate, Permit, Status, Verdict, Wakeups
from haltgate._truth import Refusals

if TYPE_CHECKING:
    from haltgate.client import AsyncClient, Client
else:

    def __getattr__(name: str) -> object:
        # An engine has no use for the clients, so it need not load their HTTP library.
        if name not in ("AsyncClient", "Client"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from haltgate import client

        return getattr(client, name)


def _refuse_to_pickle(handle: object) -> NoReturn:
    kind = type(handle).__name__
    raise TypeError(f"a {kind} cannot leave its process: send `permit.ticket()` instead")


for _handle in (Batch, Gate, Permit, Status, Verdict, Wakeups):
    copyreg.pickle(_handle, _refuse_to_pickle)

__all__ = [
    "AsyncClient",
    "Batch",
    "Client",
    "ConnectError",
    "Denied",
    "Gate",
    "HaltgateError",
    "Permit",
    "Refusals",
    "SetupError",
    "Status",
    "Verdict",
    "Wakeups",
]
