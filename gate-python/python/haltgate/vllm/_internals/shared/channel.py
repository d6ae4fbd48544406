"""What the front end and the engine say to each other, over vLLM's own messages."""

#: The key in a request's `trace_headers`, the one field that reaches the scheduler and that no
#: client sets.
STAMP = "haltgate"

#: Methods that a gated engine gains, for the front end to call between its steps.
HANDSHAKE = "haltgate_is_gated"
METRICS = "haltgate_metrics"
CHECKPOINT = "haltgate_checkpoint"

_ERROR_FAMILY = "haltgate"
_UNTIL = " until "


def error_code(reason: str | None) -> str:
    """The code of an output's error. It has no reason if the request had no stamp."""
    return _ERROR_FAMILY if reason is None else f"{_ERROR_FAMILY}:{reason}"


def is_ours(code: str) -> bool:
    return code.partition(":")[0] == _ERROR_FAMILY


def reason_in(code: str) -> str | None:
    return code.partition(":")[2] or None


def with_reset(message: str, resets_at: int | None) -> str:
    """An error's message, with the Unix time at which the budget resets."""
    return message if resets_at is None else f"{message}{_UNTIL}{resets_at}"


def reset_in(message: str) -> int | None:
    time = message.partition(_UNTIL)[2]
    return int(time) if time.isdigit() else None
