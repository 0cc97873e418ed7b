"""Runs that take days: watching one, and not training one twice under two profiles."""

import json

import pytest
from helpers import interrupt, small, train

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments.runs import loop

TINY = {"backbone": "convnet", "width": 8, "pixels": 16, "steps": 2, "batch_size": 2}
TINY |= {"augmentation": "none"}


def test_an_unfinished_run_shows_its_step_terms_and_curves(few, cli):
    data = few["colored"]
    spec = small(data, "mbdg", transformation="known")
    folder = interrupt(spec, data, at=4)
    (row,) = json.loads(cli("runs", "--json")[1])
    so_far = mbdg_repro.history_of(spec.key)
    assert (row["step"], row["steps"]) == (so_far.step, 6) == (4, 6)
    assert f"step 4 of 6, loss {row['terms']['loss']:.3g}, multiplier" in cli("runs")[1]
    folder.progress_file.unlink()  # As in a run of an earlier release.
    assert mbdg_repro.history_of(folder.path).curves == so_far.curves

    curves = train(spec, data).record.curves
    assert so_far.curves == {name: curve[:4] for name, curve in curves.items()}
    assert row["terms"] == {name: curve[3] for name, curve in curves.items() if name != "step"}
    assert mbdg_repro.history_of(spec.key).curves == curves
    assert json.loads(cli("runs", "--json")[1])[0]["terms"] is None
    with pytest.raises(InputError, match="has taken a step"):
        mbdg_repro.history_of("erm-0")


@pytest.mark.parametrize(
    ("algorithm", "trial", "is_a_twin"), [("erm", 1, True), ("mbdg", 0, True), ("mbdg", 1, False)]
)
def test_a_twin_is_not_trained_again(folder, monkeypatch, algorithm, trial, is_a_twin):
    """In trial 1, the gpu profile has trial 0's G, and the paper profile learns its own."""
    data = mbdg_repro.load(folder)
    settings = TINY | ({"transformation": "colour"} if algorithm == "mbdg" else {})
    on_gpu, on_paper = (
        mbdg_repro.plan(
            data, algorithm, data.domains[-1], profile=p, trial=trial, settings=settings
        )
        for p in ("gpu", "paper")
    )
    first = train(on_gpu, data)
    trained = []
    run_loop = loop.Loop.run
    monkeypatch.setattr(loop.Loop, "run", lambda *a: trained.append(a) or run_loop(*a))
    train(on_paper, data)
    assert on_gpu.key != on_paper.key and bool(trained) != is_a_twin

    mbdg_repro.remove_runs([on_gpu.key, *(run.key for run in on_gpu.prerequisites)])
    second = mbdg_repro.open_run(on_paper.key)
    assert second.record.spec == on_paper and len(second.evaluate(data))
    assert (second.record.weights_sha256 == first.record.weights_sha256) == is_a_twin
    assert algorithm == "erm" or second.transformation().seen == data.domains[:-1]
