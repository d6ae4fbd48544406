"""The gate's side of a scheduler: which requests may run, and which outputs may leave.

An output leaves only once it is paid for. One that cannot be paid for yet, during a pause, an
outage or a refill, is deferred here, and its request is not scheduled meanwhile.

An adapter calls `open` for each new request, and then at every step:

1. `check`. It ends the requests in `take_refused`, and schedules none that is `held`.
2. `may_start` for each waiting request that it would schedule, and then `started`.
3. After the model has run, `recheck` and `charge`. It passes what is unpaid to `defer`.
4. `release_deferred`, whose outputs it sends with the rest.

The engine's requests and outputs are opaque here. With several ranks, only the leading one has a
`SchedulerGate`, and it tells the others what is held and refused.
"""

import select
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from haltgate._kit.bills import AUTOMATIC_HOLDS, Bill
from haltgate._kit.stamps import Stamp
from haltgate._native import Batch, Gate, Verdict

#: Requests that share a prompt arrive close together. One that came later would pay again.
MAX_SHARED_PROMPTS = 4096
#: Too brief to be worth a second prefill. While stale, no other request can use the memory either.
_BRIEF_HOLDS = (*AUTOMATIC_HOLDS, "throttled", "stale")
#: A request that a rate keeps waiting for longer gives its memory up, as a paused one does.
LONGEST_THROTTLE_IN_MEMORY_S = 2.0

Id = TypeVar("Id", bound=Hashable)
Request = TypeVar("Request")
Output = TypeVar("Output")


@dataclass
class _DeferredOutput(Generic[Output]):
    output: Output
    tokens: int
    bill: Bill


@dataclass
class _Backlog(Generic[Output]):
    """One request's deferred outputs, oldest first."""

    outputs: deque[_DeferredOutput[Output]] = field(default_factory=deque)
    #: Whether the engine has finished with the request.
    is_complete: bool = False
    #: Since when a rate has kept the first waiting.
    throttled_at: float | None = None


class Refusal(NamedTuple):
    reason: str
    #: As `Permit.resets_at`.
    resets_at: int | None = None


