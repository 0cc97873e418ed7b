"""A finished classifier's scores on a dataset, from the images that it never trained on."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from torch import Tensor

from mbdg_repro.applied.shipping.metrics import COLUMNS, INTERVALS, all_scores, positive_class
from mbdg_repro.applied.shipping.training_images import traces_of, training_traces
from mbdg_repro.experiments.datasets import Benchmark, Domain, Split
from mbdg_repro.experiments.datasets.table import ONLY_DOMAIN, tidy
from mbdg_repro.experiments.runs.predictor import Predictor
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.tables.tables import MISSING, Table, percent, with_interval
from mbdg_repro.experiments.tables.warnings import describe_repeats

log = logging.getLogger(__name__)

FEWEST_TO_NAME, MOST_NAMED = 3, 8
"""Of a class's images, and of the classes that are named as missed."""


@dataclass(frozen=True)
class Part:
    """Some images of one domain, which are scored together."""

    domain: str
    name: str
    images: Split
    left_out: int = 0
    """How many more it had: training images, their copies, and the rest of their groups."""


def evaluate(run: Run, predictor: Predictor, data: Benchmark, positive: str | None) -> pd.DataFrame:
    data = predictor.preprocessing.applied_to(data)
    predictor.class_positions(data)
    parts = unseen_by(run, data)
    for text in describe_left_out(parts):
        log.warning("%s", text)
    return score_parts(predictor, parts, data, partial(run.outputs, predictor, data), positive)


def unseen_by(run: Run, data: Benchmark) -> list[Part]:
    """The parts of `data` that the run never trained on. Other data is checked by fingerprints.

    The labelled images that it was adapted on are left out too.
    """
    spec = run.record.spec
    if data.fingerprint == spec.fingerprint:
        parts = own_parts(data.domains_for(spec), spec.held_out)
    elif data.families[0] != "images":
        parts = unseen_parts(data, spec.pixels, None)
    elif (trained := training_traces(run, data)) is not None:
        parts = unseen_parts(data, spec.pixels, trained)
    else:
        parts = _from_other_domains(run, data)
    parts = _with_what_g_saw(run, data, parts)
    if not (spec.members and spec.hyperparameters.get("labelled")):
        return parts
    labelled = traces_of(RunFolder(run.path), "labelled images")
    return parts if labelled is None else [without_known(part, data, labelled) for part in parts]


def _from_other_domains(run: Run, data: Benchmark) -> list[Part]:
    """A copied run lacks the list of its images, so no domain of a name that it knows is scored."""
    spec = run.record.spec
    known = {*run.record.seen, spec.dataset} - {ONLY_DOMAIN}
    doubtful = [domain for domain in data.domains if _site_of(domain, data) in known]
    if doubtful:
        log.warning(
            "Leaving out %s, which %s may have trained on. To score those, give the whole of the "
            "data that it was trained on, or use the store that made it.",
            *(", ".join(_site_of(domain, data) for domain in doubtful), spec.key),
        )
    return [part for part in unseen_parts(data, spec.pixels, None) if part.domain not in doubtful]


def _with_what_g_saw(run: Run, data: Benchmark, parts: list[Part]) -> list[Part]:
    """A domain is not new to a run whose G, from a file, was learned on it. Its part says so."""
    members = [member for member in run.members if member.record.spec.transformation_file]
    seen = [member.transformation().seen for member in members if member.record.spec.transformation]
    named = {tidy(name) for domains in seen for name in domains or ()}
    is_unknown = None in seen or any(m.record.spec.g_may_know_the_target for m in members)
    marked = []
    for part in parts:
        site = _site_of(part.domain, data)
        if site not in run.record.seen and (site in named or is_unknown):
            verb = "has seen" if site in named else "may have seen"
            log.warning("The run's G %s %s, which flatters the score there.", verb, site)
            part = replace(part, name=f"G {verb} it")
        marked.append(part)
    return marked


def _site_of(domain: str, data: Benchmark) -> str:
    """A folder without domains is known by its own name."""
    return data.name if domain == ONLY_DOMAIN else domain


def own_parts(domains: Iterable[Domain], held_out: Sequence[str]) -> list[Part]:
    """The parts of a run's own data that training scored."""
    parts = []
    for domain in domains:
        scored = {"train": "held out"} if domain.name in held_out else {"validation": "validation"}
        for part, name in (scored | {"test": "test"}).items():
            if part in domain.parts:
                left_out = domain.repeats.get(part, 0)
                parts.append(Part(domain.name, name, domain.parts[part], left_out))
    return parts


