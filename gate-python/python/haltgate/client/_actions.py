"""An action that an agent has asked to take: blocking, and for asyncio."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

from haltgate._truth import must_be_awaited
from haltgate.client._endpoint import Steps
from haltgate.client._requests import ApprovalRequest, Environment
from haltgate.client._results import Approval
from haltgate.client._times import Duration

if TYPE_CHECKING:
    from haltgate.client._clients import AsyncClient, Client

C = TypeVar("C", "Client", "AsyncClient")


class _Action(Generic[C]):
    def __init__(self, client: C, request: ApprovalRequest) -> None:
        self._client: C = client
        self._request = request

    @property
    def approval(self) -> Approval:
        """All that the control plane last said of it."""
        return self._request.approval

    @property
    def id(self) -> str:
        return self.approval.id

    @property
    def state(self) -> str:
        """As last seen: see `Approval.state`."""
        return self.approval.state

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an action has no truth value, since asking allows nothing: "
            "call `wait()` and then `claim()`, or write `if action is not None:`"
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.state}>"

    def _claim(self, environment: Environment | None) -> Steps[Approval]:
        if environment is not None:
            self._request.action = replace(self._request.action, environment=environment)
        return self._request.claim()


class Action(_Action["Client"]):
    """From `Client.request_action`. Run the tool only after `claim` has returned."""

    def wait(self, timeout: Duration | None = None) -> Approval:
        """Returns once it is no longer pending, or after `timeout`, through any restart."""
        return self._client._run(self._request.wait(timeout))

    def claim(self, *, environment: Environment | None = None) -> Approval:
        """Uses the approval up, or raises `haltgate.Denied`. It does not wait for a decision."""
        return self._client._run(self._claim(environment))

    def finish(self, succeeded: bool = True, detail: str | None = None) -> Approval:
        """Records the outcome. Until then a claimed action shows as "unknown"."""
        return self._client._run(self._request.finish(succeeded, detail))

    def save_run(self, state: object) -> Approval:
        """Stores JSON with the request. `Client.load_run` gives it to any holder of this key."""
        return self._client._run(self._request.save_run(state))


class AsyncAction(_Action["AsyncClient"]):
    """`Action`, for asyncio."""

    @must_be_awaited
    async def wait(self, timeout: Duration | None = None) -> Approval:
        return await self._client._run(self._request.wait(timeout))

    @must_be_awaited
    async def claim(self, *, environment: Environment | None = None) -> Approval:
        return await self._client._run(self._claim(environment))

    @must_be_awaited
    async def finish(self, succeeded: bool = True, detail: str | None = None) -> Approval:
        return await self._client._run(self._request.finish(succeeded, detail))

    @must_be_awaited
    async def save_run(self, state: object) -> Approval:
        return await self._client._run(self._request.save_run(state))
