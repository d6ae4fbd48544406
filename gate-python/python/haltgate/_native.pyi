from collections.abc import Coroutine, Hashable, Sequence, Sized
from types import GenericAlias
from typing import Any, Generic, NoReturn, TypeVar, final

from typing_extensions import Self

from haltgate._truth import Refusals

__all__ = [
    "Batch",
    "Gate",
    "Permit",
    "Refusal",
    "Status",
    "Verdict",
    "Wakeups",
    "has_observer_token",
]

_Id = TypeVar("_Id", bound=Hashable)
_Output = TypeVar("_Output", bound=Sized)

def has_observer_token() -> bool:
    """Whether a gate that connects from the environment will enforce nothing."""

@final
class Gate:
    """A copy of the grants and a lease on it, kept fresh by a thread that never needs the GIL.

    Any thread may use it. In a forked child it denies, as "forked"; connect a new one there.
    """

    @staticmethod
    def connect(
        url: str | None = None,
        token: str | None = None,
        timeout: float = 5.0,
        *,
        name: str | None = None,
        outage_grace: float | None = None,
    ) -> Gate:
        """Blocks until the first lease, or raises `ConnectError`.

        Whatever is not given comes from the `HALTGATE_` variables. Times are in seconds.
        With an observer's token it waits two seconds at most, and needs no lease.
        """

    @property
    def is_observing(self) -> bool:
        """Whether it refuses nothing, and only counts what it would have refused."""

    def admit(self, key: str | bytes, model: str | None = None) -> Permit:
        """Admits one request, or raises `Denied`. Budgets are not consulted: spend the prompt next.

        Without a model, only a grant that covers every model is admitted.
        """

    def admit_ignoring_scope(self, key: str | bytes) -> Permit:
        """Admits before the model is known. Whatever runs it must then `attach` with its name."""

    def admit_or_hold(self, key: str | bytes) -> Permit:
        """`admit_ignoring_scope`, but a held grant gets a permit too, whose checks hold."""

    def admit_one_of(self, keys: Sequence[str | bytes]) -> Permit:
        """`admit_or_hold`, ignoring keys that no grant has. Two grants' keys are refused."""

    def sign(self, text: bytes) -> str | None:
        """A short signature, which any gate of this control plane gives too, and no client can.

        None for an observer that has yet to reach the control plane.
        """

    def attach(self, ticket: str, model: str | None = None) -> Permit:
        """A permit for a request that another process admitted. Any refusal shows in its checks.

        Give `model` unless admission tested it. Never accept a ticket from a client.
        """

    def batch(self) -> Batch[Any]:
        """An empty batch, for permits of this gate."""

    def wakeups(self) -> Wakeups:
        """A descriptor that wakes one event loop when a verdict may have changed."""

    def status(self) -> Status: ...
    def metrics(self) -> str:
        """The gate's status and counters, in Prometheus's text format."""

    def close(self) -> None:
        """Denies everything, returns unspent tokens, and tells the control plane.

        This also happens when the gate is collected, and when the interpreter exits.
        """

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Permit:
    """One request's right to generate. Receipts count it as open until it is closed or dropped.

    It has no truth value: test what `check` or `spend` returns.
    """

    def check(self) -> Verdict:
        """May a token be released now? Ignores budgets, and never blocks."""

    def spend(self, tokens: int = 1) -> Verdict:
        """Checks, and on Allow charges all the tokens; otherwise charges nothing. Never blocks."""

    def set_prompt(self, tokens: int) -> None:
        """Says that the next `tokens` that it is charged are a prompt, and the rest output.

        Call it before charging each prompt. It only divides reported usage, and charges nothing.
        """

    def set_model(self, model: str) -> None:
        """Names the model, if admission did not. Raises `Denied` unless the grant covers it.

        Usage then counts under that name, and a pause of that model holds the permit.
        """

    def enforce_scope(self) -> None:
        """For a request that the server finds to be outside every grant's scope.

        Raises `Denied`, unless the gate observes: it then counts the request.
        """

    def set_aliases(self, names: Sequence[str]) -> None:
        """Gives other names under which a pause holds it. Only the first call counts."""

    def set_request_id(self, request_id: str) -> None:
        """Gives the engine's id for the request, by which a receipt names it."""

    def wait(self, timeout: float | None = None) -> Verdict:
        """Blocks until Allow or a final Deny, or returns the current verdict after `timeout`.

        After a held `spend` it also waits for the refill. It charges nothing, so spend again.
        """

    def wait_async(self, timeout: float | None = None) -> Coroutine[Any, Any, Verdict]:
        """`wait`, for asyncio."""

    def must_end(self, verdict: Verdict) -> bool:
        """Whether the request must end after a verdict that this permit got, alone or in a batch.

        It must if the verdict is final, or is "stale" and the outage grace has run out. After any
        other refusal, keep the request and ask again. Never blocks.
        """

    def ended(self) -> Coroutine[Any, Any, Verdict]:
        """Resolves to the first verdict after which the request `must_end`."""

    def covers(self, model: str) -> bool:
        """Whether the grant's scope includes `model`."""

    def ticket(self) -> str:
        """Names this grant for `Gate.attach` in another process, which is trusted to charge it."""

    def close(self) -> None:
        """Ends the permit. Later checks deny, as "closed"."""

    @property
    def gate(self) -> Gate: ...
    @property
    def grant_id(self) -> str: ...
    @property
    def tree(self) -> int:
        """The id of the grant's root, which is the same on every gate. Salt caches with it.

        An attached permit gives its grant's own id while it holds as "syncing", or if its ticket
        was refused. No other tree has that id.
        """

    @property
    def model(self) -> str | None:
        """The model that it was admitted or attached for, if one was named."""

    @property
    def resets_at(self) -> int | None:
        """After "exhausted", the Unix time at which a new period brings the tokens, if one does."""

    @property
    def output_tokens(self) -> int:
        """How many tokens of output have been charged to it."""

    @property
    def needs_charge(self) -> bool:
        """Whether a budget binds the grant, though nothing was charged and no ticket taken."""

    @property
    def grace_remaining(self) -> float | None:
        """While the gate is stale, the seconds left of its outage grace.

        No wake-up marks its end, so wait no longer than this before asking `must_end` again.
        """

    def __bool__(self) -> NoReturn: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Verdict:
    """The answer to a check. Only Allow is true."""

    def __bool__(self) -> bool: ...
    @property
    def held(self) -> bool:
        """Release nothing, and keep the request."""

    @property
    def final(self) -> bool:
        """This permit will never allow again. "stale" is neither held nor final."""

    @property
    def reason(self) -> str | None: ...

