"""The calls that change something. Each returns only once every gate has confirmed or is fenced."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal, TypedDict

from haltgate.client._encoding import Fields, segment
from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._methods import api_method
from haltgate.client._results import CreatedGrant, Receipt
from haltgate.client._times import Duration, When, future_time, milliseconds

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """What every write that returns a receipt takes."""

    reason: str | None
    if_version: int | None
    idempotency_key: str | None
    wait: Duration | None


class WriteMethods:
    _endpoint: Endpoint

    @api_method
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
        per: Duration | None = None,
        warn_at: int | None = None,
        rate: str | None = None,
        burst: int | None = None,
        check_in: Duration | None = None,
        expires: When | None = None,
        review: When | None = None,
        key_sha256: str | None = None,
        idempotency_key: str | None = None,
        wait: Duration | None = None,
    ) -> Steps[CreatedGrant]:
        """Creates a grant. Under a grant's key this delegates: the new grant is that one's child.

        A root needs an `owner`. A child has its parent's owner and models unless given others.
        Limits are written as for the command: `per="month"`, `rate="60k/min"`, `check_in="30s"`.
        """
        body = {
            "name": name,
            "owner": owner,
            "parent": parent,
            "purpose": purpose,
            "models": _listed(models),
            "labels": dict(labels or {}),
            "budget": budget,
            **_limits(per, warn_at, rate, burst, check_in),
            "expires": future_time("expires", expires),
            "review": future_time("review", review),
            "key_sha256": key_sha256,
        }
        return self._endpoint.write(
            CreatedGrant, "grants", body, idempotency_key=idempotency_key, wait=wait
        )

    @api_method
    def revoke(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Stops a grant and all below it, for good."""
        return self._write_to_grant(name, "revoke", {}, options)

    @api_method
    def complete(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """`revoke`, recorded as work that is done."""
        return self._write_to_grant(name, "complete", {}, options)

    @api_method
    def pause(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Holds a grant and all below it."""
        return self._write_to_grant(name, "pause", {}, options)

    @api_method
    def resume(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Ends a grant's own pause."""
        return self._write_to_grant(name, "resume", {}, options)

    @api_method
    def rotate(
        self,
        name: str,
        *,
        keep_permits: bool = False,
        keep_children: bool = False,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """Issues the receipt's `key`, and ends the old key's requests and delegated children."""
        body = {"keep_permits": keep_permits, "keep_children": keep_children}
        return self._write_to_grant(name, "rotate", body, options)

    @api_method
    def extend(self, name: str, expires: When, **options: Unpack[Options]) -> Steps[Receipt]:
        """Moves the expiry. A duration counts from now, and "never" removes it."""
        return self._write_to_grant(
            name, "extend", {"expires": future_time("expires", expires)}, options
        )

    @api_method
    def renew(
        self, name: str, review: When | None = None, **options: Unpack[Options]
    ) -> Steps[Receipt]:
        """Sets the next review, by default after the last interval. "never" removes it."""
        return self._write_to_grant(
            name, "renew", {"review": future_time("review", review)}, options
        )

    @api_method
    def top_up(self, name: str, tokens: int, **options: Unpack[Options]) -> Steps[Receipt]:
        """Adds to the budget: for this period only, if it has one."""
        return self._write_to_grant(name, "top-up", {"tokens": tokens}, options)

    @api_method
    def set_budget(
        self, name: str, tokens: int | Literal["unlimited"], **options: Unpack[Options]
    ) -> Steps[Receipt]:
        """Replaces the budget, or removes it."""
        body: Fields = {"unlimited": True} if tokens == "unlimited" else {"tokens": tokens}
        return self._write_to_grant(name, "set-budget", body, options)

    @api_method
    def edit(
        self,
        name: str,
        *,
        models: Collection[str] | None = None,
        labels: Mapping[str, str | None] | None = None,
        purpose: str | None = None,
        budget: int | Literal["unlimited"] | None = None,
        per: Duration | None = None,
        warn_at: int | None = None,
        rate: str | None = None,
        burst: int | None = None,
        check_in: Duration | None = None,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """Changes what is given. "none" removes a period, a rate or a check-in, and None a label.

        `models` is the whole list, and an empty one is all that the parent has. Taking a model
        away stops the requests that run it.
        """
        own: Fields = {"unlimited": True} if budget == "unlimited" else {"budget": budget}
        body = {
            "models": _listed(models),
            "labels": {key: value or "" for key, value in (labels or {}).items()},
            "purpose": purpose,
            **own,
            **_limits(per, warn_at, rate, burst, check_in),
        }
        return self._write_to_grant(name, "edit", body, options)

    @api_method
    def transfer(self, name: str, owner: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Hands a grant to a new owner. Its key stays."""
        return self._write_to_grant(name, "transfer", {"owner": owner}, options)

    @api_method
    def release(
        self, name: str, *, tree: bool = False, **options: Unpack[Options]
    ) -> Steps[Receipt]:
        """Ends the quarantine that follows a restore, and with `tree` that of all below it."""
        return self._write_to_grant(name, "release", {"tree": tree}, options)

    @api_method
    def archive(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Leaves an ended grant out of lists, and keeps its details."""
        return self._write_to_grant(name, "archive", {}, options)

    @api_method
    def erase(self, name: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Removes an ended grant's stored details, for good."""
        return self._write_to_grant(name, "erase", {}, options)

    @api_method
    def revoke_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """Revokes, in one write, every grant that has this owner and all of these labels."""
        return self._write_to_selection("revoke", owner, labels, options)

    @api_method
    def pause_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """`pause`, for every grant that matches."""
        return self._write_to_selection("pause", owner, labels, options)

    @api_method
    def resume_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """`resume`, for every grant that matches."""
        return self._write_to_selection("resume", owner, labels, options)

    @api_method
    def release_matching(
        self,
        *,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Steps[Receipt]:
        """`release`, for every grant that matches."""
        return self._write_to_selection("release", owner, labels, options)

    @api_method
    def pause_all(self, **options: Unpack[Options]) -> Steps[Receipt]:
        """Holds every grant, with a switch of its own."""
        return self._write("fleet/pause", {}, options)

    @api_method
    def resume_all(self, **options: Unpack[Options]) -> Steps[Receipt]:
        """Undoes `pause_all`. Single pauses and quarantines stay."""
        return self._write("fleet/resume", {}, options)

    @api_method
    def pause_model(self, model: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Holds every request that runs this model, whatever its grant."""
        # `None` would be left out of the request, which would then pause the whole fleet.
        return self._write("fleet/pause", {"model": model or ""}, options)

    @api_method
    def resume_model(self, model: str, **options: Unpack[Options]) -> Steps[Receipt]:
        """Undoes `pause_model`."""
        return self._write("fleet/resume", {"model": model or ""}, options)

    def _write_to_grant(
        self, name: str, action: str, body: Fields, options: Options
    ) -> Steps[Receipt]:
        return self._write(f"grants/{segment(name)}/{action}", body, options)

    def _write_to_selection(
        self, action: str, owner: str | None, labels: Mapping[str, str] | None, options: Options
    ) -> Steps[Receipt]:
        selector = {"owner": owner, "labels": dict(labels or {})}
        return self._write(f"selections/{action}", selector, options)

    def _write(self, route: str, body: Fields, options: Options) -> Steps[Receipt]:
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


def _listed(models: Collection[str] | None) -> Collection[str] | None:
    # A bare name is sent as it is, to be refused, and not split into letters.
    return models if models is None or isinstance(models, str) else sorted(models)


def _limits(
    per: Duration | None,
    warn_at: int | None,
    rate: str | None,
    burst: int | None,
    check_in: Duration | None,
) -> Fields:
    def text(field: str, duration: Duration | None) -> str | None:
        if duration is None or isinstance(duration, str):
            return duration
        return f"{milliseconds(field, duration)}ms"

    times = {"per": text("per", per), "check_in": text("check_in", check_in)}
    return {**times, "warn_at": warn_at, "rate": rate, "burst": burst}
