"""The rules on records made by hand, and the tables against DomainBed's own."""

import math
import shutil
from contextlib import suppress

import pytest
from helpers import python, small, train

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.store.record import Evaluation
from mbdg_repro.experiments.tables.accuracy import tabulate
from mbdg_repro.experiments.tables.labels import Row
from mbdg_repro.experiments.tables.selection import RULES, Experiment, Outcome


def outcome(held_out, evaluations, draw=0, trial=0, domains="abc", dataset="toy"):
    steps = [
        Evaluation(**{"step": step, "validation": {}, "target": {}} | scores)
        for step, scores in enumerate(evaluations, start=1)
    ]
    identity = (f"{''.join(held_out)}-{trial}-{draw}", Experiment(dataset, "laptop"))
    method = Row("erm", "ERM")
    return Outcome(*identity, method, tuple(domains), frozenset(held_out), trial, draw, steps)


def scores(own, a, b, after, target):
    return {
        "validation": {"a": a, "b": b, "c": own},
        "transformed": {"a": after, "b": after},
        "target": {"c": target},
    }


def pair(other, accuracies, draw):
    return outcome(other + "c", [{"target": {other: x, "c": 1 - x}} for x in accuracies], draw)


RUNS = [
    outcome("c", [scores(1.0, 0.9, 0.9, 0.1, 0.11), scores(0.5, 1.0, 0.7, 0.2, 0.12)], draw=0),
    outcome("c", [scores(0.0, 0.1, 0.1, 0.8, 0.21), scores(0.6, 0.2, 0.2, 0.3, 0.22)], draw=1),
    pair("a", [0.9, 0.6], draw=0),
    pair("b", [0.1, 0.6], draw=0),
    pair("a", [0.5, 0.1], draw=1),
    pair("b", [0.5, 0.9], draw=1),
]


def cell(outcomes, rule, target="c"):
    return tabulate(outcomes, RULES[rule], [target]).numbers.iloc[0]


@pytest.mark.parametrize(
    ("rule", "accuracy", "trace"),
    [
        ("training-domain", 11, "c-0-0@1"),
        ("leave-one-domain-out", 12, "c-0-0@2"),
        ("transformed-validation", 21, "c-0-1@1"),
        ("oracle", 22, "c-0-1@2"),
    ],
)
def test_each_rule_picks_its_own_checkpoint(rule, accuracy, trace):
    result = tabulate(RUNS, RULES[rule], ["c"])
    assert result.numbers[["mean", "runs"]].to_numpy().tolist() == [[accuracy, trace]]
    assert result.cells.loc["ERM", "c"] == f"{accuracy}.0"
    assert ("sees the target" in result.caption) == (rule == "oracle")


def test_ties_go_to_the_first_step_and_the_last_draw():
    runs = [outcome("c", [scores(0, 1, 1, 1, 0)] * 2, draw) for draw in (1, 2, 0)]
    assert cell(runs, "training-domain")["runs"] == "c-0-2@1"


def test_wilds_selects_by_its_validation_domain_and_fmow_by_its_worst_region():
    def run(regions):
        steps = [
            {
                "validation": {"a": 1 - ood, "ood-validation": ood},
                "target": {"test": ood / 2},
                "worst_region": {"ood-validation": 1 - ood, "test": ood / 4} if regions else {},
            }
            for ood in (0.4, 0.8)
        ]
        return [outcome(["test"], steps, domains=["a", "ood-validation", "test"])]

    assert tabulate(run(False), RULES["ood-validation"]).numbers["mean"].tolist() == [40]
    assert tabulate(run(True), RULES["ood-validation"]).numbers["mean"].tolist() == [20, 10]
    assert cell(run(False), "training-domain", "test")["mean"] == 20


def test_a_cell_names_what_it_lacks_and_no_average_hides_it():
    result = tabulate(RUNS[:-1], RULES["leave-one-domain-out"])
    assert result.cells.loc["ERM"].tolist() == ["–*", "–*", "12.0*", "–", "–", "0–1"]
    assert "* ERM, c, lacks a run without b and c (trial 0, draw 1)." in result.notes
    assert all("trial 0, draw 1" in form() for form in (result.to_latex, result.to_markdown))


def test_average_worst_and_error_follow_the_trials():
    accuracies = {"a": (0.9, 0.7), "b": (0.2, 0.6)}
    runs = [
        outcome(name, [{"validation": {name: 1}, "target": {name: x}}], 0, trial, "ab")
        for name, both in accuracies.items()
        for trial, x in enumerate(both)
    ]
    row = tabulate(runs, RULES["oracle"]).cells.loc["ERM"].tolist()
    assert row == ["80.0 ± 7.1", "40.0 ± 14.1", "60.0 ± 3.5", "40.0 ± 14.1", "2"]
    with pytest.raises(InputError, match="never pooled"):
        tabulate([*runs, outcome("a", [], dataset="other")], RULES["oracle"])


def test_a_store_is_split_by_data_and_settings_and_outlives_a_damaged_record(
    colored, rotated, home, caplog
):
    plain = train(small(colored, "erm"), colored)
    train(small(colored, "erm", learning_rate=0.1), colored)
    train(small(rotated, "erm"), rotated)
    damaged = shutil.copytree(plain.path, home / "runs" / "damaged")
    (damaged / "record.json").write_text("{")

    first, second = mbdg_repro.table(home, "oracle")
    assert "colored-mnist-5k, smoke" in first.caption and "rotated-mnist-5k" in second.caption
    assert first.cells.index.tolist() == [
        "ERM, batch_size=4, learning_rate=0.1, steps=6",
        "ERM, batch_size=4, steps=6",
    ]
    assert first.cells["-90%"].iloc[1] == f"{100 * plain.record.target_accuracy:.1f}*"
    assert first.cells["published, -90%"].iloc[1] == "28.7 ± 0.5"
    assert "damaged/record.json" in caplog.text

    script = "import sys, mbdg_repro; mbdg_repro.table(sys.argv[1]); print('torch' in sys.modules)"
    assert python("-c", script, home).stdout == "False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no folder"),
        (["."], "holds no finished run"),
        ([".", "--selection", "orcle"], "Did you mean 'oracle'"),
        ([".", "--format", "html"], "markdown, csv, latex"),
    ],
)
def test_bad_requests_for_a_table(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, _, error = cli("table", *arguments)
    assert code == 2 and message in error


@pytest.mark.parametrize("fault", ["diverged", "damaged"])
def test_a_lost_trial_marks_its_cell_which_is_then_not_bold(folder, home, plugins, fault):
    class Shaky(ALGORITHMS["erm"], name="shaky"):
        def loss(self, batch):
            factor = math.nan if fault == "diverged" and self.spec.trial == 1 else 1
            return {"loss": super().loss(batch)["loss"] * factor}

    for algorithm, trial in [("erm", 0), ("shaky", 0), ("shaky", 1)]:
        with suppress(mbdg_repro.DivergedError):
            run = mbdg_repro.fit(folder, algorithm, "night", profile="smoke", trial=trial)
    if fault == "damaged":
        (run.path / "record.json").write_text("{")
    (table,) = mbdg_repro.table(home, "last-step", hold_out="night", baseline="erm")
    assert table.cells["night"].str.endswith("*").to_dict() == {"ERM": False, "shaky": True}
    assert table.cells.at["shaky", "difference from ERM"].endswith("*")
    assert table.best == {("ERM", "night")}
