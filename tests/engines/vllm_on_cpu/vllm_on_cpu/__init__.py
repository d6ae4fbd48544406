"""vLLM's published wheel has its CPU backend's Python, but not that backend's compiled kernels.

This platform plugin supplies those that a small Llama needs. The API server, the scheduler and the
KV cache manager stay as published. It has no `min_tokens`, speculation or logits processors.
"""


def platform_name():
    return "vllm_on_cpu.platform.Platform"