@final
class Batch(Generic[_Id]):
    """An engine's open requests by id, for one thread at a time.

    Each call checks every permit in it with one clock read, and returns only those not allowed.
    `batch[id].must_end(verdict)` tells which of those to end, and which to keep.
    """

    def check(self) -> Refusals[_Id]: ...
    def spend(self, tokens: dict[_Id, int] | None = None) -> Refusals[_Id]:
        """Charges these amounts, or one token each. An id that it does not hold is "internal"."""

    def spend_outputs(self, ids: list[_Id], outputs: list[_Output]) -> Refusals[_Id]:
        """`spend`, charging each id the length of its output."""

    def spend_up_to(self, ids: list[_Id], outputs: list[_Output]) -> Refusals[_Id]:
        """`spend_outputs`, for outputs that grow: it charges what has yet to be paid of each."""

    def __setitem__(self, key: _Id, value: Permit, /) -> None: ...
    def __getitem__(self, key: _Id, /) -> Permit: ...
    def __delitem__(self, key: _Id, /) -> None: ...
    def __contains__(self, key: object, /) -> bool: ...
    def __len__(self) -> int: ...
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...

@final
class Wakeups:
    """Readable when a verdict may have changed. Then call `clear`, and check the permits."""

    def fileno(self) -> int: ...
    def clear(self) -> None: ...

@final
class Status:
    """How a gate is doing. Times are in seconds."""

    @property
    def is_ready(self) -> bool:
        """Whether it has a lease, or as an observer needs none."""

    @property
    def is_closed(self) -> bool: ...
    @property
    def lease_remaining(self) -> float: ...
    @property
    def stale_for(self) -> float | None: ...
    @property
    def grace_remaining(self) -> float | None: ...
    @property
    def revision(self) -> int: ...
    @property
    def problem(self) -> str | None:
        """Why the link to the control plane last ended, until there is a lease again."""

@final
class Refusal:
    """What an HTTP server answers for one reason."""

    def __new__(cls, reason: str, resets_at: int | None = None) -> Self: ...
    @property
    def retryable(self) -> bool: ...
    @property
    def description(self) -> str: ...
    @property
    def status(self) -> int: ...
    @property
    def headers(self) -> list[tuple[str, str]]: ...
    @property
    def body(self) -> str: ...
