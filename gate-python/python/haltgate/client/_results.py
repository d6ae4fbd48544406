"""What the API answers. Unknown fields are ignored and states stay text, so it can add to both."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Who brought a state about, when and why. One that time or a limit did has only `since`."""

    since: datetime | None = None
    receipt: int | None = None
    by: str | None = None
    action: str | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Hold:
    """Something that keeps a grant from running."""

    #: The grant that imposes it, or "*" for a switch of the fleet.
    source: str
    state: str
    #: Why, and what ends it.
    detail: str


@dataclass(frozen=True, kw_only=True)
class Grant:
    """The authority to generate. Its counts cover the grants below it too."""

    #: The whole path, or "id:HEX" once erased.
    name: str
    id: str
    parent: str | None
    #: Its own state or an ancestor's, whichever is more restricted.
    state: str
    #: The ancestor that imposes `state`, or "*" for the fleet's switch.
    state_from: str | None
    #: For any state but "active": why it is in it, and what ends it.
    state_detail: str | None = None
    state_cause: Cause | None = None
    version: int
    owner: str
    purpose: str | None
    #: Empty means every model.
    models: tuple[str, ...]
    labels: Mapping[str, str] = field(hash=False)
    budget: int | None
    #: The budget's period, what is used of it, and when it ends.
    per: str | None = None
    period_used: int | None = None
    resets_at: datetime | None = None
    warn_at: int | None = None
    rate: str | None = None
    burst: int | None = None
    check_in: str | None = None
    checked_in_at: datetime | None = None
    spent: int
    #: Held by live gates, and not yet spent.
    lent: int
    #: Held by gates that have gone, and never lent again.
    unaccounted: int
    #: What the tightest budget on or above it still allows.
    remaining: int | None
    created_at: datetime
    expires_at: datetime | None
    review_at: datetime | None
    key_generation: int
    #: Whether its parent's key created it.
    delegated: bool
    #: Those that have not been revoked or completed.
    children: int = 0
    #: Whether it has any that are not archived.
    has_children: bool = False


@dataclass(frozen=True, kw_only=True)
class CreatedGrant(Grant):
    """A new grant, with the key that is never shown again."""

    #: None when an existing key was adopted.
    key: str | None = field(repr=False)
    complete: bool
    #: The id of its receipt.
    receipt: int


@dataclass(frozen=True, kw_only=True)
class GateOutcome:
    """What a write achieved at one gate."""

    gate: str
    id: str
    #: "confirmed", "fenced", "pending" or "observing".
    outcome: str
    latency_us: int | None
    #: Requests that were open when the stop reached this gate.
    cut: int | None
    #: Of those, how many the engine has yet to end.
    open: int | None


@dataclass(frozen=True, kw_only=True)
class CutRequest:
    """A request that a stop reached."""

    gate: str
    grant: str
    model: str | None
    #: What the engine calls it.
    request_id: str | None


@dataclass(frozen=True, kw_only=True)
class ListedAction:
    """An action on a stop's receipt."""

    id: str
    grant: str
    tool: str
    state: str


@dataclass(frozen=True, kw_only=True)
class ActionList:
    """How many actions there are of one kind, and the newest 100."""

    count: int
    actions: tuple[ListedAction, ...]


@dataclass(frozen=True, kw_only=True)
class StoppedActions:
    """What had become of the actions of the grants that a stop reached."""

    done: ActionList
    #: Claimed, with no outcome. A stop cannot interrupt a tool.
    under_way: ActionList
    cancelled: ActionList


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a write achieved. It is true only if it is complete."""

    #: The write's revision in the audit trail.
    id: int
    action: str
    at: datetime
    actor: str
    reason: str | None
    #: The model that it paused or resumed.
    model: str | None = None
    #: Whether every gate has confirmed or is fenced. A stop that met an observer never is.
    complete: bool
    #: How many of the gates enforce nothing.
    observers: int = 0
    #: The first 1,000 of the grants affected.
    grants: tuple[str, ...]
    grants_affected: int
    #: The version that the write gave its grant, its selection or the fleet's switch.
    version: int | None
    tokens_spent: int
    #: With more than 32 gates, only the slowest, and those that did not confirm or cut something.
    gates: tuple[GateOutcome, ...]
    #: How many more gates have confirmed.
    gates_unlisted: int = 0
    #: Whether the control plane stopped before it had stored what each gate did.
    gates_unknown: bool = False
    #: How many gates were lost already, and the names of the first eight.
    gates_lost: int = 0
    lost_gates: tuple[str, ...] = ()
    #: For a write that loosens, such as a resume: what holds its grants now.
    still_held: tuple[Hold, ...] = ()
    #: Up to 32 of each gate's, and 100 in all.
    requests: tuple[CutRequest, ...] = ()
    notice: str | None
    #: Present for a stop.
    actions: StoppedActions | None = None
    #: The new key, from `rotate`.
    key: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.complete


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What a write by selector would affect. Pass `version` on as its `if_version`."""

    action: str
    version: int
    #: The first 1,000 of the grants that match, and of those below them.
    grants: tuple[str, ...]
    grants_affected: int


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """The fleet-wide switch."""

    paused: bool
    paused_models: tuple[str, ...] = ()
    version: int
    lease_ms: int
    revision: int
    #: The receipts of the last 100 stops, oldest first.
    recent_stops: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CheckIn:
    """A check-in that has been stored."""

    name: str
    #: The next is due within this. None if the grant needs none.
    interval_ms: int | None
    #: Whether this ended the grant's hold as "unattended".
    was_unattended: bool


