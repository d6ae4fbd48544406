"""The calls with which people read and decide agents' requests."""

from haltgate.client._encoding import Fields, segment
from haltgate.client._endpoint import Endpoint, Steps
from haltgate.client._methods import Page, api_method, paged_api_method
from haltgate.client._results import Approval, ApprovalPage


class ApprovalMethods:
    _endpoint: Endpoint

    @api_method
    def approval(self, id: str) -> Steps[Approval]:
        """One request, and what has become of it."""
        return self._endpoint.read(Approval, route(id))

    @paged_api_method
    def approvals(
        self,
        *,
        state: str | None = None,
        grant: str | None = None,
        approver: str | None = None,
        tool: str | None = None,
        call_id: str | None = None,
    ) -> Steps[Page[Approval]]:
        """Iterates over the requests that match, the newest first. A key sees its own subtree."""
        query = {"state": state, "grant": grant, "approver": approver}
        return self._approval_page({**query, "tool": tool, "call_id": call_id})

    @api_method
    def approve(
        self, id: str, *, reason: str | None = None, idempotency_key: str | None = None
    ) -> Steps[Approval]:
        """Lets an action run, once."""
        body = {"reason": reason}
        return self._endpoint.post(Approval, route(id, "approve"), body, idempotency_key)

    @api_method
    def reject(
        self, id: str, *, reason: str | None = None, idempotency_key: str | None = None
    ) -> Steps[Approval]:
        """Refuses an action, for good within its plan version. The agent can read the reason."""
        body = {"reason": reason}
        return self._endpoint.post(Approval, route(id, "reject"), body, idempotency_key)

    @api_method
    def withdraw(
        self, id: str, *, reason: str | None = None, idempotency_key: str | None = None
    ) -> Steps[Approval]:
        """Makes a pending or approved request void. Raises `Conflict` once it has been claimed."""
        body = {"reason": reason}
        return self._endpoint.post(Approval, route(id, "withdraw"), body, idempotency_key)

    @api_method
    def reassign(
        self, id: str, to: str, *, reason: str | None = None, idempotency_key: str | None = None
    ) -> Steps[Approval]:
        """Hands a request to the approver whose token has that name."""
        body = {"to": to, "reason": reason}
        return self._endpoint.post(Approval, route(id, "reassign"), body, idempotency_key)

    def _approval_page(self, query: Fields) -> Steps[Page[Approval]]:
        page = yield from self._endpoint.read(ApprovalPage, "approvals", query)
        rest = None if page.next is None else self._approval_page({**query, "before": page.next})
        return Page(page.approvals, rest)


def route(id: str, *tail: str) -> str:
    return "/".join(["approvals", segment(id), *tail])
