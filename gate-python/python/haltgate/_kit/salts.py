"""Keeps each tree of grants to its own entries in the engine's caches.

A cache that answers faster for what it has seen tells one client what another has sent. A salt
begins every key, so no key that a client chooses can be one of another tree's.
"""

import hashlib
import os
import re

from haltgate._errors import SetupError
from haltgate._native import Permit

SHARE_VARIABLE = "HALTGATE_SHARE_CACHES"

_SALT = re.compile(r"tree-\d+:")


def are_shared() -> bool:
    setting = os.environ.get(SHARE_VARIABLE) or "0"
    if setting not in ("0", "1"):
        raise SetupError(f"{SHARE_VARIABLE} must be 0 or 1, not {setting!r}")
    return setting == "1"


def salt_of(permit: Permit) -> str:
    """Empty where caches are shared."""
    return "" if are_shared() else f"tree-{permit.tree}:"


def salted(salt: str, key: str) -> str:
    """Leaves alone a key that has the salt, since the server gives clients keys to send back."""
    return key if key.startswith(salt) else salt + key


def salted_for_prompt(salt: str, clients_own: str | None) -> str | None:
    """A request's `cache_salt`. The client's own still divides its tree's cache."""
    if not clients_own:
        return salt or None
    # A server that shares its caches may have a KV store in common with one that does not.
    if not salt and not salt_in(clients_own):
        return clients_own
    # Hashed, to keep within the length that KV stores accept.
    return salt + hashlib.sha256(clients_own.encode(errors="surrogatepass")).hexdigest()


def salt_in(cache_salt: str | None) -> str:
    """The tree's part of a request's `cache_salt`, which the engine may have wrapped in more."""
    found = _SALT.search(cache_salt or "")
    return found[0] if found else ""
