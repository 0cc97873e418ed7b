import pytest
import torch
from helpers import small, train

import mbdg_repro
from mbdg_repro.experiments.runs import loop


def test_a_finished_run_is_reused(colored, monkeypatch):
    spec = small(colored, "mbdg", generator__steps=2)
    run = train(spec, colored)
    monkeypatch.setattr(loop.Loop, "run", lambda *_: pytest.fail("trained again"))
    assert train(spec, colored) == run == mbdg_repro.open_run(spec.key)


def test_the_record_holds_what_the_saved_model_scores(colored, home):
    run = train(small(colored, "mbdg", transformation="known", evaluate_every=4), colored)
    record, target = run.record, colored.domain("-90%", 0, 14).train
    hits = run.model().predict(target.images()).argmax(dim=1) == target.labels
    assert record.target_accuracy == pytest.approx(hits.double().mean().item())
    assert [evaluation.step for evaluation in record.evaluations] == [4, 6]
    assert set(record.curves) == {"step", "risk", "distance", "loss", "multiplier"}
    assert record.summary()["prior_knowledge"]
    assert record.environments[0].versions["torch"] in torch.__version__
    assert record.seconds > 0
    assert str(home) not in record.model_dump_json()


def test_training_leaves_the_callers_random_state_alone(colored):
    before = torch.get_rng_state()
    train(small(colored, "mbdg", generator__steps=2), colored)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("algorithm", ["erm", "mbdg", "mbda", "mbdg-reg", "ddg-aug", "augmix"])
def test_one_training_domain_is_enough(colored, algorithm):
    record = train(small(colored, algorithm, ["+80%", "-90%"]), colored).record
    assert list(record.seen) == ["+90%"]
    assert list(record.evaluations[-1].target) == ["+80%", "-90%"]


def test_the_constraint_stops_the_classifier_from_using_colour(colored):
    budget = {"steps": 200, "batch_size": 32, "learning_rate": 3e-3, "schedule": "cosine"}
    dual = {"transformation": "known", "margin": 0.0002, "dual_step": 50}
    assert train(small(colored, "erm", **budget), colored).record.target_accuracy < 0.2
    assert train(small(colored, "mbdg", **budget, **dual), colored).record.target_accuracy > 0.5
