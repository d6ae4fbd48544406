"""Gated generation on real transformers and SmolLM2.

A stop is made from a logits processor: after the step's forward pass and before its token is
chosen, which is the last moment at which it must still win.
"""

import copy
import time
from concurrent.futures import ThreadPoolExecutor, TimeoutError

import pytest
import torch
from harness import MODEL, TIMEOUT_S, until
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    T5Config,
    T5ForConditionalGeneration,
    TextIteratorStreamer,
)

import haltgate
from haltgate.transformers import generate

PROMPTS = ["Once upon a time, in a land far away,", "1, 2, 3,"]
LENGTH = 6


class Recorder:
    def __init__(self):
        self.puts, self.ends = [], 0

    def put(self, value):
        assert not self.ends
        self.puts.append(value.tolist())

    def end(self):
        self.ends += 1

    def row(self, index):
        return [step[index] for step in self.puts[1:]]


class Steps:
    """Counts forward passes, and acts once `at` tokens have been released."""

    def __init__(self, at=None, action=None):
        self.at, self.action, self.count = at, action, 0

    def __call__(self, input_ids, scores):
        if self.count == self.at:
            self.action()
        self.count += 1
        return scores


@pytest.fixture(scope="module")
def model():
    # On a busy machine, torch's threads spend their time waiting for each other.
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def batch(tokenizer):
    return tokenizer(PROMPTS, return_tensors="pt", padding=True)


@pytest.fixture(scope="module")
def prompt_tokens(tokenizer):
    counts = [len(tokenizer.encode(prompt)) for prompt in PROMPTS]
    assert counts[0] > counts[1]
    return counts


@pytest.fixture(scope="module")
def ungated(model, batch):
    return model.generate(**batch, max_new_tokens=LENGTH)[:, -LENGTH:].tolist()


@pytest.fixture
def grants(plane):
    return [plane.grant(), plane.grant()]


@pytest.fixture
def permits(gate, grants):
    return [admit(gate, grant) for grant in grants]


@pytest.fixture
def streamer():
    return Recorder()


@pytest.fixture
def run(model, batch, streamer):
    def run(permits, steps=None, **arguments):
        processors = [steps] if steps else None
        arguments = {**batch, "max_new_tokens": LENGTH, "streamer": streamer, **arguments}
        return generate(model, permits, logits_processor=processors, **arguments)

    return run


@pytest.fixture
def background(gate):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit
        # A test that failed may have left its batch held.
        gate.close()


def admit(gate, grant, model=MODEL):
    until(lambda: gate.status().lease_remaining, "a lease")
    return gate.admit(grant.key, model)


def spent(gate, grants):
    gate.close()
    return [grant.spent() for grant in grants]


def outcomes(completions):
    return [(row.released, row.stop_reason) for row in completions]


def test_allowed_rows_match_ungated_ones_and_padding_is_free(
    run, gate, grants, permits, streamer, batch, ungated, prompt_tokens
):
    assert [row.tokens for row in run(permits)] == ungated
    assert streamer.puts[0] == batch.input_ids.tolist()
    assert ([streamer.row(0), streamer.row(1)], streamer.ends) == (ungated, 1)
    assert spent(gate, grants) == [count + LENGTH for count in prompt_tokens]


@pytest.mark.parametrize("ending", ["eos", "stop string", "criterion"])
def test_a_finished_row_is_neither_charged_nor_stopped(
    run, gate, grants, permits, tokenizer, ungated, prompt_tokens, ending
):
    last = ungated[0][1]
    assert last not in ungated[1]
    arguments = {
        "eos": {"eos_token_id": last},
        "stop string": {"stop_strings": tokenizer.decode(last), "tokenizer": tokenizer},
        "criterion": {"stopping_criteria": [lambda ids, _: ids[:, -1] == last]},
    }[ending]
    rows = run(permits, Steps(4, lambda: grants[0].act("revoke")), **arguments)
    assert [row.tokens for row in rows] == [ungated[0][:2], ungated[1]]
    assert spent(gate, grants) == [prompt_tokens[0] + 2, prompt_tokens[1] + LENGTH]


