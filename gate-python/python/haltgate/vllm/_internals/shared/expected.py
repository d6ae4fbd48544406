"""The releases of vLLM that can be gated."""

from haltgate._kit.expected import Engine

WINDOW = ("0.35", "0.36")

_VLLM = Engine("vLLM", WINDOW)
check_version, unexpected = _VLLM.check_version, _VLLM.unexpected
require, require_hook = _VLLM.require, _VLLM.require_hook
