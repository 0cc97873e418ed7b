"""A reader in JupyterLab: finding things, editing things, and stopping things."""

import re
import signal
from itertools import dropwhile
from unittest.mock import Mock

import matplotlib.pyplot as plt
import nbformat
import pytest
from helpers import ROOT, first_steps, outcome, small, train
from jupyter_server.services.contents.filemanager import FileContentsManager

from mbdg_repro import InputError
from mbdg_repro.experiments.runs import loop
from mbdg_repro.notebook import display, parameters, results, saving, study
from mbdg_repro.notebook.parameters import find_notebooks

INDEX = ROOT / "notebooks/index.ipynb"
IN_THE_PAPERS = {
    "MBDG": {
        "Table": range(1, 8),
        "Figure": range(1, 18),
        "Proposition": ["4.3", "4.5", "5.2", "B.1", "C.2"],
        "Theorem": ["5.3", "6.1"],
        "Remark": ["B.2", "B.4"],
        "Lemma": ["B.3"],
    },
    "DDG": {"Table": [1, 2], "Figure": range(1, 11), "Lemma": [1, 2], "Theorem": [1]},
}


def prose(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]


def links(text):
    return re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text)


@pytest.mark.parametrize("paper", IN_THE_PAPERS)
def test_every_table_figure_and_theorem_is_one_click_from_the_index(paper):
    (table,) = [cell for cell in prose(INDEX) if f"find the {paper} paper" in cell]
    found, kind = {}, None
    for names, targets in re.findall(r"^\| ([^|]+) \|.*\| (\[.*) \|$", table, re.M):
        for name in names.split(", "):
            kind, number = name.split() if " " in name else (kind, name)
            first, _, last = number.partition("–")
            for each in range(int(first), int(last) + 1) if last else [first]:
                found[kind.removesuffix("s"), str(each)] = links(targets)
    for kind, numbers in IN_THE_PAPERS[paper].items():
        for number in map(str, numbers):
            text = " ".join(prose(INDEX.with_name(found[kind, number][0])))
            assert kind in ("Table", "Figure") or re.search(
                rf"{kind}s? [^a-z]*(and )?{number}", text
            )


def test_each_notebook_links_to_the_index_and_the_next_and_every_link_leads_somewhere():
    order = re.findall(r"^\| \[\w+\]\((\w+\.ipynb)\)", "\n".join(prose(INDEX)), re.M)
    assert sorted(order) == [path.name for path in find_notebooks([])]
    for name, following in zip(order, [*order[1:], None], strict=True):
        assert links(prose(INDEX.with_name(name))[-1]) == [
            "index.ipynb",
            *filter(None, [following]),
        ]
    for path in [INDEX, *find_notebooks([])]:
        assert all((path.parent / link).exists() for link in links(" ".join(prose(path)))), path


class Reader:
    """Runs a notebook's cells in this process, and keeps the captions and tables that it shows."""

    def __init__(self, name, monkeypatch):
        cells = nbformat.read(*find_notebooks([name]), 4).cells
        cells = dropwhile(lambda cell: "parameters" not in cell.metadata.get("tags", []), cells)
        self.cells = [cell.source for cell in cells if cell.cell_type == "code"]
        self.variables, self.captions, self.shown = {}, [], []
        monkeypatch.setattr(plt, "show", lambda: self.close())
        for module in (study, results):
            monkeypatch.setattr(module, "display", lambda thing, **_: self.shown.append(thing))

    def close(self):
        self.captions.append(plt.gcf().get_supxlabel())
        plt.close("all")

    def run(self, *sources):
        for source in sources:
            exec(source, self.variables)
        return self

    def run_all(self, edit=""):
        return self.run(self.cells[0], edit, *self.cells[1:])

    @property
    def yours(self):
        texts = [
            each["text/plain"] if isinstance(each, dict) else repr(each) for each in self.shown
        ]
        return [text for text in texts if text.startswith(("Smoke.", "Your run."))][-1]


@pytest.mark.parametrize(
    ("name", "edit"),
    [("00", "margin = 0.5"), ("22", "steps = 4"), ("23", "settings = 'learning_rate=0.03'")],
)
def test_a_changed_parameter_changes_your_run(monkeypatch, name, edit):
    plain = Reader(name, monkeypatch).run_all()
    edited = Reader(name, monkeypatch).run_all(edit)
    assert plain.captions[-1].startswith("Recorded.") and edited.captions[-1].startswith(
        "Your run."
    )
    assert edited.yours.startswith("Your run") and edited.yours.endswith(study.TOO_SHORT)
    assert any(repr(each).startswith("Recorded.") for each in edited.shown)
    losses = [re.findall(r" (\d[\d.]*)$", reader.yours, re.M) for reader in (plain, edited)]
    assert all(losses) and losses[0] != losses[1]
    assert {record.spec.profile for record in edited.variables["records"]} == {"smoke"}
    assert any(type(each).__name__ == "Image" for each in edited.shown), "no recorded figure beside"


