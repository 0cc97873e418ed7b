"""Tables from DomainBed's own output folders."""

import csv
import io
import json
import re

import pytest

import mbdg_repro


def test_a_forks_results_are_named_as_such(tmp_path, cli, caplog):
    arguments = {"dataset": "PACS", "algorithm": "ERM", "test_envs": [[0], [1]], "trial_seed": 0}
    line = {"args": arguments, "step": 0, "env0_in": 0.5, "env0_out": 0.5}
    (tmp_path / "results.jsonl").write_text(json.dumps(line))
    assert cli("table", tmp_path)[0] == 2
    assert "not in DomainBed's form" in caplog.text and "Error" not in caplog.text


def domainbed_rows(target, score, steps=(0, 100), **own):
    """The last step is the best on validation, and has `score` on the target."""
    arguments = {"algorithm": "ERM", "dataset": "D", "test_envs": [target], "hparams_seed": 0}
    for step in steps:
        row = {"args": arguments | {"trial_seed": 0} | own, "step": step}
        for env in range(2):
            row[f"env{env}_in_acc"] = (score if step else 0.1) if env == target else 0.99
            row[f"env{env}_out_acc"] = 0.9 if step else 0.5
        yield json.dumps(row) + "\n"


def test_domainbed_runs_in_one_file_and_a_forks_variants_stay_apart(tmp_path):
    runs = [
        (0, 0.6, "a", 0),
        (1, 0.7, "a", 0),
        (0, 0.8, "b", 0),
        (0, 0.4, "a", 1),
        (1, 0.5, "c", 1),
    ]
    lines = [
        line
        for n, (target, score, mode, trial) in enumerate(runs)
        for line in domainbed_rows(target, score, mode=mode, trial_seed=trial, job_id=n)
    ]
    (tmp_path / "results.jsonl").write_text("".join(lines))
    numbers = mbdg_repro.table(tmp_path, "training-domain")[0].numbers
    means = numbers.query("kind == 'domain'").set_index(["label", "domain"])["mean"].dropna()
    assert means.to_dict() == {
        ("ERM [mode=a]", "env0"): 50,
        ("ERM [mode=a]", "env1"): 70,
        ("ERM [mode=b]", "env0"): 80,
        ("ERM [mode=c]", "env1"): 50,
    }


def test_a_domainbed_sweep_gives_the_cells_that_domainbed_prints(real_data, cli):
    printed = real_data("domainbed-sweep-expected.txt").read_text()
    rows = [re.findall(r"(\S+) \+/- (\S+)", line) for line in printed.splitlines()]
    expected = [pair for row in rows for pair in row]
    code, out, _ = cli("table", real_data("domainbed-sweep"), "--format", "csv")
    ours = [row for row in csv.DictReader(io.StringIO(out)) if row["kind"] != "worst"]
    assert (code, len(expected)) == (0, 15)
    assert [(f"{float(r['mean']):.1f}", f"{float(r['stderr']):.1f}") for r in ours] == expected


def test_a_cut_off_domainbed_file_is_read_as_far_as_it_goes(tmp_path, caplog):
    arguments = {"algorithm": "<b>_", "dataset": "X", "test_envs": [1]}
    arguments |= {"trial_seed": 0, "hparams_seed": 0}
    row = {"args": arguments, "step": 0, "env0_out_acc": 1, "env1_out_acc": 0, "env1_in_acc": 0.25}
    (tmp_path / "results.jsonl").write_text(f'{json.dumps(row)}\n{{"args": {{"alg')
    (result,) = mbdg_repro.table(tmp_path, "training-domain")
    assert result.cells.loc["<b>_", "env1"] == "25.0"
    assert "<b>_" not in result._repr_html_()
    assert "line 2" in caplog.text and "not marked done" in caplog.text


def write_run(folder, score, steps=(0, 100), done=True, hparams=None, **arguments):
    rows = map(json.loads, domainbed_rows(0, score, steps, **arguments))
    folder.mkdir()
    lines = [json.dumps(row | {"hparams": hparams or {}}) + "\n" for row in rows]
    (folder / "results.jsonl").write_text("".join(lines))
    if done:
        (folder / "done").touch()


def cells_of(folder):
    numbers = mbdg_repro.table(folder, "training-domain", hold_out="env0")[0].numbers
    return {row.label: (round(row.mean), row.n, bool(row.missing)) for row in numbers.itertuples()}


@pytest.mark.parametrize("draw", [0, 3])
def test_two_networks_are_two_rows_and_a_drawn_rate_is_one(tmp_path, draw):
    for trial, small in enumerate([True, False, False]):
        hparams = {"resnet18": small, "lr": 0.1 + draw * trial}
        score = 0.7 + trial / 10
        write_run(
            tmp_path / str(trial), score, hparams=hparams, trial_seed=trial, hparams_seed=draw
        )
    assert cells_of(tmp_path) == {
        "ERM [resnet18=True]": (70, 1, False),
        "ERM [resnet18=False]": (85, 2, False),
    }


def test_seeds_are_trials_and_a_crash_counts_only_if_it_was_not_made_again(tmp_path):
    for seed, score in enumerate([0.7, 0.75, 0.86]):
        write_run(tmp_path / f"run{seed}", score, seed=seed)
    write_run(tmp_path / "run2_crashed", 0.86, steps=[0], done=False, seed=2)
    assert cells_of(tmp_path) == {"ERM": (77, 3, False)}
    write_run(tmp_path / "run3", 0.5, steps=[0], done=False, seed=3)
    assert cells_of(tmp_path) == {"ERM": (77, 3, True)}
