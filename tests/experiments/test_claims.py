"""Verdicts against arithmetic by hand, and the papers' tables with cells that were not run."""

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, defined_in, small, train

from mbdg_repro.experiments.store.record import Evaluation
from mbdg_repro.experiments.tables.claims import Effect, verdict
from mbdg_repro.experiments.tables.selection import LAST_STEP, RULES
from mbdg_repro.notebook import frames
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.layouts import Layout, compare, fitting_rule

NOTEBOOK = defined_in("28")
Scores, accuracies, printed = NOTEBOOK.Scores, NOTEBOOK.accuracies, NOTEBOOK.printed


def effect(*values):
    return Effect(pd.Series(values, dtype=float))


def scores(**methods):
    """Each method has a (trial, domain, value) for each run."""
    rows = [(m, d, t, v, f"{m}{t}{d}") for m, runs in methods.items() for t, d, v in runs]
    return Scores(pd.DataFrame(rows, columns=NOTEBOOK.COLUMNS))


def judged(*parts, **options):
    return NOTEBOOK.judge(NOTEBOOK.Claim("Table 1", "A claim", *parts, **options))


def test_a_claim_that_a_measure_is_lower_shows_the_plain_difference():
    table = scores(low=[(t, "a", 1 + t) for t in range(3)], high=[(t, "a", 9) for t in range(3)])
    row = judged(table, "low", ["high"], ["a"], sign=-1)
    assert (row["verdict"], row["ours"]) == ("reproduced", -7) and row["low"] < -7 < row["high"]
    assert judged(table, "high", ["low"], ["a"], sign=-1)["verdict"] == "not reproduced"


def test_a_claim_of_two_halves_has_the_verdict_of_the_worse():
    table = scores(new=[(t, d, value + t) for t in range(3) for d, value in [("a", 90), ("b", 1)]])
    second = NOTEBOOK.Claim("", "", table, "new", [], ["b"], needed=50)
    assert judged(table, "new", [], ["a"], needed=50)["verdict"] == "reproduced"
    row = judged(table, "new", [], ["a"], needed=50, also=second)
    assert (row["claim"], row["verdict"], row["ours"]) == ("A claim", "not reproduced", 2)


def test_the_interval_is_students():
    # The deviation is 1, and the tables give t = 2.920 for 95% at two degrees of freedom.
    assert effect(1, 2, 3).interval == pytest.approx((2 - 2.92 / 3**0.5, 2 + 2.92 / 3**0.5), 1e-3)


@pytest.mark.parametrize(
    ("values", "needed", "published", "expected"),
    [
        ((1, 2, 3), 0, 50, "reproduced"),
        ((1, 2, 3), 1, 2, "inconclusive"),
        ((1, 2, 3), 4, math.nan, "not reproduced"),
        ((-1, 0, 1), 0, 1.6, "inconclusive"),
        ((-1, 0, 1), 0, 1.7, "not reproduced"),
        ((-1, 0, 1), 0, math.nan, "inconclusive"),
        ((0, 0, 0), 0, math.nan, "not reproduced"),
        ((60,), 0, 1, "inconclusive"),
        ((-60,), 0, 1, "inconclusive"),
        ((60, 60), 0, 1, "inconclusive"),
        ((-60, -60), 0, 1, "inconclusive"),
        ((), 0, 1, "not run"),
    ],
)
def test_verdicts(values, needed, published, expected):
    assert verdict(effect(*values), needed, published) == expected


def test_a_lead_is_paired_by_trial_over_the_best_rival_and_needs_every_domain():
    table = scores(
        new=[(0, "a", 10), (0, "b", 20), (1, "b", 60), (1, "a", 50), (2, "a", 99)],
        weak=[(t, d, 1) for t in (0, 1, 2) for d in "ab"],
        strong=[(1, "a", 50), (1, "b", 54), (0, "a", 14), (0, "b", 14)],
    )
    lead = table.lead("new", ["weak", "strong"], ["a", "b"])
    assert (lead.values.to_dict(), lead.rival) == ({0: 1, 1: 3}, "strong")
    lower = judged(table, "new", ["weak", "strong"], ["a", "b"], sign=-1)
    assert (lower["rival"], lower["ours"]) == ("weak", 34)
    assert verdict(table.lead("new", ["absent"], ["a"])) == "not run"
    assert verdict(table.lead("new", ["weak"], ["a", "c"])) == "not run"


def test_a_rival_that_was_not_run_lets_a_claim_fail_and_never_pass():
    table = scores(
        high=[(0, "a", 9), (1, "a", 9.1), (2, "a", 9.2)], low=[(t, "a", 1) for t in (0, 1, 2)]
    )
    assert verdict(table.lead("high", ["low"], ["a"])) == "reproduced"
    assert verdict(table.lead("high", ["low", "absent"], ["a"])) == "inconclusive"
    behind = table.lead("low", ["high", "absent"], ["a"])
    assert verdict(behind) == "not reproduced"
    table = replace(table, frame=table.frame.replace({"low": "erm", "high": "irm"}))
    claim = NOTEBOOK.Claim("Table 1", "<i>ERM</i> wins", table, "erm", ["irm", "arm"], ["a"])
    shown = NOTEBOOK.tabulate({"wins": claim}, "")
    assert re.search(r"&gt; wins<br><small>Table 1 · .*1 rival left out", shown._repr_html_())