def test_an_edit_of_the_code_or_the_data_is_your_run_too(monkeypatch, folder):
    reader = Reader("23", monkeypatch)
    reader.cells = [cell.replace("every=25", "every=25, dropout=0.3") for cell in reader.cells]
    assert reader.run_all().captions[-1].startswith("Your run.")
    own = Reader("22", monkeypatch).run_all(f"dataset = {str(folder)!r}")
    assert own.captions[-1].startswith("Your run.") and "pets" in own.captions[-1]


def test_running_only_the_parameters_and_the_training_again_keeps_no_old_setting(monkeypatch):
    reader = Reader("00", monkeypatch)
    monkeypatch.setattr(parameters, "get_ipython", lambda: Mock(user_ns=reader.variables))
    with pytest.raises(InputError, match=r"margin has changed\. Run the cell under the parameters"):
        reader.run(*reader.cells[:3], "margin = 0.5", reader.cells[2])
    reader.run(*reader.cells[1:3])
    assert reader.variables["records"][1].spec.hyperparameters["margin"] == 0.5


@pytest.mark.parametrize("name", ["14", "15", "18", "19"])
def test_sliders_update_a_still_picture_after_every_cell_has_run(name, monkeypatch):
    boxes, pictures, make = [], [], display.ipywidgets.HBox
    monkeypatch.setattr(results, "has_a_reader", lambda: True)
    monkeypatch.setattr(display.ipywidgets, "HBox", lambda own: boxes.append(own) or make(own))
    monkeypatch.setattr(display, "display", lambda *_, **__: Mock(update=pictures.append))
    Reader(name, monkeypatch).run_all()
    for slider in (slider for own in boxes for slider in own):
        slider.index = 0 if slider.index else 1
        assert f"{slider.description} = {slider.value:g}" in pictures[-1].get_supxlabel()
    assert pictures


def test_an_interrupt_saves_a_checkpoint_and_the_next_run_says_where_it_resumes(
    colored, new_home, monkeypatch, caplog
):
    spec, take_step = small(colored, "erm"), loop.Loop._step
    unbroken = train(spec, colored)
    new_home()

    def step(self, batch):
        if batch.step == 3:
            signal.raise_signal(signal.SIGINT)
        return take_step(self, batch)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
        patch.setattr(loop.Loop, "_step", step)
        train(spec, colored)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert len(stop.value._render_traceback_()) == 1 and "saved at step 4 of 6" in caplog.text
    resumed = train(spec, colored)
    assert first_steps(resumed) == [0, 4] and "at step 4 of 6." in caplog.records[-1].message
    assert outcome(resumed) == outcome(unbroken)


def saved_by_jupyterlab(folder, notebook):
    manager = FileContentsManager(root_dir=str(folder))
    manager.notary.db_file = ":memory:"
    saving._load_jupyter_server_extension(Mock(contents_manager=manager))
    manager.save({"type": "notebook", "content": notebook}, "a.ipynb")
    return folder / "a.ipynb"


def test_a_notebook_is_saved_without_its_sliders_and_with_their_picture(tmp_path):
    sliders = display.ipywidgets.HBox()._repr_mimebundle_()
    outputs = [
        nbformat.v4.new_output("display_data", data) for data in (sliders, {"image/png": "AA=="})
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    saved = nbformat.read(saved_by_jupyterlab(tmp_path, notebook), 4).cells[0].outputs
    assert len(saved[0].data) == 2, "another project's notebook was changed"
    notebook.metadata[saving.PINNED] = {}
    saved = nbformat.read(saved_by_jupyterlab(tmp_path, notebook), 4).cells[0].outputs
    assert [list(output.data) for output in saved] == [["text/plain"], ["image/png"]]


def test_reading_a_notebook_leaves_its_file_as_it_was(tmp_path):
    for path in ROOT.glob("notebooks/*.ipynb"):
        notebook = nbformat.read(path, 4)
        notebook.metadata.kernelspec.display_name = "Python 3 (ipykernel)"
        notebook.metadata.language_info.version = "3.99.1"
        assert saved_by_jupyterlab(tmp_path, notebook).read_bytes() == path.read_bytes(), path.name
