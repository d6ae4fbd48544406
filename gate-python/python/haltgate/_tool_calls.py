"""What the adapters for agent frameworks share: a tool's action, and what its model is told."""

import hashlib
import json
import secrets

from haltgate.client import ActionDenied, Environment

WITHDRAWAL_REASONS = frozenset({"withdrawn", "approver_revoked"})
# After these the model is told, and goes on.
_REASONS_ABOUT_ONE_ACTION = WITHDRAWAL_REASONS | {
    "rejected",
    "approval_expired",
    "action_changed",
    "already_claimed",
    "restored",
}
# With a suffix, it is within the limit on a call id.
_CALL_ID_CHARACTERS = 48


def version_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def scoped(call_id: str, scope: str | None = None) -> str:
    """Models repeat ids such as `look:0`, so each gets a suffix: by default, a random one."""
    return f"{call_id[:_CALL_ID_CHARACTERS]}:{scope or secrets.token_hex(8)}"


def with_schema(environment: Environment | None, schema_version: str) -> Environment:
    def read() -> dict[str, object]:
        own = environment() if callable(environment) else environment
        return {**(own or {}), "tool_schema_version": schema_version}

    return read


def explain(denial: ActionDenied) -> str:
    """What the model hears of a denial. One that is not about this call is raised again."""
    if denial.reason not in _REASONS_ABOUT_ONE_ACTION:
        raise denial
    return not_made(denial)


def not_made(cause: object) -> str:
    return f"This call was not made now, and must not be repeated ({cause})."