@dataclass(frozen=True, kw_only=True)
class UsageTotal:
    """One row of a report. Its key is empty for tokens with no such owner, model or label."""

    key: str
    tokens: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Who spent what. The span is widened to whole hours or, before the last week, to days."""

    since: datetime
    until: datetime
    by: str
    #: The largest first.
    rows: tuple[UsageTotal, ...]


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Requests that an observer has let through, and that a gate would have refused or held."""

    reason: str
    grant: str | None
    model: str | None
    requests: int


@dataclass(frozen=True, kw_only=True)
class GateInfo:
    """A gate, as the control plane sees it."""

    gate: str
    id: str
    #: "live", "syncing", "silent", "struck_off" or "lost".
    state: str
    state_detail: str | None = None
    state_since: datetime | None = None
    connected: bool
    revision: int | None
    lease_age_ms: int | None
    #: Tokens that it has borrowed, and neither spent nor returned.
    lent: int
    #: The name of its token.
    token: str | None = None
    #: Whether it enforces nothing.
    observes: bool = False
    would_refuse: tuple[Observation, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Whom a token or key belongs to."""

    name: str
    #: A token's role, or "agent" for a grant's key.
    role: str
    #: The grant that a token is confined to.
    under: str | None = None


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """One revision of the log."""

    revision: int
    at: datetime
    actor: str
    reason: str | None
    #: Each has a "kind", and a "name" if it is about a grant.
    events: tuple[Mapping[str, Any], ...] = field(hash=False)
    #: The exact text that is hashed.
    body: str
    hash: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """A check of the log's hash chain. It is true only if the chain is sound."""

    valid: bool
    #: How many entries were past their retention, and so not checked.
    pruned: int = 0
    #: How many entries were found sound, and the hash of the last of them.
    entries: int
    hash: str
    problem: str | None

    def __bool__(self) -> bool:
        return self.valid


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """One concrete action, with the policy's declared fields redacted."""

    tool: str
    arguments: Any = field(hash=False)
    call_id: str
    plan_version: str | None
    effect: str | None
    environment: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class Approval:
    """An agent's request to take an action. It is true only while it can be claimed."""

    id: str
    #: "pending", "approved", "rejected", "expired" or "void"; once claimed, "unknown", then
    #: "succeeded" or "failed".
    state: str
    void_because: str | None
    grant: str
    owner: str
    action: ToolCall
    policy_version: int
    #: Why the policy asked, or did not.
    why: str
    #: The rule that let it go ahead without a person, as "TOOL:LINE".
    rule: str | None = None
    #: The earlier request whose rejection answered this one.
    repeat_of: str | None
    approver: str | None
    backup: str | None
    escalated: bool
    holds_tokens: bool
    has_run_state: bool
    #: The revision of the request.
    revision: int = 0
    requested_at: datetime
    escalates_at: datetime | None = None
    deadline: datetime | None
    decided_by: str | None
    decided_at: datetime | None
    #: Who withdrew it: "token:NAME" or "grant:NAME".
    withdrawn_by: str | None = None
    reassignment: Cause | None = None
    #: What holds its grant, so that it could not be claimed now.
    grant_hold: Hold | None = None
    #: What was said of the decision or, once it is withdrawn, of that.
    reason: str | None
    claim_by: datetime | None
    claimed_at: datetime | None
    #: Whether another process claimed it, or the control plane had restarted by then.
    resumed: bool
    #: What was said of the outcome.
    detail: str | None

    def __bool__(self) -> bool:
        return self.state == "approved"


@dataclass(frozen=True)
class ApprovalPage:
    approvals: list[Approval]
    next: int | None


@dataclass(frozen=True)
class RunState:
    state: Any


@dataclass(frozen=True)
class Gates:
    gates: list[GateInfo]


@dataclass(frozen=True)
class GrantPage:
    grants: list[Grant]
    next: str | None


@dataclass(frozen=True)
class AuditPage:
    entries: list[AuditEntry]
    next: int
    head: int
