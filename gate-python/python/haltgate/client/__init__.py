"""Manages and delegates grants over the control plane's HTTP API.

client = haltgate.Client()
agent = client.create_grant("agent-7", owner="ana", budget=100_000, expires="2h")
client.revoke(agent.name, reason="looping")  # returns once no gate allows it
"""

from haltgate.client._clients import AsyncClient, Client
from haltgate.client._errors import (
    ClientError,
    ConfigError,
    Conflict,
    Forbidden,
    Incomplete,
    Invalid,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    Refused,
    Unauthenticated,
    Unavailable,
    Unreachable,
    VersionMismatch,
)
from haltgate.client._results import (
    AuditEntry,
    CreatedGrant,
    Fleet,
    GateInfo,
    GateOutcome,
    Grant,
    Identity,
    Preview,
    Receipt,
    Verification,
)

__all__ = [
    "AsyncClient",
    "AuditEntry",
    "Client",
    "ClientError",
    "ConfigError",
    "Conflict",
    "CreatedGrant",
    "Fleet",
    "Forbidden",
    "GateInfo",
    "GateOutcome",
    "Grant",
    "Identity",
    "Incomplete",
    "Invalid",
    "LimitExceeded",
    "NotFound",
    "OutcomeUnknown",
    "Preview",
    "Receipt",
    "Refused",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "Verification",
    "VersionMismatch",
]
