"""Manages grants and approvals over the control plane's HTTP API.

client = haltgate.Client()
agent = client.create_grant("agent-7", owner="ana", budget=100_000, expires="2h")
client.revoke(agent.name, reason="looping")  # returns once no gate allows it
"""

from haltgate.client._actions import Action, AsyncAction
from haltgate.client._clients import AsyncClient, Client
from haltgate.client._errors import (
    ActionDenied,
    Busy,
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
from haltgate.client._requests import Environment
from haltgate.client._results import (
    ActionList,
    Approval,
    AuditEntry,
    CreatedGrant,
    Fleet,
    GateInfo,
    GateOutcome,
    Grant,
    Identity,
    ListedAction,
    Preview,
    Receipt,
    StoppedActions,
    ToolCall,
    Verification,
)

__all__ = [
    "Action",
    "ActionDenied",
    "ActionList",
    "Approval",
    "AsyncAction",
    "AsyncClient",
    "AuditEntry",
    "Busy",
    "Client",
    "ClientError",
    "ConfigError",
    "Conflict",
    "CreatedGrant",
    "Environment",
    "Fleet",
    "Forbidden",
    "GateInfo",
    "GateOutcome",
    "Grant",
    "Identity",
    "Incomplete",
    "Invalid",
    "LimitExceeded",
    "ListedAction",
    "NotFound",
    "OutcomeUnknown",
    "Preview",
    "Receipt",
    "Refused",
    "StoppedActions",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "Verification",
    "VersionMismatch",
]
