"""A researcher's own row: what `table` shows, paired differences, and LaTeX for a paper."""

import io

import pandas as pd
import pytest
from helpers import ROOT
from scipy.stats import ttest_rel

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.notebook.folder import ResultsFolder

COLOURED, ROTATED, SWEPT = (
    ROOT / "figures" / name for name in ("04_colored_mnist", "06_rotated_mnist", "12_selection")
)


def last_scores(folder, algorithm, domains):
    """By trial and domain, straight from the records."""
    runs = ResultsFolder(folder).read_runs("classifiers")
    records = [record for record in runs if record.spec.algorithm == algorithm]
    alone = [r for r in records if r.spec.draw == 0 and len(r.spec.held_out) == 1]
    scores = {(r.spec.trial, *r.spec.held_out): 100 * r.target_accuracy for r in alone}
    return pd.Series(scores).unstack()[domains]


@pytest.mark.parametrize(
    ("folder", "domains"), [(COLOURED, ["+90%", "+80%", "-90%"]), (ROTATED, ["0", "75"])]
)
def test_a_difference_has_the_interval_of_a_paired_test(folder, domains):
    (table,) = mbdg_repro.table(folder, "last-step", hold_out=domains, rows="irm", baseline="ERM")
    irm, erm = (last_scores(folder, name, domains).mean(axis=1) for name in ("irm", "erm"))
    (row,) = table.numbers.query("kind == 'difference'").itertuples()
    assert (row.low, row.high) == pytest.approx(ttest_rel(irm, erm).confidence_interval(0.9))
    assert (row.mean, row.n) == pytest.approx(((irm - erm).mean(), 3))
    assert list(table.cells.index) == ["ERM", "IRM"]


def test_a_row_that_lacks_one_of_the_baselines_domains_has_no_difference():
    (table,) = mbdg_repro.table(ROTATED, "last-step", rows="irm", baseline="erm")
    assert table.cells.loc["IRM", "difference from ERM"] == "–*"


def test_the_last_step_reads_the_default_settings_alone():
    (table,) = mbdg_repro.table(SWEPT, "last-step", hold_out="-90%", rows="mbdg")
    (mean,) = table.numbers["mean"]
    assert mean == pytest.approx(last_scores(SWEPT, "mbdg", "-90%").mean())
    assert "3 trials, 1 draw" in table.caption


def test_the_command_chooses_datasets_and_rows_in_order(cli):
    chosen = ["--dataset=colored-mnist", "--row=vrex", "--row=IRM", "--selection=last-step"]
    code, out, _ = cli("table", COLOURED, ROTATED, *chosen, "--format=csv")
    numbers = pd.read_csv(io.StringIO(out))
    assert code == 0 and set(numbers["dataset"]) == {"colored-mnist"}
    assert list(numbers["label"].unique()) == ["VREx", "IRM"]

    _, out, _ = cli(
        "table", COLOURED, *chosen, "--hold-out=+90%", "--hold-out=-90%", "--format=latex"
    )
    assert r"\label{tab:colored-mnist-laptop-last-step}" in out
    rows = [line.split(" & ") for line in out.splitlines() if line.startswith(("VREx", "IRM"))]
    assert [["textbf" in cell for cell in row[1:3]] for row in rows] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"rows": "mbgd"}, "Did you mean 'mbdg'"),
        ({"datasets": "pacs"}, "Unknown dataset"),
        ({"hold_out": "sketch"}, "Unknown domain"),
        ({"baseline": "mbdg"}, "names 2 of a table's rows"),
        ({"baseline": "ddg"}, "names 0 of a table's rows"),
    ],
)
def test_a_name_that_fits_nothing_or_too_much_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        mbdg_repro.table(COLOURED, "last-step", **asked)


def test_a_sweep_for_the_last_step_plans_one_draw(colored):
    options = {"hold_out": "-90%", "profile": "smoke", "trials": 3, "dry_run": True}
    assert len(mbdg_repro.sweep(colored, "erm", "last-step", **options).runs) == 3
    with pytest.raises(InputError, match="no draws"):
        mbdg_repro.sweep(colored, "erm", "last-step", draws=2, **options)
