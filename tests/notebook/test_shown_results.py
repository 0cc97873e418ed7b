"""What a notebook shows is of the data and the runs that it says."""

import ast
import json
import re
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from helpers import ROOT
from image_sets import write_folder
from test_jupyterlab import Reader, prose

from mbdg_repro import InputError
from mbdg_repro.notebook import Layout, beside_paper, frames, parameters, plots
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks
from mbdg_repro.notebook.study import Study

NOTEBOOKS = pytest.mark.parametrize("path", find_notebooks([]), ids=lambda path: path.stem)


def test_own_data_is_in_every_table_and_the_best_model_is_kept(monkeypatch, folder, tmp_path):
    for steps in (2, 30):
        edit = f"dataset = {str(folder)!r}; output = {str(tmp_path)!r}; steps = {steps}"
        reader = Reader("08", monkeypatch).run_all(edit)
    captions = [file.read_text() for file in tmp_path.glob("08*/*/*.md")] + reader.captions
    assert len(captions) == 5 and all("pets, smoke profile" in text for text in captions)
    assert sum(cell.count("mbdg_repro.load(") for cell in reader.cells) == 1

    runs = reader.variables["runs"]
    scores = {
        name: pd.Series(run.record.evaluations[-1].balanced.validation)[
            list(run.record.seen)
        ].mean()
        for name, run in runs.items()
    }
    assert scores[reader.variables["best"]] == max(scores.values())
    assert len(list(tmp_path.glob("08*/*.pt2"))) == 2


def test_a_path_may_start_from_the_clone_and_a_wrong_one_says_where_it_looked(
    tmp_path, monkeypatch
):
    study = Study("08_your_own_data", **declared_parameters(*find_notebooks(["08"])))
    write_folder(tmp_path / "clone/photos")
    (tmp_path / "clone/notebooks").mkdir()
    monkeypatch.setattr(
        "mbdg_repro.notebook.runner.bundled", lambda name: tmp_path / "clone" / name
    )
    monkeypatch.chdir(tmp_path / "clone/notebooks")
    assert Path(study.locate("../photos")).samefile(tmp_path / "clone/photos")
    assert study.locate("photos") == str(tmp_path / "clone/photos")
    with pytest.raises(InputError, match=r"no \S+notebooks/fotos and no \S+clone/fotos"):
        study.locate("fotos")


def test_a_margin_and_an_edited_toy_change_the_result_of_03(monkeypatch, capsys):
    reader = Reader("03", monkeypatch)
    reader.cells = [cell.replace("[3.0, 4.0]", "[0.0, 3.0]") for cell in reader.cells]
    reader.run_all("margin = 0.01")
    margins = [record.spec.hyperparameters["margin"] for record in reader.variables["records"]]
    assert margins == [0.01, 0.025, 0.01]
    assert "ends at 2.000, and the exact one is 2.000" in capsys.readouterr().out


def test_a_line_that_is_added_to_the_parameters_is_used_or_refused(monkeypatch):
    def study_of(name, line):
        (path,) = find_notebooks([name])
        values = declared_parameters(path)
        cell = "".join(f"{key} = {value!r}\n" for key, value in values.items()) + line
        exec(cell, variables := {"In": [cell]})
        monkeypatch.setattr(parameters, "_kernels_variables", lambda: variables)
        return Study(path.stem, **values)

    study = study_of("23", "margin = 0.01")
    assert study.settings("ddg") == {"margin": "0.01"} and not study.is_only_a_check()
    with pytest.raises(InputError, match="Did you mean 'margin'"):
        study_of("23", "margn = 0.01")
    with pytest.raises(InputError, match="trains nothing"):
        study_of("13", "margin = 0.01")


@NOTEBOOKS
def test_a_saved_notebook_calls_nothing_yours_and_shows_no_warning(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert not re.search(r"\byours?\b", json.dumps(outputs), re.I)
    assert not [output for output in outputs if output.get("name") == "stderr"]
    nodes = ast.walk(ast.parse("\n".join(cell.source for cell in cells)))
    assert all(node.msg for node in nodes if isinstance(node, ast.Assert))


@NOTEBOOKS
def test_a_first_screen_has_a_question_its_answer_and_a_picture(path):
    title, _, answer, picture = prose(path)[0].split("\n\n")
    assert title.startswith("# ") and answer.startswith("**") and len(answer) < 450
    assert (path.parent / re.search(r'<img src="([^"]+)"', picture)[1]).is_file()


def test_next_leads_through_both_methods_to_the_verdicts():
    name = "00"
    way = []
    while name != "28":
        name = re.search(r"Next: \[(\d\d)", prose(*find_notebooks([name]))[0])[1]
        way.append(name)
    assert way == ["01", "02", "03", "04", "05", "06", "28"]


def test_a_verdict_says_whether_it_has_our_settings_and_needs_a_g_that_makes_the_shift():
    claims = pd.read_csv(ROOT / "figures/28_claims/verdicts.csv", index_col="id")
    assert claims.loc["digits", "size"].startswith("full size")
    assert "our settings" in claims.loc["baselines", "size"]
    assert claims.loc["sketch", "verdict"] == "not tested"


def test_gains_are_compared_between_the_same_trials():
    accuracies = {"ERM": [40, 60, 60], "thrice": [50, 62, 63], "once": [55]}
    rows = [
        {"algorithm": "a", "label": name, "domain": "d", "trial": trial, "accuracy": a, "run": ""}
        for name, values in accuracies.items()
        for trial, a in enumerate(values)
    ]
    gains = frames.gains(pd.DataFrame(rows)).set_index(["domain", "label"])["mean"].to_dict()
    assert gains == {
        ("trials 0, 1, 2", "thrice"): 5,
        ("trial 0", "thrice"): 10,
        ("trial 0", "once"): 15,
    }


def test_a_papers_own_row_stands_whether_or_not_we_ran_it():
    records = ResultsFolder(ROOT / "figures/11_pacs").read_runs("classifiers")
    ours = [record for record in records if record.spec.transformation == "style"]
    rows = ["mbdg", "MBDG (learned G)"]
    layout = Layout("pacs", ours[0].domains, rows, "MBDG", "leave-one-domain-out")
    published = (
        beside_paper(ours, layout).numbers.query("domain == 'sketch'").dropna(subset="published")
    )
    assert dict(zip(published["label"], published["published"], strict=True)) == {rows[1]: 85.2}


def test_our_number_does_not_stand_beside_a_published_mark():
    row = {"label": "ERM", "algorithm": "erm", "domain": "sketch", "kind": "domain"}
    figure = plots.accuracy_bars(pd.DataFrame([row | {"mean": 60, "stderr": 1, "published": 75}]))
    figure.draw_without_rendering()
    (ax,) = figure.axes
    assert [text.get_text().strip() for text in ax.texts] == ["← ours", "60.0"]
    assert all(text.get_window_extent().x0 > ax.bbox.x1 for text in ax.texts)