@pytest.mark.parametrize("at", [0, 3, LENGTH - 1])
def test_a_revoked_row_releases_nothing_more_and_the_other_finishes(
    run, gate, grants, permits, streamer, tokenizer, ungated, prompt_tokens, at
):
    stops, seen_by_criteria = [], []

    def criterion(input_ids, _):
        seen_by_criteria.append(int(input_ids[0, -1]))
        return torch.zeros(2, dtype=torch.bool)

    rows = run(
        permits,
        Steps(at, lambda: grants[0].act("revoke")),
        stopping_criteria=[criterion],
        on_stop=lambda *stop: stops.append((*stop, len(streamer.row(0)))),
    )
    assert outcomes(rows) == [(ungated[0][:at], "revoked"), (ungated[1], None)]
    padded = ungated[0][:at] + [tokenizer.pad_token_id] * (LENGTH - at)
    assert streamer.row(0) == seen_by_criteria == padded
    assert (stops, streamer.ends) == ([(0, "revoked", at)], 1)
    assert [bool(row) for row in rows] == [False, True]
    with pytest.raises(haltgate.Denied, match="revoked"):
        _ = rows[0].tokens
    assert permits[0].check().reason == "revoked"
    assert spent(gate, grants) == [prompt_tokens[0] + at, prompt_tokens[1] + LENGTH]


def test_a_lone_revoked_row_ends_its_text_stream_and_its_compute(
    model, tokenizer, grants, permits, ungated, background
):
    text = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=TIMEOUT_S)
    steps = Steps(3, lambda: grants[0].act("revoke"))
    arguments = {"streamer": text, "logits_processor": [steps], "max_new_tokens": 100}
    inputs = tokenizer(PROMPTS[0], return_tensors="pt")
    result = background(generate, model, permits[0], **inputs, **arguments)
    assert "".join(text) == tokenizer.decode(ungated[0][:3])
    assert outcomes(result.result()) == [(ungated[0][:3], "revoked")]
    assert steps.count == 4


def test_a_batch_that_is_refused_runs_no_forward_pass(run, gate, plane, streamer):
    revoked, poor = plane.grant(), plane.grant(budget=2)
    permits, steps = [admit(gate, revoked), admit(gate, poor)], Steps()
    revoked.act("revoke")
    assert outcomes(run(permits, steps)) == [([], "revoked"), ([], "exhausted")]
    assert (steps.count, streamer.puts, streamer.ends) == (0, [], 1)
    assert spent(gate, [revoked, poor]) == [0, 0]


def test_the_model_never_reads_a_refused_rows_prompt(run, model, gate, plane, tokenizer, ungated):
    read = []
    permits = [admit(gate, plane.grant(budget=2)), admit(gate, plane.grant())]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0])):
        refused, served = run(permits)
    assert (refused.stop_reason, served.tokens) == ("exhausted", ungated[1])
    assert {token for ids in read for token in ids[0].tolist()} == {tokenizer.pad_token_id}


def test_time_held_does_not_count_towards_max_time(run, grants, permits, ungated, monkeypatch):
    held = [0]

    def hour_long_pause(permit, timeout):
        held[0] += 3600
        grants[0].act("resume")

    for clock in ("time", "monotonic"):
        real = getattr(time, clock)
        monkeypatch.setattr(time, clock, lambda real=real: real() + held[0])
    monkeypatch.setattr(haltgate.Permit, "wait", hour_long_pause)
    rows = run(permits, Steps(1, lambda: grants[0].act("pause")), max_time=1800)
    assert (held, [row.tokens for row in rows]) == ([3600], ungated)


def test_a_pause_holds_the_batch_and_resumes_with_the_same_text(
    run, gate, grants, permits, streamer, ungated, prompt_tokens, background
):
    steps = Steps(2, lambda: grants[0].act("pause"))
    result = background(run, permits, steps)
    until(lambda: steps.count == 3, "the pause")
    with pytest.raises(TimeoutError):
        result.result(timeout=0.5)
    assert (steps.count, streamer.row(0), streamer.row(1)) == (3, ungated[0][:2], ungated[1][:2])
    grants[0].act("resume")
    assert [row.tokens for row in result.result(TIMEOUT_S)] == ungated
    assert spent(gate, grants) == [count + LENGTH for count in prompt_tokens]


