"""What the reports share: their sections, the command that they advise, and the HTML file."""

import base64
import io
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from mbdg_repro import __version__
from mbdg_repro.applied.images.inspection import class_counts
from mbdg_repro.applied.shipping.scores import scores_table
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import to_rgb
from mbdg_repro.core.transformations.registry import OWN, in_words
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import PathLike, write_atomically
from mbdg_repro.experiments.tables.tables import Table, percent, templates
from mbdg_repro.experiments.tables.warnings import warnings_of

CURVES = {
    "risk": "cross-entropy (nats)",
    "loss": "loss",
    "distance": "distance (nats)",
    "multiplier": "multiplier",
}
MOST_CLASSES_IN_A_MATRIX = 20
MOST_DOMAINS_SHOWN = 12
PROGRAM = "mbdg-repro"


@dataclass(frozen=True)
class Pictures:
    caption: str
    images: Tensor
    labels: Sequence[str]

    @property
    def addresses(self) -> list[str]:
        pictures = (255 * to_rgb(self.images)).round().byte()
        return [_inline(to_pil_image(picture).save) for picture in pictures]


@dataclass(frozen=True)
class Strip:
    title: str
    groups: Sequence[Pictures]


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    strips: Sequence[Strip] = ()
    warnings: Sequence[str] = ()
    figure: str = ""
    command: str = ""
    """The one to run next."""


def write(path: PathLike, title: str, sections: Sequence[Section]) -> None:
    ours = templates().overlay(loader=jinja2.PackageLoader("mbdg_repro.applied.assess"))
    page = ours.get_template("report.html")
    text = page.render(title=title, sections=sections, version=__version__)
    write_atomically(Path(path).expanduser(), text.encode())


def of_data(contents: Mapping[str, Any]) -> Section:
    """The section on the data, from what `inspect` gives."""
    counts = class_counts(contents)
    table = Table(counts.map("{:,}".format), counts, "Images of each class in each domain.")
    return Section("The data", tables=[table], warnings=contents["warnings"])


def of_scores(scores: pd.DataFrame, about: str) -> Section:
    """The section on the errors, from what `evaluate` gives."""
    if scores.empty:
        return Section(
            "Errors", ["The run trained on every one of these images, so none is scored."]
        )
    rows = list(scores.itertuples())
    domains = list(scores["domain"])
    recall = pd.DataFrame(list(scores["recall"]), domains).T.map(percent, na_action="ignore")
    tables = [
        scores_table(scores),
        Table(recall, scores, "Recall (%) of each class in each domain."),
        *(_confusions(row.domain, row.confusion) for row in rows),
    ]
    meaning = (
        "A class's recall is the share of its images that are classified correctly. Balanced "
        "accuracy is the mean of the recalls, so a small class counts as much as a large one. "
        "AUROC is the chance that an image of a class gets a higher probability of it than another "
        "image does."
    )
    return Section("Errors", [f"{about} {meaning}"], tables)


def _confusions(domain: str, confusion: Mapping[str, Mapping[str, int]]) -> Table:
    counts = pd.DataFrame.from_dict(confusion, orient="index")
    if counts.shape[1] <= MOST_CLASSES_IN_A_MATRIX:
        caption = f"{domain}: a row is a class, and a column is what its images were called."
        return Table(counts.map(str), counts, caption, best={(name, name) for name in confusion})
    pairs = {f"{a} called {b}": n for a, row in confusion.items() for b, n in row.items() if a != b}
    commonest = pd.Series(pairs).nlargest(10).to_frame("images").query("images > 0")
    return Table(commonest.map(str), counts, f"{domain}: the commonest confusions.")


def of_curves(record: Record) -> Section:
    terms = [name for name in CURVES if name in record.curves] or list(record.curves)[1:2]
    terms = [name for name in terms if name != "loss" or "risk" not in terms]
    figure = Figure((3.4 * len(terms), 2.6), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(terms), squeeze=False)[0], terms, strict=True):
        ax.plot(record.curves["step"], record.curves[name], color="#0173b2")
        ax.set_xlabel("training step")
        ax.set_ylabel(CURVES.get(name, name), parse_math=False)
        ax.spines[["top", "right"]].set_visible(False)
        if name == "distance" and "margin" in record.spec.hyperparameters:
            margin = float(record.spec.hyperparameters["margin"] or 0)
            ax.axhline(margin, color="0.15", linestyle=":", label="margin")
            ax.legend(frameon=False)
    about = f"{record.spec.key}, on its training images."
    return Section(
        "Training", [about], warnings=warnings_of(record), figure=_inline(figure.savefig)
    )


def of_transformations(runs: Sequence[Run], data: Benchmark) -> Section:
    about = (
        "G redraws an image as another domain might. A candidate with a G is trained to give both "
        "the same answer, which helps only if G keeps the class."
    )
    return Section("What G does", [about], strips=[_copies_after_g(run, data) for run in runs])


def _copies_after_g(run: Run, data: Benchmark) -> Strip:
    spec = run.record.spec
    G = run.transformation()
    groups = []
    for name in data.domains[:MOST_DOMAINS_SHOWN]:
        image = data.domain(name, spec.trial, spec.pixels).whole[:1].images()
        with seeded("report", name):
            copies = G.sample(image.repeat(3, 1, 1, 1))
        labels = ["as it is", "copy 1", "copy 2", "copy 3"]
        groups.append(Pictures(name, torch.cat([image, copies]), labels))
    return Strip(in_words(spec.name_of_g or ""), groups)


def _inline(save: Any) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def on_run(verb: str, run: Run, argument: str, with_paths: bool) -> str:
    """A report that is passed on has placeholders, and no paths."""
    specs = [member.record.spec for member in run.members]
    if any(spec.backbone.startswith(OWN) or (spec.code and not spec.plugins) for spec in specs):
        return f"run.{verb}({argument!r})"  # Its code is in the user's notebook or script.
    name = run.record.spec.key
    if RunFolder.of(name).path.resolve() != run.path.resolve():
        name = str(run.path) if with_paths else "RUN"
    words = [PROGRAM, verb, name, argument]
    for plugin in dict.fromkeys(plugin for spec in specs for plugin in spec.plugins):
        words += ["--plugin", plugin if with_paths else "PLUGIN"]
    return shlex.join(words)


def on_data(verb: str, data: Benchmark, with_paths: bool) -> str:
    """A command on the data, with the options that it was loaded with."""
    origin = data.origin
    options = [f"--map-class={old}={new}" for old, new in origin.class_map.items()]
    options += [f"--column={role}={name}" for role, name in origin.columns.items()]
    for name in ("layout", "white", "pool_splits", "groups_by_domain"):
        value = getattr(origin, name)
        if value:
            options.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    if origin.skip_unreadable and verb != "inspect":
        options.append("--skip-unreadable")
    return shlex.join([PROGRAM, verb, origin.data if with_paths else "DATA", *options])
