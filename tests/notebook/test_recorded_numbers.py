"""The words around the recorded numbers: captions, the names of rows, and the report's figures."""

import re
from collections import defaultdict
from functools import cache

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import ROOT
from PIL import Image

from mbdg_repro.experiments.tables.tables import MISSING, PUBLISHED, Table
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.parameters import find_notebooks

TABLES = sorted(ROOT.glob("figures/*/*.md"))
RUN = r"[a-z-]+-[0-9a-f]{16}"
TRIALS = r", (?:(\d+) to )?(\d+) trials?\b"
CITED = r'\[([^\]]*)\]\(([^) ]*\.md) "row: (.*?); column: (.*?)"\)'


def parse(markdown):
    """The caption, and the rows of text with the header first."""
    text = re.sub(r"\A# .*\n\n.*\n\n", "", markdown).replace("\N{NO-BREAK SPACE}", " ")
    caption, *lines = text.splitlines()
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in lines if line.startswith("|")]
    header, _, *body = [[unescaped(cell.strip()) for cell in row] for row in rows]
    return unescaped(caption), [header, *body]


def unescaped(text):
    return re.sub(r"\\(.)", r"\1", text)


def trials_in_cells(numbers):
    if "n" in numbers:
        return set(numbers["n"]) - {0}
    keys = [name for name in ("label", "domain") if name in numbers]
    if "trial" in numbers and keys:
        return set(numbers.groupby(keys)["trial"].nunique())
    return set()


def check_trials(captions):
    """Check each file's caption against the CSV of its name. Returns how many could be."""
    checked = 0
    for file, caption in captions.items():
        said = re.search(TRIALS, caption)
        counts = trials_in_cells(pd.read_csv(file.with_suffix(".csv")))
        if said and counts:
            assert (int(said[1] or said[2]), int(said[2])) == (min(counts), max(counts)), file
            checked += 1
    return checked


def test_a_caption_gives_the_trials_of_its_cells():
    captions = {file: parse(file.read_text("utf-8"))[0] for file in TABLES}
    assert check_trials(captions) > 30


def test_a_figures_caption_gives_the_trials_of_the_rows_that_it_draws():
    figures = [file.with_suffix(".png") for file in TABLES]
    captions = {file: Image.open(file).info["Description"] for file in figures if file.exists()}
    assert check_trials(captions) > 10


def test_a_linked_table_has_a_title_its_notebook_and_unbroken_numbers():
    for file in TABLES:
        text = file.read_text("utf-8")
        link = re.search(r"\]\((.*?)\)", text)[1]
        assert text.startswith("# ") and (file.parent / link).resolve().stem == file.parent.name
        assert not re.search(r"\d ± \d", text), file


def assert_same_text(html, markdown):
    caption, (header, *body) = parse(markdown)
    page = BeautifulSoup(html, "html.parser")
    assert page.p.text == caption
    ours, *published = page.find_all("table")
    names = [cell.text for cell in ours.find_all("th")]
    theirs = [cell.text for table in published for cell in table.find_all("th")][1:]
    theirs = [name if name in header and name not in names else PUBLISHED + name for name in theirs]
    below = iter([row for table in published for row in table.tbody.find_all("tr")])
    for shown, written in zip(ours.tbody.find_all("tr"), body, strict=True):
        cells = dict(zip(header, written, strict=True))
        small = shown.small.extract().text.split(" · ") if shown.small else []
        texts = [re.sub("^[✔✘?○] ", "", cell.text) for cell in shown.find_all("td")]
        assert texts == [cells[name] for name in names]
        asides = [cells[name] for name in header if name not in (*names, *theirs)]
        assert small == [text for text in asides if text != MISSING]
        printed = [cells[name] for name in theirs]
        if set(printed) - {MISSING}:
            assert [cell.text for cell in next(below).find_all("td")] == [written[0], *printed]


@pytest.mark.parametrize("notebook", find_notebooks([]), ids=lambda path: path.stem)
def test_a_notebook_shows_each_table_as_its_markdown_has_it(notebook):
    outputs = [
        item for cell in nbformat.read(notebook, 4).cells for item in cell.get("outputs", [])
    ]
    pages = [item.get("data", {}).get("text/html", "") for item in outputs]
    shown = defaultdict(list)
    for html in (page for page in pages if page.startswith('<div class="tex2jax_ignore')):
        shown[BeautifulSoup(html, "html.parser").p.text].append(html)
    for file in (file for file in TABLES if file.parent.name == notebook.stem):
        markdown = file.read_text("utf-8")
        assert len(shown[parse(markdown)[0]]) == 1, file
        assert_same_text(*shown[parse(markdown)[0]], markdown)


def test_two_rows_of_one_name_keep_their_own_small_print():
    cells = pd.DataFrame({"verdict": ["reproduced"] * 2, "scale": ["one", "two"]}, ["same"] * 2)
    table = Table(cells, cells, "Claims.", asides=["scale"])
    assert_same_text(table._repr_html_(), table.to_markdown())


@cache
def recorded_specs():
    folders = map(ResultsFolder, ROOT.glob("figures/*/"))
    return {record.spec.key: record.spec for folder in folders for record in folder.all_runs()}


def method_of(spec):
    """What a run does, apart from its sizes and the values of its weights."""
    own = spec.hyperparameters
    of_g = spec.generator.hyperparameters if spec.generator else {}
    devices = ("variation_noise", "warp", "tint", "keep_detail", "pretrained")
    return (
        spec.algorithm,
        spec.transformation,
        own.get("constraint"),
        own.get("reading"),
        own.get("extrapolation"),
        "reading" in own and spec.stored_features,
        *(bool(own.get(name)) for name in devices),
        bool(of_g.get("colour_blind_start")),
    )


def test_no_two_rows_share_a_name_and_differ_in_method():
    methods = defaultdict(set)
    for file in TABLES:
        _, (_, *body) = parse(file.read_text("utf-8"))
        names = [row[0] for row in body]
        assert len(set(names)) == len(names), file
        for row in pd.read_csv(file.with_suffix(".csv"), dtype=str).fillna("").to_dict("records"):
            runs = re.findall(RUN, row.get("runs", row.get("run", "")))
            for run in (run for run in runs if run in recorded_specs() and "label" in row):
                methods[row["label"]].add(method_of(recorded_specs()[run]))
    assert len(methods) > 40
    assert [name for name, found in methods.items() if len(found) > 1] == []


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_each_number_of_a_page_is_in_the_cell_that_it_links_to(name):
    page = ROOT / name
    text = page.read_text("utf-8")
    cited = re.findall(CITED, text)
    assert cited
    for number, link, row, column in cited:
        _, (header, *body) = parse((page.parent / link).read_text("utf-8"))
        (cell,) = [cells[header.index(column)] for cells in body if cells[0] == row]
        exactly = rf"(?<![\d.+-]){re.escape(number.replace('−', '-'))}(?![\d.])"
        assert re.search(exactly, cell), (number, link, row, column, cell)

    rest = re.sub(rf"{CITED}|```.*?```|`.*?`|\]\(.*?\)", "", text.replace("\n", " "))
    names = r"Python 3\.11|[−+][89]0%|90% interval"
    assert re.findall(r"\d+\.\d+|\d+ ?(?:%|points?)", re.sub(names, "", rest)) == []