class SchedulerGate(Generic[Id, Request, Output]):
    """`truncate(output, tokens)` leaves only an output's first tokens, for a budget's last."""

    def __init__(self, gate: Gate, truncate: Callable[[Output, int], Output]) -> None:
        self._gate = gate
        self._truncate = truncate
        self._wakeups = gate.wakeups()
        self._permits: Batch[Id] = gate.batch()
        self._requests: dict[Id, Request] = {}
        #: The prompt of each request that has yet to start.
        self._prompts: dict[Id, Bill] = {}
        #: By `Stamp.prompt`. One permit pays, so that the tokens are asked for only once.
        self._shared_prompts: OrderedDict[str, Bill] = OrderedDict()
        self._backlogs: dict[Id, _Backlog[Output]] = {}
        self._refused: list[tuple[Request, Refusal]] = []
        #: The requests that may not run, and why, since the last `check`.
        self.held: dict[Id, str] = {}

    @property
    def has_deferred(self) -> bool:
        return bool(self._backlogs)

    def has_backlog(self, id_: Id) -> bool:
        return id_ in self._backlogs

    def open(
        self,
        id_: Id,
        request: Request,
        stamp: Stamp,
        *,
        model: str,
        prompt_tokens: int,
        name: str | None = None,
    ) -> None:
        """`model` is the one that will run, whatever the client named. Receipts use `name`."""
        self.close([id_])
        permit = self._gate.attach(stamp.ticket, model)
        permit.set_aliases(stamp.aliases)
        permit.set_request_id(name or str(id_))
        prompt = Bill(permit, max(prompt_tokens - stamp.paid, 0), is_prompt=True)
        if stamp.prompt is not None:
            prompt = self._shared_prompts.setdefault(stamp.prompt, prompt)
            self._shared_prompts.move_to_end(stamp.prompt)
            if len(self._shared_prompts) > MAX_SHARED_PROMPTS:
                self._shared_prompts.popitem(last=False)
        self._permits[id_], self._requests[id_], self._prompts[id_] = permit, request, prompt

    def check(self) -> None:
        """Checks every request, and holds or refuses those that are not allowed."""
        self.held = dict.fromkeys(self._backlogs, "refilling")
        self.recheck()

    def recheck(self) -> None:
        """`check`, but a request that was held stays held."""
        for id_, verdict in self._permits.check().items():
            self._hold_or_refuse(id_, verdict)

    def keeps_memory(self, id_: Id) -> bool:
        """Whether a running request that is `held` should keep its place and its memory."""
        since = backlog.throttled_at if (backlog := self._backlogs.get(id_)) else None
        is_brief = since is None or time.monotonic() - since < LONGEST_THROTTLE_IN_MEMORY_S
        return is_brief and self.is_held_briefly(id_)

    def is_held_briefly(self, id_: Id) -> bool:
        """Whether the gate will end that request's hold by itself, or else the request."""
        return self.held[id_] in _BRIEF_HOLDS

    def take_refused(self) -> list[tuple[Request, Refusal]]:
        """The requests that the engine must now end, each with its reason. They are closed here."""
        refused, self._refused = self._refused, []
        return refused

    def may_start(self, id_: Id) -> bool:
        """Whether a waiting request may run now. If so, its prompt has been charged."""
        if id_ in self.held or id_ not in self._requests:
            return False
        prompt = self._prompts.get(id_)
        # A shared prompt that is paid for may belong to a permit that has since been closed.
        if prompt is not None and prompt.owed and not (verdict := prompt.pay()):
            self._hold_or_refuse(id_, verdict, prompt.permit.resets_at)
            return False
        self._prompts.pop(id_, None)
        return True

    def started(self, ids: Iterable[Id]) -> None:
        """Refuses any of these that got past `may_start`, as they would if its hook moved."""
        for id_ in ids:
            if id_ in self._prompts:
                self._refuse(id_, Refusal("internal"))

    def charge(self, ids: list[Id], new_tokens: list[Sized]) -> set[Id]:
        """Pays for one step's outputs. Returns the ids of those that must go to `defer` instead."""
        return self._charge(self._permits.spend_outputs, ids, new_tokens)

    def charge_up_to(self, ids: list[Id], all_tokens: list[Sized]) -> set[Id]:
        """`charge`, for an engine that keeps each request's whole output."""
        return self._charge(self._permits.spend_up_to, ids, all_tokens)

    def paid(self, id_: Id) -> int:
        """How many tokens of its output."""
        return self._permits[id_].output_tokens

    def defer(self, id_: Id, output: Output, tokens: int) -> None:
        """Keeps an output until it is paid for, or drops it if its request has been refused."""
        if id_ in self._requests:
            deferred = _DeferredOutput(output, tokens, Bill(self._permits[id_], tokens))
            self._backlogs.setdefault(id_, _Backlog()).outputs.append(deferred)

    def release_deferred(self) -> list[tuple[Request, Output]]:
        """Pays for as many deferred outputs as it can, and returns them."""
        released: list[tuple[Request, Output]] = []
        while self._backlogs:
            refusals = len(self._refused)
            for id_ in list(self._backlogs):
                request = self._requests[id_]
                released += [(request, output) for output in self._release_backlog(id_)]
            # The answer that exhausted one request may have brought another its last tokens.
            if len(self._refused) == refusals:
                break
        return released

    def finished(self, ids: Iterable[Id]) -> None:
        """The engine has no more outputs for these."""
        for id_ in ids:
            if backlog := self._backlogs.get(id_):
                backlog.is_complete = True
            else:
                self.close([id_])

    def close(self, ids: Iterable[Id]) -> None:
        """Forgets these requests, and their deferred outputs."""
        for id_ in ids:
            if id_ in self._requests:
                self._permits[id_].close()
                del self._permits[id_], self._requests[id_]
                self._prompts.pop(id_, None)
                self._backlogs.pop(id_, None)
                self.held.pop(id_, None)

    def wait_if_all_held(self, timeout: float) -> None:
        """If every request was held at the last step, waits for a verdict to change."""
        if self._requests and len(self.held) == len(self._requests) and not self._refused:
            # Not `select.select`, which cannot take a descriptor above 1023.
            poll = select.poll()
            poll.register(self._wakeups, select.POLLIN)
            poll.poll(timeout * 1000)
            self._wakeups.clear()

    def _charge(
        self,
        spend: Callable[[list[Id], list[Sized]], Iterable[Id]],
        ids: list[Id],
        tokens: list[Sized],
    ) -> set[Id]:
        behind = self._backlogs.keys() & ids if self._backlogs else set()
        if behind:
            tokens = [tokens[at] for at, id_ in enumerate(ids) if id_ not in behind]
            ids = [id_ for id_ in ids if id_ not in behind]
        return behind.union(spend(ids, tokens))

    def _release_backlog(self, id_: Id) -> Iterator[Output]:
        backlog = self._backlogs[id_]
        while backlog.outputs:
            first = backlog.outputs[0]
            # One by one, so that a speculative step can use up a budget exactly.
            if not (verdict := first.bill.pay(one_by_one=True)):
                if verdict.reason == "exhausted" and (paid := first.tokens - first.bill.owed):
                    yield self._truncate(first.output, paid)
                if verdict.reason == "throttled" and backlog.throttled_at is None:
                    backlog.throttled_at = time.monotonic()
                self._hold_or_refuse(id_, verdict)
                return
            backlog.throttled_at = None
            yield backlog.outputs.popleft().output
        del self._backlogs[id_]
        self.held.pop(id_, None)
        if backlog.is_complete:
            self.close([id_])

    def _hold_or_refuse(self, id_: Id, verdict: Verdict, resets_at: int | None = None) -> None:
        reason, permit = verdict.reason or "internal", self._permits[id_]
        if permit.must_end(verdict):
            self._refuse(id_, Refusal(reason, resets_at or permit.resets_at))
        else:
            self.held[id_] = reason

    def _refuse(self, id_: Id, refusal: Refusal) -> None:
        self._refused.append((self._requests[id_], refusal))
        self.close([id_])
