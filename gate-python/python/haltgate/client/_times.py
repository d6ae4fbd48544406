"""Python's times, as the API spells them."""

import re
from datetime import date, datetime, timedelta, timezone

from haltgate.client._errors import Invalid

#: A duration ("2h"), a date, or a time with its zone.
When = str | timedelta | date
#: A number is in seconds.
Duration = str | timedelta | float

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TERM = re.compile(r"(\d+)(ms|[smhdw])\s*")
_DATE = re.compile(r"\s*\d{4}-")


def milliseconds(field: str, duration: Duration) -> int:
    try:
        if isinstance(duration, timedelta):
            seconds = duration.total_seconds()
        else:
            seconds = _parse(duration) if isinstance(duration, str) else duration
        if seconds >= 0:
            return round(seconds * 1000)
    except (ValueError, OverflowError):
        pass
    raise Invalid(f"{field} must be a duration of zero or more, such as 500ms, 90s, 2h or 7d")


def future_time(field: str, when: When | None) -> str | None:
    """A duration is left for the control plane to count, so that a repeat is the same request."""
    if isinstance(when, timedelta):
        return f"{milliseconds(field, when)}ms"
    if isinstance(when, datetime) and when.utcoffset() is None:
        raise Invalid(f"{field} has no time zone; give it one, such as timezone.utc")
    return when.isoformat() if isinstance(when, date) else when


def past_time(field: str, when: When | None) -> str | None:
    """A duration is fixed here, or the window would slide from page to page."""
    if isinstance(when, timedelta) or (isinstance(when, str) and not _DATE.match(when)):
        now = datetime.now(timezone.utc).timestamp()
        when = datetime.fromtimestamp(max(0, now - milliseconds(field, when) / 1000), timezone.utc)
    return future_time(field, when)


def _parse(text: str) -> float:
    if not re.fullmatch(f"(?:{_TERM.pattern})+", text):
        raise ValueError
    return sum(int(count) * _SECONDS[unit] for count, unit in _TERM.findall(text))
