"""The notebooks' grids, their cost, and what happens when data or a run is missing."""

import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
from helpers import ROOT
from nbclient.exceptions import DeadKernelError

import mbdg_repro
from mbdg_repro import RunError
from mbdg_repro.experiments import system
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.profiles import PROFILES
from mbdg_repro.experiments.system import bundled
from mbdg_repro.notebook import Study, reproduce
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.grids import Request, Rows, plan_rows, searched
from mbdg_repro.notebook.kernels import OwnKernel
from mbdg_repro.notebook.parameters import FAILED, RETRAIN, declared_parameters, find_notebooks
from mbdg_repro.notebook.planning import Plan


def test_the_paper_profile_has_domainbeds_360_runs_a_row_and_rules_share_them(colored):
    rules = [searched(["erm"], "oracle"), searched(["erm"], "leave-one-domain-out")]
    for grid in (rules, rules[::-1]):
        specs = plan_rows(colored, grid, "paper")
        assert len(specs) == len({spec.key for spec in specs}) == 360
        assert {spec.score_target for spec in specs} == {"always"}


def test_a_dry_run_trains_nothing_and_counts_shared_runs_once(cli, home, tmp_path):
    arguments = ("00", "03", "13", "--profile=laptop", "--dry-run", "--output", tmp_path / "out")
    code, output, _ = cli("reproduce", *arguments)
    # G, ERM and MBDG, and then two more forms of MBDG.
    assert code == 0 and "In all: 5 runs to make" in output
    assert not list(home.glob("runs/*")) and not (tmp_path / "out/figures").exists()


def test_a_notebook_without_its_data_is_skipped_and_the_others_go_on(
    cli, data_folder, tmp_path, monkeypatch
):
    chosen = find_notebooks(["24", "28"])
    monkeypatch.setattr("mbdg_repro.notebook.reproduce.find_notebooks", lambda names: chosen)
    code, output, _ = cli("reproduce", "--profile=paper", "--device=cpu", "--output", tmp_path)
    assert code == 0 and "24_vlcs skipped" in output and "mbdg-repro download vlcs" in output
    # With no record at this profile, no laptop result is taken in its place.
    verdicts = (tmp_path / "figures/28_claims/verdicts.csv").read_text()
    assert "not run" in verdicts and "reproduced" not in verdicts and "laptop" not in verdicts


