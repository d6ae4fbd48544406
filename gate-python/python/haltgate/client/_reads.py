"""The calls that change nothing."""

from collections.abc import Mapping
from typing import Literal

from haltgate.client._encoding import Fields, segment
from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._errors import Invalid
from haltgate.client._methods import Page, api_method, paged_api_method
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
    Usage,
    Verification,
)
from haltgate.client._times import When, past_time

# Short enough that a proxy in between does not take the request for dead.
_FOLLOW_WAIT_S = 20
# Verifying takes longer as the log grows.
_VERIFY_WAIT_S = 30 * 60


class ReadMethods:
    _endpoint: Endpoint

    @api_method
    def whoami(self) -> Steps[Identity]:
        """The name and role of the token or key in use."""
        return self._endpoint.read(Identity, "whoami")

    @api_method
    def grant(self, name: str) -> Steps[Grant]:
        """One grant, by its whole path or by "id:HEX"."""
        return self._endpoint.read(Grant, f"grants/{segment(name)}")

    @paged_api_method
    def grants(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        state: str | None = None,
        under: str | None = None,
        page_size: int | None = None,
    ) -> Steps[Page[Grant]]:
        """Iterates over the grants that match every filter, in the order of their names."""
        labels = dict(labels or {})
        # The route takes one label, so `_grant_page` tests the rest.
        label = next((f"{key}={value}" for key, value in labels.items()), None)
        query = {"owner": owner, "label": label, "state": state, "under": under, "limit": page_size}
        return self._grant_page(query, labels)

    @api_method
    def preview(
        self,
        action: Literal["pause", "resume", "revoke", "release"],
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Steps[Preview]:
        """What `revoke_matching` or its like would affect."""
        selector = {"owner": owner, "labels": dict(labels or {})}
        return self._endpoint.dry_run(Preview, f"selections/{segment(action)}", selector)

    @api_method
    def fleet(self) -> Steps[Fleet]:
        """The switch that `pause_all` and `resume_all` set."""
        return self._endpoint.read(Fleet, "fleet")

    @api_method
    def gates(self) -> Steps[list[GateInfo]]:
        """Every gate that the control plane knows."""
        return (yield from self._endpoint.read(Gates, "gates")).gates

    @api_method
    def receipt(self, id: int) -> Steps[Receipt]:
        """An earlier write's receipt, brought up to date. It is false while it is incomplete."""
        return self._endpoint.read(Receipt, f"receipts/{segment(str(id))}")

    @paged_api_method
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
    ) -> Steps[Page[AuditEntry]]:
        """Iterates over the audit trail after revision `after`, and with `follow` waits for more.

        A duration counts back from now. `usage` adds the entries that only record loans and usage.
        """
        if follow and until is not None:
            raise Invalid("follow never ends, so it cannot be used with until")
        query = {
            "grant": grant,
            "actor": actor,
            "kind": kind,
            "since": past_time("since", since),
            "until": past_time("until", until),
            "after": after,
            "usage": "true" if usage else None,
        }
        return self._audit_page(query, follow, end=None)

    @api_method
    def usage(
        self, since: When, until: When | None = None, *, by: str = "grant", under: str | None = None
    ) -> Steps[Usage]:
        """Who spent what, by "grant", "owner", "model", "team" or "label:KEY".

        A duration counts back from now.
        """
        query = {"since": past_time("since", since), "until": past_time("until", until), "by": by}
        return self._endpoint.read(Usage, "usage", {**query, "under": under})

    @api_method
    def verify_audit(self) -> Steps[Verification]:
        """Checks the log's hash chain. The answer is false if it is broken."""
        return self._endpoint.read(Verification, "audit/verify", extra_s=_VERIFY_WAIT_S)

    def _grant_page(self, query: Fields, labels: Mapping[str, str]) -> Steps[Page[Grant]]:
        page = yield from self._endpoint.read(GrantPage, "grants", query)
        grants = [grant for grant in page.grants if labels.items() <= grant.labels.items()]
        if page.next is None:
            return Page(grants, None)
        return Page(grants, self._grant_page({**query, "after": page.next}, labels))

    def _audit_page(self, query: Fields, follow: bool, end: int | None) -> Steps[Page[AuditEntry]]:
        wait_s = _FOLLOW_WAIT_S if follow else 0
        query = {**query, "wait_ms": wait_s * 1000}
        page = yield from self._endpoint.read(AuditPage, "audit", query, extra_s=wait_s)
        # A busy log never stops growing, so a listing ends at the head that it first saw.
        end = page.head if end is None else end
        if page.next >= end and not follow:
            return Page(page.entries, None)
        return Page(page.entries, self._audit_page({**query, "after": page.next}, follow, end))
