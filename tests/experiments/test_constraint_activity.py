"""Whether a constraint was active: what a run measures, and what its table and warnings say."""

import pytest
import torch
from helpers import cross_entropy, kl, ready, small, train

from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.tables import constraint_activity
from mbdg_repro.experiments.tables.warnings import warnings_of
from mbdg_repro.notebook import frames


def test_the_share_of_the_gradient_equals_hand_arithmetic(colored):
    learner, batch = ready(colored, "mbdg", multiplier=30.0)
    f = learner.classifier
    with seeded(0):
        distance = kl(f(batch.images), f(learner.transformation.sample(batch.images)))
    of_risk, of_penalty = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(f.parameters()))]).norm()
        for loss in (cross_entropy(f(batch.images), batch.labels), 30 * distance)
    )
    learner.probed = {}
    with seeded(0):
        learner.update(batch)
    expected = of_penalty / (of_risk + of_penalty)
    torch.testing.assert_close(learner.probed["gradient_share"], expected)


@pytest.fixture
def with_curves(few):
    data = few["colored"]
    record = train(small(data, "mbdg", margin=0.1, transformation="known"), data).record

    def make(distances, multipliers, *shares):
        curves = {"distance": distances, "multiplier": multipliers}
        probes = [{"gradient_share": share} for share in shares]
        return record.model_copy(update={"curves": curves, "probes": probes})

    return make


def test_a_constraint_acts_if_it_binds_and_reaches_the_gradient(with_curves):
    assert (
        constraint_activity.binding_share(with_curves([0.3, 0.09, 0.3, 0.01], [1, 1, 0, 1])) == 0.5
    )
    assert constraint_activity.acted(with_curves([0.3], [1], 0.0, 0.04))
    assert constraint_activity.acted(with_curves([0.3], [1]))
    assert not constraint_activity.acted(with_curves([0.3], [1], 0.0, 0.004))
    assert not constraint_activity.acted(with_curves([0.01], [1], 0.5))
    table = frames.constraint_table([with_curves([0.3], [1], 0.5), with_curves([0.01], [1], 0.1)])
    assert table.cells.iloc[0, -3:].tolist() == ["50%", "30.0%", "1 of 2"]


@pytest.mark.parametrize("algorithm", ["ddg", "ddg-released"])
def test_a_margin_that_no_error_reaches_is_reported(few, algorithm):
    data = few["rotated"]
    loose, tight = (
        train(small(data, algorithm, steps=30, margin=margin), data) for margin in (2, 0.025)
    )
    assert "slack, so the run does not test it: it bound at 0%" in str(warnings_of(loose.record))
    assert "slack" not in str(warnings_of(tight.record))


def test_the_distance_in_a_table_is_the_error_whatever_the_margin(few):
    data = few["rotated"]
    settings = {"additions": False, "reading": "printed", "steps": 1}
    records = [train(small(data, "ddg", margin=m, **settings), data).record for m in (0, 0.05, 2)]
    error, excess, nothing = (record.curves["distance"][0] for record in records)
    assert error > excess > nothing == 0
    assert frames.endings(records)["distance"].tolist() == pytest.approx(3 * [error], rel=1e-3)
    without_probes = records[1].model_copy(update={"probes": []})
    assert frames.constraint_table([without_probes]).cells["distance"].item().startswith("≤")
    assert constraint_activity.binding_share(without_probes) == 1 and not constraint_activity.acted(
        without_probes
    )
    assert frames.endings([without_probes])["distance"].item() >= error - 1e-4
