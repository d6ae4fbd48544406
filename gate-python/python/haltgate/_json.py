"""Reads JSON that another parser will read too."""

import json
from typing import Any


def loads_unambiguous(text: str | bytes | bytearray) -> Any:
    """Raises `ValueError` if an object repeats a key: parsers disagree on which value counts."""
    return json.loads(text, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("an object repeats a key")
    return fields
