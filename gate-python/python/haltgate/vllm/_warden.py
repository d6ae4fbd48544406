"""The gate's side of a scheduler: which requests may run, and which outputs may leave.

An output leaves only once it is paid for. One that cannot be paid for yet, during a pause, an
outage or a refill, waits here, and its request is not scheduled meanwhile.
"""

import select
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from haltgate._native import Batch, Gate, Permit, Verdict
from haltgate.vllm._calls import Stamp

#: Requests that share a prompt arrive close together. One that came later would pay again.
REMEMBERED_PROMPTS = 4096
#: Too brief to be worth a second prefill. While stale, no other request can use the memory either.
BRIEF = ("refilling", "syncing", "stale")


class AnyRequest(Protocol):
    request_id: str
    num_prompt_tokens: int


class AnyOutput(Protocol):
    request_id: str
    new_token_ids: list[int]


class MovableOutput(Protocol):
    """An output with all that belongs to it, so that it can leave at a later step."""

    @property
    def core(self) -> AnyOutput: ...


Request = TypeVar("Request", bound=AnyRequest)
Output = TypeVar("Output", bound=MovableOutput)


@dataclass
class _Prompt:
    """Paid by one permit, however many requests share it, so that it is asked for only once."""

    payer: Permit
    owed: int


@dataclass
class _Debt(Generic[Output]):
    outputs: deque[Output] = field(default_factory=deque)
    #: Tokens of the first output that are paid for.
    paid: int = 0
    #: Whether the engine has finished with the request.
    last: bool = False


class Warden(Generic[Request, Output]):
    def __init__(self, gate: Gate, shorten: Callable[[Output, int], Output]) -> None:
        self._gate = gate
        self._shorten = shorten
        self._wakeups = gate.wakeups()
        self._permits: Batch[str] = gate.batch()
        self._requests: dict[str, Request] = {}
        self._unpaid: dict[str, _Prompt] = {}
        self._shared: OrderedDict[str, _Prompt] = OrderedDict()
        self._debts: dict[str, _Debt[Output]] = {}
        #: What the last `survey` found unable to run, and why.
        self.held: dict[str, str] = {}
        #: Requests to end, and why. The scheduler empties it.
        self.refused: list[tuple[Request, str]] = []

    @property
    def has_debts(self) -> bool:
        return bool(self._debts)

    def open(self, request: Request, stamp: Stamp, model: str) -> None:
        id_ = request.request_id
        self.close([id_])
        permit = self._gate.attach(stamp.ticket, model)
        prompt = _Prompt(permit, request.num_prompt_tokens)
        if stamp.prompt is not None:
            prompt = self._shared.setdefault(stamp.prompt, prompt)
            self._shared.move_to_end(stamp.prompt)
            if len(self._shared) > REMEMBERED_PROMPTS:
                self._shared.popitem(last=False)
        self._permits[id_], self._requests[id_], self._unpaid[id_] = permit, request, prompt

    def survey(self) -> None:
        """Checks every request, and sorts those not allowed into `held` and `refused`."""
        self.held = dict.fromkeys(self._debts, "refilling")
        self.recheck()

    def recheck(self) -> None:
        """Adds to `held` and `refused` whatever has changed since the survey."""
        for id_, verdict in self._permits.check().items():
            self._note(id_, verdict)

    def may_start(self, id_: str) -> bool:
        """Whether a waiting request may run now. If so, its prompt has been charged."""
        if id_ in self.held or id_ not in self._requests:
            return False
        if (prompt := self._unpaid.get(id_)) and prompt.owed:
            verdict = prompt.payer.spend(prompt.owed)
            if not verdict:
                self._note(id_, verdict)
                return False
            prompt.owed = 0
        self._unpaid.pop(id_, None)
        return True

    def started(self, ids: Iterable[str]) -> None:
        """Refuses any of these that got past `may_start`, as they would if its hook moved."""
        for id_ in ids:
            if id_ in self._unpaid:
                self._refuse(id_, "internal")

    def charge(self, outputs: Sequence[AnyOutput]) -> set[str]:
        """Pays for one step's outputs. Returns the ids of those that must go to `defer` instead."""
        behind: set[str] = set()
        if self._debts:
            behind = {output.request_id for output in outputs} & self._debts.keys()
            outputs = [output for output in outputs if output.request_id not in behind]
        ids = [output.request_id for output in outputs]
        unpaid = self._permits.spend_outputs(ids, [output.new_token_ids for output in outputs])
        return behind.union(unpaid)

    def defer(self, outputs: Iterable[Output]) -> None:
        """Keeps these until they are paid for. One whose request has been refused is dropped."""
        for output in outputs:
            if (id_ := output.core.request_id) in self._requests:
                self._debts.setdefault(id_, _Debt()).outputs.append(output)

    def collect(self) -> list[tuple[Request, Output]]:
        """The outputs that were waiting, and can now be paid for."""
        released: list[tuple[Request, Output]] = []
        while self._debts:
            refusals = len(self.refused)
            for id_ in list(self._debts):
                request = self._requests[id_]
                released += [(request, output) for output in self._pay(id_)]
            # The answer that exhausted one request may have brought another its last tokens.
            if len(self.refused) == refusals:
                break
        return released

    def finished(self, ids: Iterable[str]) -> None:
        """The engine has no more outputs for these."""
        for id_ in ids:
            if debt := self._debts.get(id_):
                debt.last = True
            else:
                self.close([id_])

    def close(self, ids: Iterable[str]) -> None:
        """Forgets these requests, and any outputs that wait for them."""
        for id_ in ids:
            if self._requests.pop(id_, None) is not None:
                self._permits[id_].close()
                del self._permits[id_]
                self._unpaid.pop(id_, None)
                self._debts.pop(id_, None)
                self.held.pop(id_, None)

    def rest(self, timeout: float) -> None:
        """If every request was held at the last step, waits for a verdict to change."""
        if self._requests and len(self.held) == len(self._requests) and not self.refused:
            # Not `select.select`, which cannot take a descriptor above 1023.
            poll = select.poll()
            poll.register(self._wakeups, select.POLLIN)
            poll.poll(timeout * 1000)
            self._wakeups.clear()

    def _pay(self, id_: str) -> Iterator[Output]:
        debt, permit = self._debts[id_], self._permits[id_]
        while debt.outputs:
            output = debt.outputs[0]
            verdict = permit.check()
            # One at a time, so that a speculative step can use up a budget exactly.
            while verdict and debt.paid < len(output.core.new_token_ids):
                verdict = permit.spend(1)
                debt.paid += bool(verdict)
            if not verdict:
                if verdict.reason == "exhausted" and debt.paid:
                    yield self._shorten(output, debt.paid)
                self._note(id_, verdict)
                return
            debt.paid = 0
            yield debt.outputs.popleft()
        del self._debts[id_]
        self.held.pop(id_, None)
        if debt.last:
            self.close([id_])

    def _note(self, id_: str, verdict: Verdict) -> None:
        reason = verdict.reason or "internal"
        if verdict.final or (reason == "stale" and self._permits[id_].grace_remaining == 0):
            self._refuse(id_, reason)
        else:
            self.held[id_] = reason

    def _refuse(self, id_: str, reason: str) -> None:
        self.refused.append((self._requests[id_], reason))
        self.close([id_])
