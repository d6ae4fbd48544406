"""How a server's own gates connect."""

from haltgate._native import Gate

#: A server that is starting has a busy machine, and no client waiting.
_TIMEOUT_S = 30.0


def connect_gate() -> Gate:
    """From the environment. It blocks until the first lease, or raises `ConnectError`."""
    return Gate.connect(timeout=_TIMEOUT_S)