@pytest.mark.parametrize(("paused", "revoked"), [(0, 1), (1, 0)])
def test_a_row_revoked_during_anothers_pause_is_stopped_at_once(
    run, gate, plane, grants, permits, ungated, prompt_tokens, background, paused, revoked
):
    steps, stops = Steps(2, lambda: grants[paused].act("pause")), []
    result = background(run, permits, steps, on_stop=lambda *stop: stops.append(stop))
    until(lambda: steps.count == 3, "the pause")
    receipt = f"receipts/{grants[revoked].act('revoke')['id']}"
    assert until(lambda: stops, "the stop") == [(revoked, "revoked")]
    until(lambda: plane.call(receipt)["gates"][0]["open"] == 0, "the request to end")
    grants[paused].act("resume")
    rows = result.result(TIMEOUT_S)
    assert (rows[paused].tokens, rows[revoked].released) == (ungated[paused], ungated[revoked][:2])
    assert spent(gate, grants)[revoked] == prompt_tokens[revoked] + 2


@pytest.mark.parametrize("max_hold", [0, 0.2])
def test_a_row_held_past_max_hold_is_stopped_and_frees_the_rest(
    run, gate, plane, grants, permits, ungated, max_hold
):
    # Waiting for a slice of a budget is no hold of that kind.
    permits[1] = admit(gate, plane.grant(budget=1000))
    rows = run(permits, Steps(2, lambda: grants[0].act("pause")), max_hold=max_hold)
    assert outcomes(rows) == [(ungated[0][:2], "paused"), (ungated[1], None)]


def test_a_pause_of_the_model_holds_a_permit_that_did_not_name_it(
    run, gate, plane, grants, ungated
):
    permits = [gate.admit_ignoring_scope(grant.key) for grant in grants]
    rows = run(permits, Steps(2, lambda: plane.call("fleet/pause", {"model": MODEL})), max_hold=0)
    plane.call("fleet/resume", {"model": MODEL})
    assert outcomes(rows) == [(tokens[:2], "paused") for tokens in ungated]


def test_a_budget_is_reached_exactly(run, gate, plane, ungated, prompt_tokens):
    budgets = [prompt_tokens[0] + 4, prompt_tokens[1] + LENGTH]
    grants = [plane.grant(budget=budget) for budget in budgets]
    rows = run([admit(gate, grant) for grant in grants])
    assert outcomes(rows) == [(ungated[0][:4], "exhausted"), (ungated[1], None)]
    assert spent(gate, grants) == budgets


def test_rows_that_share_a_budget_reach_it_exactly(run, gate, plane, prompt_tokens):
    grant = plane.grant(budget=sum(prompt_tokens) + 5)
    rows = run([admit(gate, grant), admit(gate, grant)])
    assert [row.stop_reason for row in rows] == ["exhausted"] * 2
    assert sum(len(row.released) for row in rows) == 5
    assert spent(gate, [grant]) == [sum(prompt_tokens) + 5]


def test_samples_of_one_prompt_pay_for_it_once(run, gate, grants, permits, prompt_tokens):
    torch.manual_seed(1)
    steps = Steps(2, lambda: grants[1].act("revoke"))
    rows = run(permits, steps, do_sample=True, num_return_sequences=2, min_new_tokens=LENGTH)
    assert [len(row.released) for row in rows] == [LENGTH, LENGTH, 2, 2]
    assert [row.stop_reason for row in rows] == [None, None, "revoked", "revoked"]
    assert spent(gate, grants) == [prompt_tokens[0] + 2 * LENGTH, prompt_tokens[1] + 4]


def go_down(plane, gate):
    plane.kill()
    until(lambda: gate.status().stale_for is not None, "the lease to run out")


def test_an_outage_inside_the_grace_releases_nothing_and_loses_nothing(
    run, plane, grants, streamer, ungated
):
    with (
        ThreadPoolExecutor(1) as pool,
        haltgate.Gate.connect(plane.url, plane.gate_token, 30, outage_grace=TIMEOUT_S) as gate,
    ):
        steps = Steps(2, lambda: go_down(plane, gate))
        result = pool.submit(run, [admit(gate, grant) for grant in grants], steps)
        until(lambda: steps.count == 3, "the outage")
        with pytest.raises(TimeoutError):
            result.result(timeout=0.5)
        assert streamer.row(0) == ungated[0][:2]
        plane.start()
        assert [row.tokens for row in result.result(TIMEOUT_S)] == ungated


