import matplotlib.pyplot as plt
import pandas as pd
import pytest
from helpers import small, train

from mbdg_repro import InputError
from mbdg_repro.experiments.tables import tables
from mbdg_repro.experiments.tables.published import published_row
from mbdg_repro.notebook import frames, plots


def test_standard_error_is_domainbeds_and_one_trial_has_none():
    frame = pd.DataFrame(
        {"label": list("aab"), "trial": [0, 1, 0], "run": list("xyz"), "value": [70, 74, 5]}
    )
    summary = frames.summarise(frame.assign(domain="d"), ["label", "domain"], "value")
    assert frames.spread(summary, "label", "domain")["d"].tolist() == ["72.0 ± 1.4", "5.0"]
    assert tables.estimate(-0.04, 0.5) == "0.0 ± 0.5"
    assert summary["runs"].tolist() == ["x y", "z"]


def test_a_known_g_is_labelled_and_datasets_are_never_pooled(colored, rotated):
    record = train(small(colored, "mbdg", transformation="known"), colored).record
    assert "prior knowledge" in frames.scores([record])["label"].iloc[-1]
    with pytest.raises(InputError, match="never pooled"):
        frames.describe([record, train(small(rotated, "erm"), rotated).record])


def test_a_caption_gives_the_range_of_trials_when_rows_differ(colored):
    spec = small(colored, "erm")
    first = train(spec, colored).record
    second, other = (
        first.model_copy(update={"spec": spec.model_copy(update=change)})
        for change in ({"trial": 1}, {"algorithm": "irm"})
    )
    assert frames.describe([first, other]).endswith("profile, 1 trial")
    assert frames.describe([first, second]).endswith("profile, 2 trials")
    assert frames.describe([first, second, other]).endswith("profile, 1 to 2 trials")


def test_users_text_stays_text():
    name = r"=<b>$\bad{|_&$"
    table = tables.Table(pd.DataFrame({"-90%": [name]}), pd.DataFrame({"x": [name, "-90%"]}), name)
    assert "<b>" not in table._repr_html_()
    assert r"=\<b\>\$\\bad{\|\_\&\$" in table.to_markdown()
    assert r"\$\textbackslash{}bad\{\textbar{}\_\&\$" in table.to_latex()
    assert table.to_csv().splitlines() == ["x", f"'{name}", "-90%"]
    figure, ax = plt.subplots()
    plots.image_grid(ax, [[[[[0.5]]]]], [name], [name])
    figure.canvas.draw()
    plt.close(figure)


def test_numbers_are_aligned_right_and_words_left():
    columns = {
        "accuracy": ["70.8 ± 1.8*", "not run"],
        "effect": ["-0.2", None],
        "verdict": ["reproduced", "not run"],
        "notebook": ["04_colored_mnist", "11_pacs"],
    }
    table = tables.Table(pd.DataFrame(columns), pd.DataFrame(), "")
    assert "| --- | ---: | ---: | --- | --- |" in table.to_markdown()
    assert r"\begin{tabular}{lrrll}" in table.to_latex()


def test_published_numbers_are_only_given_for_the_whole_benchmark():
    assert published_row("pacs", "leave-one-domain-out", "mbdg")[1]["sketch"] == (85.2, 0.2)
    assert published_row("pacs-partial", "leave-one-domain-out", "mbdg") == ("", {})
