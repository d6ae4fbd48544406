"""A stand-in for a server's dicts of stored responses, where each grant sees only its own."""

import asyncio
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Generic, TypeVar

from haltgate._kit.calls import Call, require_call

Value = TypeVar("Value")


class GrantStore(MutableMapping[str, Value], Generic[Value]):
    """`stored(value, owner)` and `read(owner, reader)` run at each write and each read."""

    def __init__(
        self,
        stored: Callable[[Value, Call], None] | None = None,
        read: Callable[[Call, Call], None] | None = None,
    ) -> None:
        #: By key, and then by grant.
        self._entries: dict[str, dict[str, tuple[Value, Call]]] = {}
        self._stored = stored
        self._read = read

    def __getitem__(self, key: str) -> Value:
        reader = require_call()
        value, owner = self._entries[key][self._holder_of(key, reader)]
        if self._read is not None:
            self._read(owner, reader)
        return value

    def __setitem__(self, key: str, value: Value) -> None:
        owner = require_call()
        self._entries.setdefault(key, {})[owner.grant] = (value, owner)
        if self._stored is not None:
            self._stored(value, owner)

    def __delitem__(self, key: str) -> None:
        del self._entries[key][self._holder_of(key, require_call())]
        if not self._entries[key]:
            del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        own = require_call().grant
        return iter([key for key, holders in self._entries.items() if own in holders])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _holder_of(self, key: str, reader: Call) -> str:
        holders = self._entries[key]
        # An observer may have stored it before it knew the key.
        if reader.grant not in holders and reader.may_reach_others():
            return next(iter(holders))
        return reader.grant


def separate_responses(serving: Any) -> None:
    """For the object that serves `/v1/responses`, which is much the same in vLLM and SGLang."""
    serving.response_store = GrantStore(stored=_fail_with_call)
    serving.msg_store = GrantStore()
    serving.background_tasks = GrantStore(stored=_cancel_with_call)


def _fail_with_call(response: Any, call: Call) -> None:
    # A server leaves a background response as queued when the engine ends it.
    if response.status == "queued":
        call.on_refusal(lambda _: setattr(response, "status", "failed"))


def _cancel_with_call(task: "asyncio.Task[None]", call: Call) -> None:
    call.continue_in(task)
