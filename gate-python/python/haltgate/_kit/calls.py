"""A client's call, as the front end knows it: it stamps requests, and hears of their refusal."""

import asyncio
import contextlib
import hashlib
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from haltgate._errors import Denied
from haltgate._kit.media import MediaFee
from haltgate._kit.salts import salt_of
from haltgate._kit.stamps import Stamp
from haltgate._native import Permit, Verdict


class Call:
    """One call by a client, which the engine may turn into many requests, and may outlast."""

    def __init__(
        self,
        permit: Permit,
        aliases: Sequence[str] = (),
        on_named: Callable[[], object] | None = None,
    ) -> None:
        self.grant = permit.grant_id
        self.salt = salt_of(permit)
        #: Why it was ended, if it was.
        self.refusal: str | None = None
        #: When the budget that ended it resets, if it does.
        self.resets_at: int | None = None
        self._permit = permit
        self._on_named = on_named
        self._stamp = Stamp(
            permit.ticket(), next(filter(permit.covers, aliases), None), None, aliases
        )
        self._beams: dict[bytes, str] = {}
        self._media_fee: MediaFee | None = None
        self._observers: list[Callable[[str], None]] = []

    def name(self, request_id: str, adapter: str | None) -> None:
        """Says what it has submitted, so that a model's pause holds its output here too."""
        permit, stamp = self._permit, self._stamp
        permit.set_request_id(request_id)
        permit.set_aliases(stamp.aliases)
        # The scheduler refuses one that is out of scope.
        if (model := adapter or stamp.alias) and permit.covers(model):
            permit.set_model(model)
        if self._on_named is not None:
            self._on_named()

    def may_reach_others(self) -> bool:
        """Whether it may use what another grant has stored, as only an observer lets it."""
        try:
            self._permit.enforce_scope()
        except Denied:
            return False
        return True

    async def pay_for_media(self, adapters: Iterable[str]) -> None:
        """Await it before any is fetched. Raises `Denied` if the scheduler would refuse it."""
        fee = self._fee(adapters)
        await self._until(fee.permit, fee.pay)

    def pay_for_media_in_a_thread(self, adapters: Iterable[str]) -> None:
        """The same, but it blocks, and tells no observer."""
        fee = self._fee(adapters)
        while not (verdict := fee.pay()):
            if fee.permit.must_end(verdict):
                raise Denied(verdict.reason or "internal")
            fee.permit.wait(1.0)

    def stamp(self, sequences: int) -> Stamp:
        stamp = self._credited()
        return stamp._replace(prompt=uuid.uuid4().hex) if sequences > 1 else stamp

    def stamp_beam(self, tokens: Sequence[int]) -> Stamp:
        """Beam search resubmits its prompt at every step, longer by the token that it paid for."""
        parent, whole = (
            hashlib.sha256(array("q", part)).digest() for part in (tokens[:-1], tokens)
        )
        self._beams[whole] = self._beams.get(parent) or uuid.uuid4().hex
        return self._credited()._replace(prompt=self._beams[whole])

    def continue_in(self, task: "asyncio.Task[None]") -> None:
        """Lets the call outlast its request's permit, in a task that a stop cancels."""
        permit = self._permit = self._permit.gate.attach(self._stamp.ticket, self._permit.model)
        permit.set_aliases(self._stamp.aliases)
        self._on_named = None

        async def refuse_at_a_stop() -> None:
            reason = None
            try:
                reason = (await permit.ended()).reason
            finally:
                if not task.done():
                    self.refuse(reason or "internal")

        def cancel(_reason: str) -> None:
            task.cancel()

        def clean_up(_task: object) -> None:
            self.remove_observer(cancel)
            watch.cancel()
            permit.close()

        watch = asyncio.create_task(refuse_at_a_stop())
        task.add_done_callback(clean_up)
        self.on_refusal(cancel)

    async def until_allowed(self) -> None:
        """Waits out a hold, and returns straight from an Allow. Raises `Denied` after a stop."""
        await self._until(self._permit, self._permit.check)

    def refuse(self, reason: str, resets_at: int | None = None) -> None:
        if self.refusal is None:
            self.refusal, self.resets_at = reason, resets_at
        while self._observers:
            self._observers.pop()(self.refusal)

    def on_refusal(self, observer: Callable[[str], None]) -> None:
        self._observers.append(observer)
        if self.refusal is not None:
            self.refuse(self.refusal)

    def remove_observer(self, observer: Callable[[str], None]) -> None:
        with contextlib.suppress(ValueError):
            self._observers.remove(observer)

    async def _until(self, permit: Permit, ask: Callable[[], Verdict]) -> None:
        while self.refusal is None:
            if verdict := ask():
                return
            if verdict.final:
                self.refuse(verdict.reason or "internal", permit.resets_at)
            else:
                await permit.wait_async()
        raise Denied(self.refusal)

    def _fee(self, adapters: Iterable[str]) -> MediaFee:
        models = [*self._stamp.aliases, *adapters]
        self._media_fee = self._media_fee or MediaFee(self._permit, models)
        return self._media_fee

    def _credited(self) -> Stamp:
        fee = self._media_fee
        return self._stamp if fee is None else self._stamp._replace(paid=fee.take_credit())


current_call: ContextVar[Call | None] = ContextVar("haltgate_call", default=None)


def require_call() -> Call:
    call = current_call.get()
    if call is None:
        raise Denied("internal")
    return call


@contextlib.contextmanager
def in_call(call: Call | None) -> Iterator[None]:
    """Stamps what the block submits, and what the tasks that it starts submit later."""
    token = current_call.set(call)
    try:
        yield
    finally:
        current_call.reset(token)
