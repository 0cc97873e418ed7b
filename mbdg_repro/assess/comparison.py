"""What `compare` found."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mbdg_repro.assess import pages, verdict
from mbdg_repro.assess.candidates import Shortlist
from mbdg_repro.assess.contenders import METRICS, Contender, Folds
from mbdg_repro.data.images import describe_files
from mbdg_repro.data.inspection import inspect
from mbdg_repro.errors import RunError
from mbdg_repro.inference.combined import open_run
from mbdg_repro.inference.run import Run
from mbdg_repro.report.recommendation import recommend
from mbdg_repro.report.tables import Table, percent
from mbdg_repro.report.warnings import SIGNS_OF_TRAINING, describe_repeats
from mbdg_repro.store.folder import RunFolder
from mbdg_repro.system import PathLike


class Comparison:
    """Its public parts are `run`, `candidates`, `expected`, `warnings`, `summary` and `report`."""

    def __init__(self, shortlist: Shortlist, folds: Folds, left_out: Mapping[str, str]) -> None:
        self.shortlist = shortlist
        self.folds = folds
        self.data = folds.data
        self.metric = folds.goal.metric
        self.left_out = dict(left_out)
        self.held_out = shortlist.candidates[0].final.held_out
        self.contents = inspect(self.data)
        self.contenders = folds.contenders(shortlist.candidates)
        scores = np.array([contender.scores[self.metric] for contender in self.contenders])
        self.chance = self._chance()
        favourite = int(np.argmax([len(contender.members) for contender in self.contenders]))
        self.choice = recommend(scores, self._errors(scores), self.chance, favourite)
        chosen = self.choice.chosen
        self.winner = None if chosen is None else self.contenders[chosen]
        self.leader = self.winner or self.contenders[self.choice.best]

    @property
    def run(self) -> Run:
        """The recommended model, trained on every domain that was not held out."""
        if self.winner is None:
            raise RunError(" ".join(verdict.finding(self)))
        return open_run(self.winner.spec.key)

    @property
    def expected(self) -> dict[str, dict[str, float]]:
        """At a new domain, by metric: the mean, lowest and highest of the winner's scores."""
        return {
            metric: {"mean": float(own.mean()), "low": float(own.min()), "high": float(own.max())}
            for metric, own in self.leader.scores.items()
        }

    @property
    def candidates(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows())

    def summary(self) -> dict[str, Any]:
        return {
            "candidates": self._rows(),
            "recommended": self.winner and self.winner.spec.key,
            "metric": self.metric,
            "expected": self.expected,
            "held_out": list(self.held_out),
            "left_out": self.left_out,
            "images_left_out": self._images_left_out(),
            "verdict": " ".join([*verdict.finding(self), *verdict.details(self)]),
            "warnings": self.warnings,
        }

    @property
    def warnings(self) -> list[str]:
        """What `inspect` says of the data, and what `train` would say of each candidate's runs."""
        texts = list(self.contents["warnings"])
        if self.data.skipped:
            texts.append(f"Left out {' '.join(describe_files(self.data.skipped).split())}")
        texts += filter(None, [describe_repeats(self._images_left_out())])
        for candidate in self.shortlist.candidates:
            specs = (candidate.final, *candidate.folds)
            records = [RunFolder.of(spec.key).read_record() for spec in specs]
            for sign in SIGNS_OF_TRAINING:
                found = list(filter(None, (sign(record) for record in records if record)))
                texts += [f"{candidate.title}. {text}" for text in found[:1]]
        return texts

    def report(self, path: PathLike) -> None:
        """Write one HTML file, which holds some of the data's images."""
        finding = verdict.finding(self)
        table = self.table(with_verdict=False)
        sections = [
            pages.Section("Finding", finding, command=verdict.next_command(self)),
            pages.Section("Candidates", verdict.details(self), [table], warnings=self.warnings),
            pages.of_data(self.contents | {"warnings": []}),
            pages.of_scores(self._errors_of(self.leader), self._about_the_errors()),
            pages.of_curves(open_run(self.leader.members[0].folds[0].key).record),
        ]
        with_g = {c.final.transformation: c.folds[0] for c in self.shortlist.candidates}
        runs = [open_run(spec.key) for name, spec in with_g.items() if name]
        sections += [pages.of_transformations(runs, self.data)] if runs else []
        pages.write(path, f"Which model to ship for {self.data.name}", sections)

    def table(self, with_verdict: bool = True) -> Table:
        rows = self._rows()
        best = rows[self.choice.best]
        columns = [*self.folds.sources, "mean", "behind the best", "MB", "ms an image"]
        columns += [f"held out: {', '.join(self.held_out)}"] if self.held_out else []
        cells = []
        for row in rows:
            gap = f"{percent(best['score'] - row['score'])} ± {percent(row['noise'])}"
            scores = map(percent, [*row["scores"].values(), row["score"]])
            size = [f"{row['megabytes']:.1f}", f"{row['milliseconds']:.1f}"]
            cells.append([*scores, "best" if row is best else gap, *size])
            cells[-1] += [percent(row[f"target_{self.metric}"])] if self.held_out else []
        caption = (
            f"{self.metric.replace('_', ' ').capitalize()} (%) on each domain, of a run that did "
            f"not train on it. {self.data.name}, trial {self.leader.spec.trial}, last step."
        )
        frame = pd.DataFrame(cells, [row["title"] for row in rows], columns)
        notes = [*verdict.details(self), *(f"Warning: {text}" for text in self.warnings)]
        notes += verdict.finding(self)
        notes.append(f"Next: {verdict.next_command(self)}")
        bold = {(self.winner.title, "")} if self.winner else set()
        return Table(frame, self.candidates, caption, notes if with_verdict else [], best=bold)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _images_left_out(self) -> dict[str, int]:
        """Of each domain, when it was the one that a run did not train on."""
        counts = {name: own.repeats.get("train", 0) for name, own in self.folds.domains.items()}
        return {name: count for name, count in counts.items() if count}

    def _errors_of(self, contender: Contender) -> pd.DataFrame:
        if contender.probabilities is not None:
            return self.folds.evaluate(contender.probabilities)
        frames = []
        for spec in contender.members[0].folds:
            scores = open_run(spec.key).evaluate(self.data, device=self.folds.device)
            is_source = scores["domain"].isin(self.folds.sources)
            frames.append(scores[is_source & (scores["part"] == "held out")])
        return pd.concat(frames)

    def _about_the_errors(self) -> str:
        return (
            f"These are the errors of this candidate: {self.leader.title}. Each domain is scored "
            "by runs that did not train on it, before any threshold."
        )

    def _class_counts(self) -> Sequence[Any]:
        counts = [labels.bincount().numpy() for labels in self.folds.labels.values()]
        return [by_class[by_class > 0] for by_class in counts]

    def _chance(self) -> float:
        """The score of giving one answer to every image."""
        balanced = self.metric != "accuracy"
        counts = self._class_counts()
        return float(np.mean([1 / len(n) if balanced else n.max() / n.sum() for n in counts]))

    def _errors(self, scores: Any) -> Any:
        """Binomial. For a balanced accuracy, as if every class had that recall: an upper bound."""
        balanced = self.metric != "accuracy"
        counts = self._class_counts()
        sizes = [len(n) ** 2 / (1 / n).sum() if balanced else n.sum() for n in counts]
        return np.sqrt(scores * (1 - scores) / sizes)

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for place, contender in enumerate(self.contenders):
            scores = contender.scores[self.metric]
            record = RunFolder.of(contender.spec.key).read_record()
            titles = [member.title for member in contender.members]
            row = {
                "run": contender.spec.key,
                "title": contender.title,
                "score": scores.mean().item(),
                "scores": dict(zip(self.folds.sources, scores.tolist(), strict=True)),
                "noise": self.choice.noise[place] * (place != self.choice.best),
                "within_noise": self.choice.within_noise[place],
                "trained": record is not None,
                "members": dict(zip(titles, contender.shares, strict=True)),
                "threshold": contender.threshold,
                "megabytes": contender.megabytes,
                "milliseconds": contender.milliseconds,
            }
            for name in METRICS if self.held_out else ():
                row[f"target_{name}"] = getattr(record, f"target_{name}", None)
            rows.append(row)
        return rows
