"""What the front end and the scheduler say to each other, over SGLang's own messages."""

import json
from typing import Any, NamedTuple

from haltgate._kit.scheduler_gate import Refusal
from haltgate._kit.stamps import Stamp

_MARK = "haltgate:"
_ERROR_TYPE = "haltgate"


class Admission(NamedTuple):
    """It travels in place of `lora_name`, which every request has and only the scheduler reads."""

    stamp: Stamp | None = None
    salt: str = ""
    #: A health check or a warm-up, whose output goes to no client.
    is_own: bool = False

    def attach_to(self, message: Any) -> None:
        message.lora_name = _MARK + json.dumps([*self, message.lora_name])

    @classmethod
    def take_from(cls, message: Any) -> "Admission":
        if not (message.lora_name or "").startswith(_MARK):
            return cls()
        stamp, salt, is_own, message.lora_name = json.loads(message.lora_name.removeprefix(_MARK))
        return cls(stamp and Stamp(*stamp), salt, is_own)


def abort_fields(refusal: Refusal) -> dict[str, str]:
    """Those of a `FINISH_ABORT`. With no status, SGLang hands it on like any other output."""
    return {"message": json.dumps(refusal), "err_type": _ERROR_TYPE}


def refusal_in(finish_reason: object) -> Refusal | None:
    if isinstance(finish_reason, dict) and finish_reason.get("err_type") == _ERROR_TYPE:
        return Refusal(*json.loads(finish_reason["message"]))
    return None