def test_an_outage_past_the_grace_stops_every_row(run, plane, gate, permits, streamer, ungated):
    rows = run(permits, Steps(2, lambda: go_down(plane, gate)))
    assert outcomes(rows) == [(tokens[:2], "stale") for tokens in ungated]
    assert (streamer.row(0), streamer.ends) == (ungated[0][:2], 1)
    assert gate.status().grace_remaining == 0


def test_scope_is_tested_against_the_model_that_runs(run, gate, plane, ungated):
    other, both = plane.grant(models=["other"]), plane.grant(models=["other", MODEL])
    rows = run([admit(gate, other, "other"), admit(gate, both, "other")])
    assert outcomes(rows) == [([], "out_of_scope"), (ungated[1], None)]

    unscoped = gate.admit_ignoring_scope(other.key)
    assert outcomes(run(unscoped, streamer=None)) == [([], "out_of_scope")] * 2
    assert all(run(unscoped, streamer=None, model_name="other", max_new_tokens=1))


def test_an_error_ends_the_streamer(run, permits, streamer):
    with pytest.raises(ZeroDivisionError):
        run(permits, Steps(1, lambda: 1 / 0))
    assert (len(streamer.row(0)), streamer.ends) == (1, 1)


def test_bad_arguments_are_refused_before_any_charge(run, gate, grants, permits):
    for error, message, given, arguments in [
        (ValueError, "2 rows need", permits[:1], {}),
        (TypeError, "Gate.admit", [permits[0], None], {}),
        (ValueError, "max_hold", permits, {"max_hold": -1}),
        (ValueError, "input_ids", permits, {"input_ids": torch.tensor([1, 2])}),
        (ValueError, "pad_token_id", permits, {"pad_token_id": None, "eos_token_id": None}),
        (ValueError, "not used", permits, {"max_new_tokenz": 1}),
    ]:
        streamer = Recorder()
        with pytest.raises(error, match=message):
            run(given, streamer=streamer, **arguments)
        assert (streamer.puts, streamer.ends) == ([], 1)
    assert spent(gate, grants) == [0, 0]


UNGATEABLE = [
    ("beam_search", {"num_beams": 2}),
    ("beam_sample", {"num_beams": 2, "do_sample": True}),
    ("assisted_generation", {"prompt_lookup_num_tokens": 3}),
    ("assisted_generation", {"assistant_early_exit": 2}),
    ("assisted_generation", {"use_mtp": True}),
    ("contrastive_search", {"penalty_alpha": 0.5, "top_k": 4}),
    ("dola", {"dola_layers": "high"}),
    ("paged", {"cache_implementation": "paged"}),
    ("token_healing", {"token_healing": True}),
    ("guidance_scale", {"guidance_scale": 1.5}),
    ("output_scores", {"output_scores": True, "return_dict_in_generate": True}),
]


@pytest.mark.parametrize("source", ["arguments", "generation_config", "model"])
def test_modes_that_cannot_be_gated_are_refused(run, model, permits, streamer, monkeypatch, source):
    defaults, steps = model.generation_config, Steps()
    for message, settings in UNGATEABLE:
        config = copy.deepcopy(defaults) if source == "model" else GenerationConfig()
        for name, value in settings.items():
            setattr(config, name, value)
        if source == "model":
            monkeypatch.setattr(model, "generation_config", config)
        arguments = {"arguments": settings, "generation_config": {source: config}, "model": {}}
        with pytest.raises(haltgate.SetupError, match=message):
            run(permits, steps, **arguments[source])
    assert (steps.count, streamer.puts, streamer.ends) == (0, [], len(UNGATEABLE))


def test_other_loops_and_inputs_are_refused(run, model, permits, batch, monkeypatch):
    for name, value in [
        ("assistant_model", model),
        ("custom_generate", lambda *_, **__: None),
        ("inputs_embeds", torch.zeros(2, 3, 576)),
    ]:
        with pytest.raises(haltgate.SetupError, match=name):
            run(permits, **{name: value})
    with pytest.raises(haltgate.SetupError, match="ranks"):
        run(permits, synced_gpus=True)

    t5 = T5ForConditionalGeneration(T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8))
    with pytest.raises(haltgate.SetupError, match="decoder-only"):
        generate(t5, permits, **batch)

    # This is how a model's repository replaces the loop.
    monkeypatch.setitem(vars(model), "generate", lambda *_, **__: None)
    with pytest.raises(haltgate.SetupError, match="its generate"):
        run(permits)
