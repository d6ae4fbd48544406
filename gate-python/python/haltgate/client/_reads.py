"""The calls that change nothing."""

from collections.abc import Mapping
from typing import Literal

from haltgate.client._calls import Page, call, paged
from haltgate.client._encoding import Fields, segment
from haltgate.client._errors import Invalid
from haltgate.client._exchange import Endpoint, Plan
from haltgate.client._results import (
    AuditEntry,
    AuditPage,
    Fleet,
    GateInfo,
    Gates,
    Grant,
    GrantPage,
    Identity,
    Preview,
    Receipt,
    Verification,
)
from haltgate.client._times import When, ago

# Short enough that a proxy in between does not take the request for dead.
_FOLLOW_WAIT_S = 20
# Verifying takes longer as the log grows.
_VERIFY_WAIT_S = 30 * 60


class Reads:
    _endpoint: Endpoint

    @call
    def whoami(self) -> Plan[Identity]:
        """The name and role of the token or key in use."""
        return self._endpoint.read(Identity, "whoami")

    @call
    def grant(self, name: str) -> Plan[Grant]:
        """One grant, by its whole path or by "id:HEX"."""
        return self._endpoint.read(Grant, f"grants/{segment(name)}")

    @paged
    def grants(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        state: str | None = None,
        under: str | None = None,
        page_size: int | None = None,
    ) -> Plan[Page[Grant]]:
        """Iterates over the grants that match every filter, in the order of their names."""
        labels = dict(labels or {})
        # The route takes one label, so `_grant_page` tests the rest.
        label = next((f"{key}={value}" for key, value in labels.items()), None)
        query = {"owner": owner, "label": label, "state": state, "under": under, "limit": page_size}
        return self._grant_page(query, labels)

    @call
    def preview(
        self,
        action: Literal["pause", "resume", "revoke", "release"],
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Plan[Preview]:
        """What `revoke_matching` or its like would affect."""
        selector = {"owner": owner, "labels": dict(labels or {})}
        return self._endpoint.dry_run(Preview, f"selections/{segment(action)}", selector)

    @call
    def fleet(self) -> Plan[Fleet]:
        """The switch that `pause_all` and `resume_all` set."""
        return self._endpoint.read(Fleet, "fleet")

    @call
    def gates(self) -> Plan[list[GateInfo]]:
        """Every gate that the control plane knows."""
        return (yield from self._endpoint.read(Gates, "gates")).gates

    @call
    def receipt(self, id: int) -> Plan[Receipt]:
        """An earlier write's receipt, brought up to date. It is false while it is incomplete."""
        return self._endpoint.read(Receipt, f"receipts/{segment(str(id))}")

    @paged
    def audit(
        self,
        *,
        grant: str | None = None,
        actor: str | None = None,
        kind: str | None = None,
        since: When | None = None,
        until: When | None = None,
        after: int = 0,
        usage: bool = False,
        follow: bool = False,
    ) -> Plan[Page[AuditEntry]]:
        """Iterates over the audit trail after revision `after`, and with `follow` waits for more.

        A duration counts back from now. `usage` adds the entries that only record loans and usage.
        """
        if follow and until is not None:
            raise Invalid("follow never ends, so it cannot be used with until")
        query = {
            "grant": grant,
            "actor": actor,
            "kind": kind,
            "since": ago("since", since),
            "until": ago("until", until),
            "after": after,
            "usage": "true" if usage else None,
        }
        return self._audit_page(query, follow, end=None)

    @call
    def verify_audit(self) -> Plan[Verification]:
        """Checks the log's hash chain. The answer is false if it is broken."""
        return self._endpoint.read(Verification, "audit/verify", extra_s=_VERIFY_WAIT_S)

    def _grant_page(self, query: Fields, labels: Mapping[str, str]) -> Plan[Page[Grant]]:
        page = yield from self._endpoint.read(GrantPage, "grants", query)
        grants = [grant for grant in page.grants if labels.items() <= grant.labels.items()]
        if page.next is None:
            return Page(grants, None)
        return Page(grants, self._grant_page({**query, "after": page.next}, labels))

    def _audit_page(self, query: Fields, follow: bool, end: int | None) -> Plan[Page[AuditEntry]]:
        wait_s = _FOLLOW_WAIT_S if follow else 0
        query = {**query, "wait_ms": wait_s * 1000}
        page = yield from self._endpoint.read(AuditPage, "audit", query, extra_s=wait_s)
        # A busy log never stops growing, so a listing ends at the head that it first saw.
        end = page.head if end is None else end
        if page.next >= end and not follow:
            return Page(page.entries, None)
        return Page(page.entries, self._audit_page({**query, "after": page.next}, follow, end))