def test_a_kernel_that_dies_fails_its_notebook_alone(cli, tmp_path, monkeypatch):
    parameters = nbformat.v4.new_code_cell(
        'profile = "smoke"\ndevice = "auto"\noutput = ""', metadata={"tags": ["parameters"]}
    )
    metadata = {"kernelspec": {"name": "python3", "language": "python", "display_name": ""}}
    notebooks = {tmp_path / "dies.ipynb": "import os; os._exit(9)", tmp_path / "lives.ipynb": "1"}
    for path, source in notebooks.items():
        cells = [parameters, nbformat.v4.new_code_cell(source)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    monkeypatch.setattr("mbdg_repro.notebook.reproduce.find_notebooks", lambda names: notebooks)
    code, output, _ = cli("reproduce", "--output", tmp_path / "out")
    assert code == 1 and "dies failed with a dead kernel" in output and "lives.ipynb" in output


def test_smoke_checks_at_once_redraw_the_recorded_tables_and_report_in_order(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("mbdg_repro.notebook.reproduce.capacity", lambda: 2)
    code, output, _ = cli("reproduce", "23", "28", "--output", tmp_path)
    assert code == 0 and output.index("23_stability") < output.index("28_claims")
    for name in ("23_stability/steadiness.md", "28_claims/verdicts.md"):
        assert (tmp_path / "figures" / name).read_bytes() == (
            bundled("figures") / name
        ).read_bytes()


def test_the_laptop_batch_trains_only_what_the_records_lack(
    colored, tmp_path, new_home, monkeypatch
):
    monkeypatch.setitem(PROFILES, "laptop", PROFILES["smoke"])
    given = declared_parameters(*find_notebooks(["04"]))
    given |= {"profile": "laptop", "output": str(tmp_path), "held_out": "-90%", "trials": 1}

    def trained(*rows):
        new_home()
        study = Study("04_colored_mnist", **given)
        study.keep_runs("classifiers", study.sweep(colored, rows))
        assert len(study.yours.runs("classifiers")) == len(rows)
        return sorted(mbdg_repro.list_runs()["algorithm"])

    assert trained(Rows(["erm"]), Rows(["irm"])) == ["erm", "irm"]
    assert trained(Rows(["erm"]), Rows(["irm"], settings={"weight": 3})) == ["irm"]
    monkeypatch.setenv(RETRAIN, "1")
    assert trained(Rows(["erm"])) == ["erm"]


def test_a_run_that_only_another_notebook_records_is_free_but_not_yet_this_ones(
    colored, tmp_path, new_home, monkeypatch
):
    monkeypatch.setitem(PROFILES, "laptop", PROFILES["smoke"])
    given = {"profile": "laptop", "output": str(tmp_path), "held_out": "-90%", "trials": 1}
    first = Study("04_colored_mnist", **declared_parameters(*find_notebooks(["04"])) | given)
    records = first.sweep(colored, [Rows(["erm"])])
    ResultsFolder(tmp_path / "04_colored_mnist").write_runs("classifiers", records)
    new_home()
    given = declared_parameters(*find_notebooks(["12"])) | given | {"dry_run": True}
    second = Study("12_selection", **given)
    second.sweep(colored, [Rows(["erm"])], more=True)
    (request,) = second.requests
    assert (request.unknown, request.unrecorded) == ([], [records[0].spec])


def test_a_failed_draw_is_left_out_and_a_sweep_of_only_failures_stops(
    colored, tmp_path, monkeypatch
):
    sizes = PROFILES["smoke"]["digits"]["classifier"]
    diverging = sizes | {"search": {"learning_rate": {"choices": [1e30]}}}
    monkeypatch.setitem(PROFILES, "laptop", {"digits": {"classifier": diverging}})
    given = declared_parameters(*find_notebooks(["04"]))
    given |= {"profile": "laptop", "output": str(tmp_path), "held_out": "-90%", "trials": 1}
    study = Study("04_colored_mnist", **given)

    (record,) = study.sweep(colored, [Rows(["erm"], draws=2)])
    assert (record.spec.draw, record.spec.held_out) == (0, ("-90%",))
    with pytest.raises(RunError, match="became nan"):
        study.sweep(colored, [Rows(["erm"], settings={"learning_rate": 1e30})])


PLANTED = """
import torch
from mbdg_repro import Algorithm


class Greedy(Algorithm, name="augmix", title="AugMix"):
    def loss(self, batch):
        raise torch.OutOfMemoryError("CUDA out of memory.")
"""


def test_a_run_that_runs_out_of_memory_leaves_the_other_rows(tmp_path, cli, monkeypatch):
    (original,) = find_notebooks(["21"])
    notebook = nbformat.read(original, 4)
    notebook.cells.insert(3, nbformat.v4.new_code_cell(PLANTED))
    nbformat.write(notebook, tmp_path / original.name)
    monkeypatch.setattr(
        "mbdg_repro.notebook.reproduce.find_notebooks", lambda _: [tmp_path / original.name]
    )
    code, printed, _ = cli("reproduce", "21", "--output", tmp_path / "out")
    table = (tmp_path / "out/figures/21_augmentation/accuracy.md").read_text(encoding="utf-8")
    assert code == 1 and "These runs failed" in printed
    assert re.search(r"\| ERM \|.*\d", table)
    assert re.search(r"AugMix lacks 1 run that failed.*Out of memory", table)


@pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets")
def test_a_kernels_sockets_fit_under_a_long_temporary_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / ("long" * 25)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert len(f"{OwnKernel().ip}-5") <= 103


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """`reproduce 04 --profile laptop --retrain` on a copy of its folder. Call it with what the
    notebook does, given the folder that it writes to."""
    figures = tmp_path / "figures"
    shutil.copytree(ROOT / "figures/04_colored_mnist/records", figures / "04_colored_mnist/records")
    for module in (reproduce, system):
        monkeypatch.setattr(module, "committed_figures", lambda: figures)
    monkeypatch.setattr(reproduce, "default_outputs", lambda _: tmp_path / "outputs")

    def run(notebook, data=OUTLINES["colored-mnist"]):
        plan = Plan("04_colored_mnist", [Request(data, [], [], [])])
        monkeypatch.setattr(reproduce.Reproduction, "plans", lambda *_: [plan])

        def execute(path, executed, values, kernel):
            own = Path(values["output"], path.stem)
            folder = system.staging_folder(path.stem) if own.parent == figures else own
            system.write_atomically(folder / "records/classifiers.jsonl", b"new")
            return notebook()

        monkeypatch.setattr(reproduce, "_execute", execute)
        succeeded = reproduce.reproduce_all(["04"], {"profile": "laptop"}, None, retrain=True)
        records = figures / "04_colored_mnist/records"
        return succeeded, (records / "classifiers.jsonl").read_bytes() == b"new"

    return run


def test_only_a_complete_result_on_the_recorded_data_replaces_the_records(batch, colored):
    def dies():
        raise DeadKernelError

    failure = {"data": {"text/plain": "failed"}, "metadata": {FAILED: True}}
    sample = replace(OUTLINES["pacs"], name="pacs-partial")
    assert batch(dies) == (False, False)
    assert batch(lambda: [failure]) == (False, False)
    assert batch(list, sample) == (True, False)
    assert batch(list) == (True, True)


def test_an_output_folder_that_cannot_be_written_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(30, "Read-only")))
    code, _, error = cli("reproduce", "14", "--output", tmp_path)
    assert code == 1 and str(tmp_path) in error


def test_figures_are_shown_under_a_backend_without_a_window(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    assert cli("reproduce", "14", "--output", tmp_path)[0] == 0
    assert "image/png" in next(tmp_path.glob("14_*.ipynb")).read_text("utf-8")


def test_without_any_data_the_laptop_has_no_recorded_run_to_make(data_folder):
    names = [file.parents[1].name for file in ROOT.glob("figures/*/records/*.jsonl")]
    batch = reproduce.Reproduction.of(sorted(set(names)), {"profile": "laptop"}, None)
    for plan in batch.plans(retrain=False):
        assert not [spec.key for request in plan.requests for spec in request.unrecorded], (
            plan.notebook
        )
