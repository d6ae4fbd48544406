"""With disaggregated prefill, shows the engine that decodes that the prompt has been paid for.

A voucher travels in `kv_transfer_params`, which a client can write too. So it is signed, is for one
grant and one prompt, lasts ten minutes, and counts once at an engine.
"""

import hashlib
import hmac
import time
import uuid
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from haltgate._native import Gate

FIELD = "haltgate_paid"

_LIFE_S = 600
_MOST_REMEMBERED = 1_000_000


def subject(grant: str, prompt: Sequence[int]) -> str:
    return hashlib.sha256(grant.encode() + array("q", prompt).tobytes()).hexdigest()


def issue(gate: Gate, subject: str) -> str:
    terms = f"{subject}.{int(time.time()) + _LIFE_S}.{uuid.uuid4().hex}"
    return f"{terms}.{gate.sign(f'voucher {terms}'.encode())}"


def genuine_in(gate: Gate, transfer: object) -> str | None:
    """The voucher in those `kv_transfer_params`, if they are a decoder's and it is in force."""
    is_decoders = isinstance(transfer, dict) and transfer.get("do_remote_prefill")
    voucher = transfer.get(FIELD) if isinstance(transfer, dict) and is_decoders else None
    if not isinstance(voucher, str) or not voucher.isascii():
        return None
    terms, _, signature = voucher.rpartition(".")
    expected = gate.sign(f"voucher {terms}".encode())
    is_signed = expected is not None and hmac.compare_digest(signature, expected)
    return voucher if is_signed and time.time() < _end_of(voucher) else None


class Redeemed:
    def __init__(self) -> None:
        self._vouchers: OrderedDict[str, None] = OrderedDict()

    def add(self, voucher: str, subject: str) -> bool:
        """Whether that genuine voucher is for this subject, and has not been used here."""
        while self._vouchers and _end_of(next(iter(self._vouchers))) < time.time():
            self._vouchers.popitem(last=False)
        is_new = voucher not in self._vouchers and len(self._vouchers) < _MOST_REMEMBERED
        if is_good := is_new and voucher.startswith(f"{subject}."):
            self._vouchers[voucher] = None
        return is_good


def _end_of(voucher: str) -> int:
    return int(voucher.split(".")[1])
