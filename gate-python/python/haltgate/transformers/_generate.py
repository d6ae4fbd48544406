"""Runs `model.generate` with the gate between the choice of each token and its release.

transformers is never given the streamer, and its result is thrown away. Both are fed from here, so
a step that bypassed the gate would release nothing.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from transformers import MaxTimeCriteria, StoppingCriteriaList, StopStringCriteria

from haltgate import Permit
from haltgate.transformers import _internals
from haltgate.transformers._rows import Completion, Rows


class Streamer(Protocol):
    def put(self, value: Any, /) -> object: ...
    def end(self) -> object: ...


def generate(
    model: Any,
    permits: Permit | Sequence[Permit],
    input_ids: torch.Tensor,
    *,
    streamer: Streamer | None = None,
    on_stop: Callable[[int, str], object] | None = None,
    max_hold: float | None = None,
    model_name: str | None = None,
    **arguments: Any,
) -> list[Completion]:
    """`model.generate(input_ids, **arguments)`, where each row runs only while its permit allows.

    `permits` is one for each row of `input_ids`, or one for all. Their grants must cover
    `model_name`, which is `model.name_or_path` by default. A row that is held holds the whole
    batch, for at most `max_hold` seconds, and is then stopped. `on_stop(row, reason)` is called as
    each row is stopped, before the streamer hears anything more. The streamer is always ended.

    Raises `SetupError` for a model or a decoding mode that cannot be gated.
    """
    try:
        config = _internals.resolve_config(model, arguments)
        copies = config.num_return_sequences
        name = model.name_or_path if model_name is None else model_name
        if max_hold is not None and not max_hold >= 0:
            raise ValueError("max_hold must be zero or more seconds, or None for no limit")
        rows = Rows(_permit_for_each_row(permits, input_ids, copies), name, max_hold, on_stop)
        # Some models encode images before the loop begins, which is not done for a refused batch.
        rows.charge([0] * len(rows.all))
        if rows.running():
            arguments = _with_stop_strings(arguments, config.stop_strings)
            model.generate(input_ids, custom_generate=_gated_loop(rows, streamer), **arguments)
        return rows.completions()
    finally:
        if streamer is not None:
            streamer.end()


class _GatedCriteria(StoppingCriteriaList):
    """Releases each step, and only then lets the other criteria see it."""

    def __init__(
        self, criteria: StoppingCriteriaList, rows: Rows, streamer: Streamer | None, pad: int | None
    ) -> None:
        super().__init__(criteria)
        self._rows, self._streamer, self._pad = rows, streamer, pad

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        rows = self._rows
        # This waits for the device, so it comes before the check.
        tokens = input_ids[:, -1].tolist()
        _charge_outside_max_time(rows, [1] * len(tokens), self)
        if running := rows.running():
            for row in running:
                row.released.append(tokens[row.index])
            step = torch.tensor(
                [tokens[row.index] if row.is_running else self._pad for row in rows.all]
            )
            input_ids[:, -1] = step
            if self._streamer is not None:
                self._streamer.put(step)
            finished = super().__call__(input_ids, scores, **kwargs).tolist()
            for row in running:
                row.is_running = not finished[row.index]
        return torch.tensor([not row.is_running for row in rows.all], device=input_ids.device)


def _gated_loop(rows: Rows, streamer: Streamer | None) -> Callable[..., None]:
    def loop(
        model: Any,
        input_ids: torch.Tensor,
        stopping_criteria: StoppingCriteriaList,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> None:
        pad = _internals.pad_token(generation_config)
        if pad is None and len(input_ids) > 1:
            raise ValueError("a batch needs a pad_token_id, to fill the rows that have ended")
        copies = generation_config.num_return_sequences
        prompts = _prompt_tokens(input_ids, model_kwargs.get("attention_mask"), copies)
        _charge_outside_max_time(rows, prompts, stopping_criteria, is_prompt=True)
        if not rows.running():
            return
        if streamer is not None:
            streamer.put(input_ids.cpu())
        if refused := [row.index for row in rows.all if not row.is_running]:
            # The model must not read a prompt that was not allowed.
            input_ids = input_ids.clone()
            input_ids[refused] = torch.tensor(pad, dtype=input_ids.dtype)
        _internals.sample(
            model,
            input_ids,
            stopping_criteria=_GatedCriteria(stopping_criteria, rows, streamer, pad),
            generation_config=generation_config,
            **model_kwargs,
        )

    return loop


def _charge_outside_max_time(
    rows: Rows, tokens: list[int], criteria: StoppingCriteriaList, *, is_prompt: bool = False
) -> None:
    """Or one row's pause would use up `max_time`, and cut the others short as if they were done."""
    began = time.monotonic()
    rows.charge(tokens, is_prompt=is_prompt)
    for criterion in criteria:
        if isinstance(criterion, MaxTimeCriteria):
            criterion.initial_timestamp += time.monotonic() - began


def _permit_for_each_row(
    permits: Permit | Sequence[Permit], input_ids: torch.Tensor, copies: int
) -> list[Permit]:
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError("input_ids must be a tensor of rows by tokens, with at least one of each")
    permits = [permits] * len(input_ids) if isinstance(permits, Permit) else permits
    if not all(isinstance(permit, Permit) for permit in permits):
        raise TypeError("permits must come from Gate.admit or Gate.attach")
    if len(permits) != len(input_ids):
        raise ValueError(f"{len(input_ids)} rows need as many permits, not {len(permits)}")
    return [permit for permit in permits for _ in range(copies)]


def _prompt_tokens(input_ids: torch.Tensor, mask: torch.Tensor | None, copies: int) -> list[int]:
    """Padding is free, and a prompt that is sampled several times is charged once."""
    height, width = input_ids.shape
    # transformers drops a mask that hides nothing, and one for a cached prefix is the longer.
    counts = [width] * height if mask is None else mask[:, -width:].count_nonzero(dim=1).tolist()
    return [0 if index % copies else count for index, count in enumerate(counts)]


def _with_stop_strings(arguments: dict[str, Any], stop_strings: Any) -> dict[str, Any]:
    """transformers loses the tokenizer on the way to a custom loop, so their criterion is ours."""
    if stop_strings is None or arguments.get("tokenizer") is None:
        return arguments
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
    criteria.append(StopStringCriteria(arguments["tokenizer"], stop_strings))
    return {**arguments, "stop_strings": None, "stopping_criteria": criteria}
