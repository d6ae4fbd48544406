"""How a server's own gates connect, and tell its log of an outage."""

import logging
import threading
import time
import weakref

from haltgate._native import Gate

#: A server that is starting has a busy machine, and no client waiting.
_TIMEOUT_S = 30.0
_WATCH_PERIOD_S = 0.5

_log = logging.getLogger("haltgate")


def connect_gate() -> Gate:
    """From the environment. It blocks until the first lease, or raises `ConnectError`."""
    gate = Gate.connect(timeout=_TIMEOUT_S)
    log_changes(gate)
    return gate


def log_changes(gate: Gate) -> None:
    """One line when it loses its lease, one when it regains it, and one when it stops observing."""
    arguments = (weakref.ref(gate), gate.is_observing)
    threading.Thread(target=_watch, args=arguments, name="haltgate-log", daemon=True).start()


def _watch(reference: "weakref.ref[Gate]", was_observing: bool) -> None:
    was_stale = False
    while (gate := reference()) is not None and not (status := gate.status()).is_closed:
        is_stale, is_observing, name = not status.lease_remaining, gate.is_observing, repr(gate)
        # So that it can be collected meanwhile.
        del gate
        if is_stale and not was_stale:
            effect = "reports nothing" if is_observing else "refuses every request"
            cause = status.problem or "the control plane is silent"
            _log.error("%s has no lease, so it %s: %s", name, effect, cause)
        elif was_stale and not is_stale:
            _log.warning("%s has a lease again", name)
        if was_observing and not is_observing:
            _log.warning("%s now has a gate's token, and enforces", name)
        was_stale, was_observing = is_stale, is_observing
        time.sleep(_WATCH_PERIOD_S)
