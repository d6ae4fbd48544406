"""A paused run of the OpenAI Agents SDK, as it is stored with a request.

It is stored as one text, in which no control plane changes a field or a number. A resumed tool
gets the values that the first process had, or the resume is refused.
"""

import json
from typing import Any

from haltgate._errors import SetupError
from haltgate.client._requests import as_json

Run = dict[str, Any]

_CONTEXT_IS_LOST = (
    "the stored run does not have its context's real values, so it was not resumed: "
    "pass them, as `resume(agent, approval_id, context=...)`"
)


def pack(run: Run, asked: dict[str, str]) -> list[object]:
    """`asked` has the approval of each call id."""
    plain: Any = as_json("the run", run)
    text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    is_context_exact = plain["context"]["context"] == run["context"]["context"]
    return [text, list(asked.items()), is_context_exact]


def unpack(stored: list[Any], *, has_context: bool) -> tuple[Run, dict[str, str]]:
    """`has_context` says that the caller replaces the run's own."""
    if isinstance(stored[0], dict):
        stored = _from_fields(*stored)
    text, asked, is_context_exact = stored
    run = json.loads(text)
    # The SDK stores an object as a dict, with its secrets starred, or not at all.
    was_object = run["context"]["context_meta"]["requires_deserializer"]
    if not has_context and (was_object or not is_context_exact):
        raise SetupError(_CONTEXT_IS_LOST)
    return run, dict(asked)


def _from_fields(fields: Run, asked: list[Any]) -> list[Any]:
    """A run that release 0.1 stored: the SDK's keys have a prefix, and the rest were redacted."""
    redacted: set[str] = set()

    def restore(marked: dict[str, Any]) -> dict[str, Any]:
        for key in ("sdk:context", "sdk:tool_input", "sdk:custom_data"):
            is_wrapper = key == "sdk:context" and "sdk:context_meta" not in marked
            if not is_wrapper and "[redacted]" in json.dumps(marked.get(key)):
                redacted.add(key)
        return {key.removeprefix("sdk:"): value for key, value in marked.items()}

    run = json.loads(json.dumps(fields), object_hook=restore)
    if redacted - {"sdk:context"}:
        raise SetupError("fields of the stored run were redacted, so it cannot be resumed")
    return [json.dumps(run), asked, not redacted]
