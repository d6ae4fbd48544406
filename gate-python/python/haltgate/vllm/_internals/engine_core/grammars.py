"""Gives each tree its own cache of compiled grammars, which would show who else uses a schema."""

import copy
import threading
from collections.abc import MutableMapping
from typing import Any

from cachetools import LRUCache
from vllm import envs
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from haltgate._kit.salts import salt_in
from haltgate.vllm._internals.shared.expected import require, require_hook

#: Trees whose grammars are kept, however small they are.
MAX_TREES = 1024

_COMPILERS = ("compiler", "full_vocab_compiler")


def separate(manager: Any) -> None:
    require_hook(type(manager), "grammar_init", "request", uses=["_create_grammar"])
    require_hook(type(manager), "_create_grammar", "request", "backend")
    require(XgrammarBackend, "_create_compiler")
    create, backends = manager._create_grammar, _XgrammarBackends()

    def create_for_tree(request: Any, backend: Any) -> Any:
        if not (salt := salt_in(request.cache_salt)):
            return create(request, backend)
        if not isinstance(backend, XgrammarBackend):
            return create(request, _with_salted_keys(backend, salt))
        own = backends.of(salt, backend)
        try:
            return create(request, own)
        finally:
            backends.keep(salt, own)

    manager._create_grammar = create_for_tree


class _XgrammarBackends:
    """A backend for each tree, since xgrammar's keys cannot be salted.

    Together they keep to vLLM's limit for one. Any thread may call.
    """

    def __init__(self) -> None:
        self._limit_bytes = max(envs.VLLM_XGRAMMAR_CACHE_MB * 1024 * 1024, MAX_TREES)
        self._backends: MutableMapping[str, XgrammarBackend] = LRUCache(
            self._limit_bytes, self._size_of
        )
        self._lock = threading.Lock()

    def of(self, salt: str, shared: XgrammarBackend) -> XgrammarBackend:
        with self._lock:
            own = self._backends.get(salt)
        if own is None:
            own = copy.copy(shared)
            for name in _COMPILERS:
                # A compiler tells its vocabulary only through what it has compiled.
                vocabulary = getattr(shared, name).compile_regex("a").tokenizer_info
                setattr(own, name, shared._create_compiler(vocabulary))
        return own

    def keep(self, salt: str, backend: XgrammarBackend) -> None:
        """Measures it anew, and drops the least recently used to make room."""
        with self._lock:
            self._backends[salt] = backend

    def _size_of(self, backend: XgrammarBackend) -> int:
        used: int = sum(getattr(backend, name).get_cache_size_bytes() for name in _COMPILERS)
        return min(max(used, self._limit_bytes // MAX_TREES), self._limit_bytes)


def _with_salted_keys(backend: Any, salt: str) -> Any:
    """Outlines keys its cache by its vocabulary's hash. Guidance has no cache."""
    if not hasattr(backend, "cache"):
        return backend
    own = copy.copy(backend)
    own.vocabulary = copy.copy(backend.vocabulary)
    own.vocabulary._hash = f"{salt}{backend.vocabulary._hash}"
    return own
