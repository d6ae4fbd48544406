import random

import pytest
from harness import TIMEOUT_S

import haltgate


def reasons(refused):
    return {id_: verdict.reason for id_, verdict in refused.items()}


@pytest.fixture
def grants(plane):
    return {name: plane.grant() for name in "abc"}


@pytest.fixture
def batch(gate, grants):
    batch = gate.batch()
    for name, grant in grants.items():
        batch[name] = gate.admit(grant.key)
    return batch


def spent(gate, grants):
    gate.close()
    return {name: grant.spent() for name, grant in grants.items()}


def test_only_those_not_allowed_come_back_and_only_the_rest_are_charged(gate, grants, batch):
    assert batch.spend() == {}
    grants["a"].act("revoke")
    grants["b"].act("pause")
    refused = {"a": "revoked", "b": "paused"}
    assert reasons(batch.check()) == refused
    assert reasons(batch.spend({"c": 10, "a": 10})) == refused
    assert reasons(batch.spend_outputs(["b", "c", "c"], [[1], [1, 2], [3]])) == refused
    assert spent(gate, grants) == {"a": 1, "b": 1, "c": 14}


def test_refusals_have_no_truth_value(grants, batch):
    calls = (batch.check, batch.spend, lambda: batch.spend_outputs(["a"], [[1]]))
    for refused in ([], ["a"]):
        for call in calls:
            with pytest.raises(TypeError, match=r"len\(refusals\) == 0"):
                bool(call())
            assert (len(call()), list(call())) == (len(refused), refused)
        grants["a"].act("revoke")


def test_a_batchs_charge_counts_as_the_permits_own(plane, gate):
    batch = gate.batch()
    batch["a"] = permit = gate.admit(plane.grant(budget=9).key)
    assert batch.spend({"a": 0}) == {}
    assert permit.needs_charge
    while "a" in batch.spend():
        assert permit.wait(TIMEOUT_S)
    assert not permit.needs_charge


def test_strangers_are_denied(plane, batch, grants):
    with haltgate.Gate.connect(plane.url, plane.gate_token, TIMEOUT_S) as other:
        batch["foreign"] = other.admit(grants["a"].key)
        assert reasons(batch.spend({"absent": 1})) == {"absent": "internal", "foreign": "internal"}


def test_a_bad_amount_charges_nobody(gate, grants, batch):
    with pytest.raises(OverflowError):
        batch.spend({"a": 1, "b": -1})
    with pytest.raises(ValueError, match="one output for each id"):
        batch.spend_outputs(["a", "b"], [[1]])
    assert spent(gate, grants) == dict.fromkeys("abc", 0)


def test_a_request_that_sits_a_step_out_keeps_its_place_for_a_refill(plane, gate):
    batch = gate.batch()
    batch["large"] = permit = gate.admit(plane.grant(budget=1_000_000).key)
    assert reasons(batch.spend({"large": 900_000})) == {"large": "refilling"}
    assert batch.spend({}) == {}
    assert permit.wait(TIMEOUT_S)
    assert batch.spend({"large": 900_000}) == {}


def test_it_behaves_as_a_dict_under_random_edits(gate, grants):
    grants["a"].act("revoke")
    ticket = gate.admit(grants["b"].key).ticket()
    choose, batch, model = random.Random(7), gate.batch(), {}
    for _ in range(2000):
        id_ = choose.randrange(20)
        if id_ in model and choose.random() < 0.5:
            del batch[id_], model[id_]
            with pytest.raises(KeyError):
                del batch[id_]
        else:
            batch[id_] = model[id_] = gate.attach(ticket)
            if choose.random() < 0.3:
                model[id_].close()
        assert len(batch) == len(model)
        assert all(id_ in batch and batch[id_] is permit for id_, permit in model.items())
        closed = {id_: "closed" for id_, permit in model.items() if not permit.check()}
        assert reasons(batch.spend(dict.fromkeys(model, 1))) == closed


def test_an_output_that_grows_is_charged_once_for_each_token(plane, gate):
    batch = gate.batch()
    permit = batch["a"] = gate.admit(plane.grant().key, model="m")
    permit.set_prompt(9)
    assert permit.spend(9)
    for output in ([1, 2], [1, 2], [1, 2, 3]):
        assert list(batch.spend_up_to(["a", "unknown"], [output, output])) == ["unknown"]
        assert permit.output_tokens == len(output)
