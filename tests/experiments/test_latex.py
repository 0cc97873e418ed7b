"""The tables go through a real pdflatex."""

import shutil
import subprocess

import pandas as pd
import pytest
from helpers import ROOT

from mbdg_repro.experiments.tables.tables import Table

pytestmark = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex with booktabs, and pdftotext",
)


def typeset(folder, source, packages="booktabs,graphicx"):
    """The text of the pages, and whether anything ran over a margin."""
    document = (
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        f"\n{source}\n\\end{{document}}\n"
    )
    (folder / "tables.tex").write_text(document, encoding="utf-8")
    options = {"cwd": folder, "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    child = subprocess.run(["pdflatex", "-interaction=nonstopmode", "tables.tex"], **options)
    assert child.returncode == 0, child.stdout
    text = subprocess.run(["pdftotext", "-layout", "tables.pdf", "-"], check=True, **options).stdout
    return text, "Overfull" in child.stdout or "too large" in child.stdout


def test_users_text_is_printed_as_it_was_given(tmp_path):
    names = ["first", "*starred", "[3pt]", r"\undefined", "50% & $5 #1", "<a|b>", "{ε}"]
    table = Table(pd.DataFrame({"n": "1"}, names), pd.DataFrame(), "100% of it")
    text, _ = typeset(tmp_path, table.to_latex())
    assert [name for name in [*names, "100% of it"] if name not in text] == []


def test_a_wide_table_shrinks_with_graphicx_and_compiles_without(tmp_path):
    cells = pd.DataFrame({f"domain {index}": ["70.8 ± 1.8"] for index in range(12)})
    source = Table(cells, pd.DataFrame(), "Wide.").to_latex()
    text, overflows = typeset(tmp_path, source)
    assert text.count("70.8") == 12 and not overflows
    assert typeset(tmp_path, source, packages="booktabs")[1]


def test_every_recorded_table_compiles_and_fits_the_page(tmp_path):
    files = sorted(ROOT.glob("figures/*/*.tex"))
    source = "\\clearpage\n".join(file.read_text(encoding="utf-8") for file in files)
    text, overflows = typeset(tmp_path, source)
    assert f"Table {len(files)}:" in text and not overflows
