"""What can be gated, and every use of a private name of transformers.

Only the stock greedy and sampling loop is run: it adds one token to each row, and then calls the
stopping criteria before anything else sees them.
"""

from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

from haltgate import SetupError

TESTED_VERSION = "5.25.1"

_OTHER_LOOPS = ("assistant_model", "custom_generate")
_UNCHARGED_INPUTS = ("inputs_embeds", "negative_prompt_ids")
_OUTPUTS_THAT_LEAK = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def resolve_config(model: Any, arguments: dict[str, Any]) -> Any:
    """The settings that `generate` will use, the model's included, unless they cannot be gated."""
    _check_model(model)
    for name in _OTHER_LOOPS:
        _refuse(arguments.get(name) is not None, name, "it decodes in a loop of its own")
    for name in _UNCHARGED_INPUTS:
        _refuse(arguments.get(name) is not None, name, "only input_ids can be charged")
    _refuse(
        arguments.get("synced_gpus") or _world_size() > 1,
        "generation over several ranks",
        "ranks that stopped at different steps would hang",
    )
    settings = dict(arguments)
    config, _ = model._prepare_generation_config(
        settings.pop("generation_config", None), **settings
    )
    _check_config(config)
    return config


def sample(model: Any, input_ids: torch.Tensor, **arguments: Any) -> None:
    model._sample(input_ids, **arguments)


def pad_token(config: Any) -> int | None:
    """Of the config that `generate` passes to its loop, where it defaults to end-of-sequence."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def _check_model(model: Any) -> None:
    for name in ("generate", "_sample", "_prepare_generation_config"):
        if not hasattr(GenerationMixin, name):
            raise SetupError(f"this transformers has no {name}; use version {TESTED_VERSION}")
    for name in ("generate", "_sample"):
        method = getattr(getattr(model, name, None), "__func__", None)
        _refuse(
            method is not getattr(GenerationMixin, name),
            type(model).__name__,
            f"its {name} is not the one in transformers",
        )
    _refuse(model.config.is_encoder_decoder, type(model).__name__, "it is not decoder-only")


def _check_config(config: GenerationConfig) -> None:
    mode = config.get_generation_mode()
    _refuse(
        mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        mode.value,
        "only greedy search and sampling release one token a step",
    )
    _refuse(config.cache_implementation == "paged", "a paged cache", "it has a loop of its own")
    _refuse(config.token_healing, "token_healing", "it generates before the first check")
    _refuse(config.guidance_scale not in (None, 1), "guidance_scale", "it runs a second prompt")
    for name in _OUTPUTS_THAT_LEAK:
        _refuse(getattr(config, name), name, "it would show what a stopped row said next")


def _world_size() -> int:
    ranks = torch.distributed
    return ranks.get_world_size() if ranks.is_available() and ranks.is_initialized() else 1


def _refuse(condition: object, what: str, why: str) -> None:
    if condition:
        raise SetupError(
            f"{what} cannot be gated: {why}. Check the arguments, and the model's generation_config"
        )