def test_a_lucky_rival_among_fourteen_refutes_a_true_claim_under_once_in_twenty():
    """The method leads every rival by just what the paper says. The best alone does so oftener."""
    draws = np.random.default_rng(0)
    corrected = uncorrected = 0
    for scores in draws.normal(size=(3000, 15, 3)):
        best, *others = sorted(0.5 + scores[0] - scores[1:], key=np.mean)
        corrected += Effect(best, other_leads=others).interval[1] <= 0.5
        uncorrected += Effect(best).interval[1] <= 0.5
    assert corrected / 3000 < 0.05 < 0.1 < uncorrected / 3000


def test_beating_all_needs_a_clear_lead_over_each_and_not_only_over_the_best():
    rivals = {"steady": effect(8, 8.1, 8.2), "erratic": effect(0, 5, 15)}
    lead = effect(10, 10, 10).over(rivals)
    assert (lead.rival, verdict(lead)) == ("steady", "inconclusive")


def test_a_method_whose_constraint_did_not_act_is_not_tested():
    table = scores(
        high=[(t, "a", 9 + t / 10) for t in (0, 1, 2)], low=[(t, "a", 1) for t in (0, 1, 2)]
    )
    for idle, expected in [({"high0a"}, "reproduced"), ({"high0a", "high1a"}, "not tested")]:
        assert verdict(replace(table, inactive=idle).lead("high", ["low"], ["a"])) == expected
    with_an_idle_rival = replace(table, inactive={"high0a", "high1a"})
    assert verdict(with_an_idle_rival.lead("low", ["high"], ["a"])) == "not reproduced"


def test_one_failed_generator_leaves_a_claim_not_tested():
    table = scores(high=[(t, "a", 5 + t) for t in range(3)], low=[(t, "a", 1) for t in range(3)])
    assert verdict(table.lead("high", ["low"], ["a"])) == "reproduced"
    with_a_blank_g = replace(table, failed=frozenset({"high0a"}))
    assert verdict(with_a_blank_g.lead("high", ["low"], ["a"])) == "not tested"


def test_a_tables_cell_knows_whether_the_constraint_of_its_runs_acted():
    records = ResultsFolder(ROOT / "figures/11_pacs").read_runs("classifiers")
    mbdg = [r for r in records if r.spec.algorithm == "mbdg" and not r.spec.changed]
    slack = [r.model_copy(update={"curves": {"distance": [0], "multiplier": [1]}}) for r in mbdg]
    for runs, expected in [(mbdg, True), (slack, False)]:
        assert accuracies(runs).of("mbdg", ["sketch"]).acted == expected


def test_no_recorded_claim_is_settled_on_under_three_trials():
    claims = pd.concat(map(pd.read_csv, ROOT.glob("figures/28_claims/*.csv")))
    settled = claims[claims["verdict"].str.endswith("reproduced")]
    assert len(settled) and settled["n"].min() >= 3
    assert (claims["verdict"] == "not run").equals(claims["n"] == 0)


def test_published_leads_are_those_that_the_papers_state():
    pacs = printed("MBDG", "pacs", "leave-one-domain-out")
    rivals = sorted(set(pacs.frame["method"]) - {"mbdg"})
    assert len(rivals) == 14
    assert pacs.lead("mbdg", rivals, ["sketch"]).mean == pytest.approx(85.2 - 78.6)
    assert printed("DDG", "pacs", "oracle").of("ddg-aug", ["cartoon"]).mean == 86.3


@pytest.fixture
def with_curve(colored):
    """Call it for a record whose held-out accuracies are given. Validation prefers the first."""
    record = train(small(colored, "erm"), colored).record

    def make(*curve, **changes):
        evaluations = [
            Evaluation(step=step, validation={"+90%": 1 / step, "-90%": x}, target={"-90%": x})
            for step, x in enumerate(curve, start=1)
        ]
        spec = record.spec.model_copy(update={"changed": {}} | changes)
        return record.model_copy(
            update={"evaluations": evaluations, "spec": spec, "step": len(curve)}
        )

    return make


def test_the_last_step_reads_no_other_draw_and_no_other_checkpoint(with_curve):
    records = [with_curve(0.9, 0.2), with_curve(0.1, 0.8, draw=1)]
    assert accuracies(records).of("erm", ["-90%"]).mean == 20
    assert accuracies(records, "oracle").of("erm", ["-90%"]).mean == 80
    assert fitting_rule(records[:1], "oracle") == LAST_STEP
    assert fitting_rule(records, "leave-one-domain-out") == RULES["training-domain"]


def test_a_papers_table_says_what_was_not_run(with_curve, colored):
    layout = Layout("colored-mnist", colored.domains, ["irm", "erm"], "DomainBed", "oracle")
    table = compare([with_curve(0.2), with_curve(0.4, trial=1)], LAST_STEP, layout)
    cells = table.cells
    assert cells.loc["ERM", ["+90%", "-90%", "n"]].tolist() == ["–", "30.0 ± 7.1", "2"]
    assert cells.loc["IRM", "-90%"] == "–" and "has no run" in table.notes[-1]
    assert cells.loc["ERM", "published, -90%"] == "28.7 ± 0.5"

    nothing = compare([], LAST_STEP, layout)
    assert set(nothing.cells[list(colored.domains)].to_numpy().flat) == {"not run"}
    assert nothing.cells["published, average"].tolist() == ["57.8", "67.7"]
    assert nothing.numbers["mean"].isna().all()


def test_steadiness_is_the_mean_and_the_largest_fall(with_curve):
    (row,) = frames.steadiness([with_curve(0.1, 0.8, 0.6, 0.5, 1.0)]).itertuples()
    assert (row.mean, row.fall, row.accuracy) == pytest.approx((60, 30, 100))
