"""The calls that change something. Each returns only once every gate has confirmed or is fenced."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal, TypedDict

from haltgate.client._calls import call
from haltgate.client._encoding import Fields, segment
from haltgate.client._exchange import Endpoint, Plan
from haltgate.client._results import CreatedGrant, Receipt
from haltgate.client._times import Duration, When, ahead

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """What every write that returns a receipt takes."""

    reason: str | None
    if_version: int | None
    idempotency_key: str | None
    wait: Duration | None


class Writes:
    _endpoint: Endpoint

    @call
    def create_grant(
        self,
        name: str,
        *,
        owner: str | None = None,
        parent: str | None = None,
        purpose: str | None = None,
        models: Collection[str] | None = None,
        labels: Mapping[str, str] | None = None,
        budget: int | None = None,
        expires: When | None = None,
        review: When | None = None,
        key_sha256: str | None = None,
        idempotency_key: str | None = None,
        wait: Duration | None = None,
    ) -> Plan[CreatedGrant]:
        """Creates a grant. Under a grant's key this delegates: the new grant is that one's child.

        A root needs an `owner`. A child has its parent's owner and models unless given others.
        """
        body = {
            "name": name,
            "owner": owner,
            "parent": parent,
            "purpose": purpose,
            # A bare name is sent as it is, to be refused, and not split into letters.
            "models": models if models is None or isinstance(models, str) else sorted(models),
            "labels": dict(labels or {}),
            "budget": budget,
            "expires": ahead("expires", expires),
            "review": ahead("review", review),
            "key_sha256": key_sha256,
        }
        return self._endpoint.write(
            CreatedGrant, "grants", body, idempotency_key=idempotency_key, wait=wait
        )

    @call
    def revoke(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Stops a grant and all below it, for good."""
        return self._act(name, "revoke", {}, options)

    @call
    def complete(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """`revoke`, recorded as work that is done."""
        return self._act(name, "complete", {}, options)

    @call
    def pause(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Holds a grant and all below it."""
        return self._act(name, "pause", {}, options)

    @call
    def resume(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Ends a grant's own pause."""
        return self._act(name, "resume", {}, options)

    @call
    def rotate(
        self,
        name: str,
        *,
        keep_permits: bool = False,
        keep_children: bool = False,
        **options: Unpack[Options],
    ) -> Plan[Receipt]:
        """Issues the receipt's `key`, and ends the old key's requests and delegated children."""
        body = {"keep_permits": keep_permits, "keep_children": keep_children}
        return self._act(name, "rotate", body, options)

    @call
    def extend(self, name: str, expires: When, **options: Unpack[Options]) -> Plan[Receipt]:
        """Moves the expiry. A duration counts from now, and "never" removes it."""
        return self._act(name, "extend", {"expires": ahead("expires", expires)}, options)

    @call
    def renew(
        self, name: str, review: When | None = None, **options: Unpack[Options]
    ) -> Plan[Receipt]:
        """Sets the next review, by default after the last interval. "never" removes it."""
        return self._act(name, "renew", {"review": ahead("review", review)}, options)

    @call
    def top_up(self, name: str, tokens: int, **options: Unpack[Options]) -> Plan[Receipt]:
        """Adds to the budget."""
        return self._act(name, "top-up", {"tokens": tokens}, options)

    @call
    def set_budget(
        self, name: str, tokens: int | Literal["unlimited"], **options: Unpack[Options]
    ) -> Plan[Receipt]:
        """Replaces the budget, or removes it."""
        body: Fields = {"unlimited": True} if tokens == "unlimited" else {"tokens": tokens}
        return self._act(name, "set-budget", body, options)

    @call
    def transfer(self, name: str, owner: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Hands a grant to a new owner. Its key stays."""
        return self._act(name, "transfer", {"owner": owner}, options)

    @call
    def release(
        self, name: str, *, tree: bool = False, **options: Unpack[Options]
    ) -> Plan[Receipt]:
        """Ends the quarantine that follows a restore, and with `tree` that of all below it."""
        return self._act(name, "release", {"tree": tree}, options)

    @call
    def archive(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Leaves an ended grant out of lists, and keeps its details."""
        return self._act(name, "archive", {}, options)

    @call
    def erase(self, name: str, **options: Unpack[Options]) -> Plan[Receipt]:
        """Removes an ended grant's stored details, for good."""
        return self._act(name, "erase", {}, options)

    @call
    def revoke_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Plan[Receipt]:
        """Revokes, in one write, every grant that has this owner and all of these labels."""
        return self._select("revoke", owner, labels, options)

    @call
    def pause_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Plan[Receipt]:
        """`pause`, for every grant that matches."""
        return self._select("pause", owner, labels, options)

    @call
    def resume_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Plan[Receipt]:
        """`resume`, for every grant that matches."""
        return self._select("resume", owner, labels, options)

    @call
    def release_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Plan[Receipt]:
        """`release`, for every grant that matches."""
        return self._select("release", owner, labels, options)

    @call
    def pause_all(self, **options: Unpack[Options]) -> Plan[Receipt]:
        """Holds every grant, with a switch of its own."""
        return self._change("fleet/pause", {}, options)

    @call
    def resume_all(self, **options: Unpack[Options]) -> Plan[Receipt]:
        """Undoes `pause_all`. Single pauses and quarantines stay."""
        return self._change("fleet/resume", {}, options)

    def _act(self, name: str, action: str, body: Fields, options: Options) -> Plan[Receipt]:
        return self._change(f"grants/{segment(name)}/{action}", body, options)

    def _select(
        self, action: str, owner: str | None, labels: Mapping[str, str] | None, options: Options
    ) -> Plan[Receipt]:
        selector = {"owner": owner, "labels": dict(labels or {})}
        return self._change(f"selections/{action}", selector, options)

    def _change(self, route: str, body: Fields, options: Options) -> Plan[Receipt]:
        # An ignored `dry_run` or a misspelt `if_version` would make a write that was not meant.
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return self._endpoint.write(
            Receipt,
            route,
            {**body, "reason": options.get("reason"), "if_version": options.get("if_version")},
            idempotency_key=options.get("idempotency_key"),
            wait=options.get("wait"),
        )