def unseen_parts(data: Benchmark, pixels: int, traces: Mapping[str, Tensor] | None) -> list[Part]:
    """The parts of any other data, without what `traces` of the training images rule out."""
    parts = []
    for name in data.domains:
        domain = data.domain(name, 0, pixels)
        splits = {"all": Split.joined([domain.train, domain.validation]), "test": domain.test}
        for part, images in splits.items():
            if images is None or not len(images):
                continue
            unseen = images[~data.repeats(images, traces)] if traces else images
            left_out = len(images) - len(unseen)
            title = "unseen" if left_out and part == "all" else part
            parts.append(Part(name, title, unseen, left_out))
    return parts


def without_known(part: Part, data: Benchmark, traces: Mapping[str, Tensor]) -> Part:
    unseen = part.images[~data.repeats(part.images, traces)]
    return replace(part, images=unseen, left_out=part.left_out + len(part.images) - len(unseen))


def describe_left_out(parts: Iterable[Part]) -> list[str]:
    text = describe_repeats({f"{part.domain} ({part.name})": part.left_out for part in parts})
    return [text] if text else []


def score_parts(
    predictor: Predictor,
    parts: Iterable[Part],
    data: Benchmark,
    logits_of: Callable[[Split], Tensor] | None = None,
    positive: str | None = None,
) -> pd.DataFrame:
    """A row for each part that has images. `logits_of` may be a short cut to the logits."""
    positions = predictor.class_positions(data)
    classes = predictor.classes
    sought = positive_class(classes, predictor.sought if positive is None else positive)
    rows = []
    for part in parts:
        if not len(part.images):
            continue
        labels = positions[part.images.labels].numpy()
        logits = (logits_of or predictor.outputs)(part.images).numpy()
        about = {"domain": part.domain, "part": part.name, "left_out": part.left_out}
        rows.append(about | all_scores(labels, logits, classes, sought, data.groups(part.images)))
    columns = ["domain", "part", *COLUMNS, "left_out", "groups", *_with_ends("auroc")]
    if sought is not None:
        columns += ["positive", *_with_ends("sensitivity"), *_with_ends("specificity")]
    return pd.DataFrame(rows, columns=columns)


def _with_ends(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def describe_missed(scores: pd.DataFrame) -> list[str]:
    """The classes of which a domain has most images misread, from the worst on."""
    found = []
    for row in scores.to_dict("records"):
        for name, called in row["confusion"].items():
            count = sum(called.values())
            text = f"In {row['domain']}, {count - called[name]:,} of {count:,} images of {name}"
            if count >= FEWEST_TO_NAME and called[name] < count / 2:
                found.append((called[name] / count, f"{text} are missed."))
    texts = [text for _, text in sorted(found)]
    more = len(texts) - MOST_NAMED
    return texts[:MOST_NAMED] + [f"In {more} more cases, most of a class is missed."] * (more > 0)


def scores_table(scores: pd.DataFrame) -> Table:
    """A table of what `score_parts` gives."""
    cells = pd.DataFrame({"part": scores["part"], "images": scores["images"].map("{:,}".format)})
    for name, ends in INTERVALS.items():
        if name in scores:
            spans = scores[[name, f"{ends}_low", f"{ends}_high"]].itertuples(index=False)
            title = "AUROC" if name == "auroc" else name.replace("_", " ")
            cells[title] = [with_interval(*span) for span in spans]
    notes = describe_missed(scores)
    if "positive" in scores and len(scores):
        notes.append(f"The positive class is {scores['positive'].iloc[0]}.")
    elif len(classes := {name for recall in scores["recall"] for name in recall}) == 2:
        for name in sorted(classes):
            recalls = [recall.get(name, math.nan) for recall in scores["recall"]]
            cells[f"recall of {name}"] = [MISSING if math.isnan(r) else percent(r) for r in recalls]
        notes.append("For a sensitivity and a specificity, name a class with --positive.")
    if scores["groups"].notna().any():
        notes.append("The intervals resample whole groups, since images of one group are alike.")
    caption = "In percent, with 95% intervals."
    return Table(cells.set_axis(list(scores["domain"])), scores, caption, notes)
