"""What `compare` found, from the records of its candidates' runs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mbdg_repro.assess import pages
from mbdg_repro.assess.candidates import Candidate
from mbdg_repro.data import Benchmark, Domain
from mbdg_repro.data.images import describe_files
from mbdg_repro.data.inspection import inspect
from mbdg_repro.inference.run import Run, open_run
from mbdg_repro.report.recommendation import recommend
from mbdg_repro.report.tables import Table, percent
from mbdg_repro.report.warnings import SIGNS_OF_TRAINING
from mbdg_repro.store.folder import RunFolder, open_record
from mbdg_repro.system import PathLike

METRICS = ("balanced_accuracy", "accuracy")


class Comparison:
    """Its public parts are `run`, `candidates`, `expected`, `warnings`, `summary` and `report`."""

    def __init__(
        self,
        data: Benchmark,
        planned: Sequence[Candidate],
        metric: str,
        left_out: Mapping[str, str],
        device: str,
    ) -> None:
        self.data = data
        self.planned = planned
        self.metric = metric
        self.left_out = dict(left_out)
        self.device = device
        self.held_out = planned[0].final.held_out
        self.sources = list(data.sources(self.held_out))
        self.contents = inspect(data)
        self.scores = {
            name: np.array([self._on_sources(candidate, name) for candidate in planned])
            for name in METRICS
        }
        self.choice = recommend(self.scores[metric], self._errors())
        self.winner = planned[self.choice.chosen]

    @property
    def run(self) -> Run:
        """The recommended model, trained on every domain that was not held out."""
        return open_run(self.winner.final.key)

    @property
    def expected(self) -> dict[str, dict[str, float]]:
        """At a new domain, by metric: the mean, lowest and highest of the winner's scores."""
        winners = {
            name: scores[self.choice.chosen].tolist() for name, scores in self.scores.items()
        }
        return {
            n: {"mean": sum(s) / len(s), "low": min(s), "high": max(s)} for n, s in winners.items()
        }

    @property
    def candidates(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows())

    def summary(self) -> dict[str, Any]:
        return {
            "candidates": self._rows(),
            "recommended": self.winner.final.key,
            "metric": self.metric,
            "expected": self.expected,
            "held_out": list(self.held_out),
            "left_out": self.left_out,
            "images_left_out": self._images_left_out(),
            "verdict": " ".join(self._verdict()),
            "warnings": self.warnings,
        }

    @property
    def warnings(self) -> list[str]:
        """What `inspect` says of the data, and what `train` would say of each candidate's runs."""
        texts = list(self.contents["warnings"])
        if self.data.skipped:
            texts.append(f"Left out {' '.join(describe_files(self.data.skipped).split())}")
        left_out = self._images_left_out()
        if left_out:
            counts = ", ".join(f"{count:,} of {name}" for name, count in left_out.items())
            texts.append(
                "Images that are left out of the scores, since an identical image, a near copy or "
                f"their group is in training: {counts}."
            )
        for candidate in self.planned:
            records = [
                RunFolder.of(s.key).read_record() for s in (candidate.final, *candidate.folds)
            ]
            for sign in SIGNS_OF_TRAINING:
                found = list(filter(None, (sign(record) for record in records if record)))
                texts += [f"{candidate.title}. {text}" for text in found[:1]]
        return texts

    def _images_left_out(self) -> dict[str, int]:
        """Of each domain, when it was the one that a run did not train on."""
        counts = {name: domain.repeats.get("train", 0) for name, domain in self._scored.items()}
        return {name: count for name, count in counts.items() if count}

    @cached_property
    def _scored(self) -> dict[str, Domain]:
        first = self.planned[0]
        return {
            domain.name: domain
            for spec in (*first.folds, first.final)
            for domain in self.data.domains_for(spec)
            if domain.name in spec.held_out
        }

    def report(self, path: PathLike) -> None:
        """Write one HTML file, which holds some of the data's images."""
        frames = []
        for spec in [*self.winner.folds, self.winner.final]:
            unseen = set(spec.held_out) - set(() if spec is self.winner.final else self.held_out)
            if unseen:
                scores = open_run(spec.key).evaluate(self.data, device=self.device)
                frames.append(
                    scores[scores["domain"].isin(unseen) & (scores["part"] == "held out")]
                )
        about = (
            "Each source domain is scored by the run of this candidate that did not train on it."
        )
        table = self.table(with_verdict=False)
        sections = [
            pages.Section("Recommendation", self._verdict(), [table], warnings=self.warnings),
            pages.of_data(self.contents | {"warnings": []}),
            pages.of_scores(pd.concat(frames), about),
            pages.of_curves(self.run.record),
        ]
        finals = [self.winner.final, *(candidate.final for candidate in self.planned)]
        with_g = [spec for spec in [*finals, *self.planned[-1].folds] if spec.transformation]
        done = [spec for spec in with_g if RunFolder.of(spec.key).read_record()]
        if done:
            sections.append(pages.of_transformation(open_run(done[0].key), self.data))
        pages.write(path, f"Which model to ship for {self.data.name}", sections)

    def table(self, with_verdict: bool = True) -> Table:
        rows = self._rows()
        names = ", ".join(self.held_out)
        columns = [
            *self.sources,
            "mean",
            "behind the best",
            *([f"held out: {names}"] * bool(names)),
        ]
        cells = []
        for place, row in enumerate(rows):
            gap = f"{percent(rows[self.choice.best]['score'] - row['score'])} ± "
            gap = "best" if place == self.choice.best else gap + percent(row["noise"])
            cells.append([*map(percent, [*row["scores"].values(), row["score"]]), gap])
            cells[-1] += [percent(row[f"target_{self.metric}"])] if names else []
        caption = (
            f"{self.metric.replace('_', ' ').capitalize()} (%) on each domain, of a run that did "
            f"not train on it. {self.data.name}, trial {self.winner.final.trial}, last step."
        )
        frame = pd.DataFrame(cells, [row["title"] for row in rows], columns)
        notes = self._verdict() + [f"Warning: {text}" for text in self.warnings]
        notes = notes if with_verdict else []
        return Table(frame, self.candidates, caption, notes, best={(self.winner.title, "")})

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _on_sources(self, candidate: Candidate, metric: str) -> list[float]:
        scores: dict[str, float] = {}
        for spec in candidate.folds:
            last = open_record(spec.key).evaluations[-1]
            scores |= last.target if metric == "accuracy" else last.balanced.target
        return [scores[name] for name in self.sources]

    def _errors(self) -> Any:
        """Binomial. For a balanced accuracy, as if every class had that recall: an upper bound."""
        counts = [self._scored[name].train.labels.bincount().numpy() for name in self.sources]
        counts = [by_class[by_class > 0] for by_class in counts]
        balanced = self.metric != "accuracy"
        sizes = [len(n) ** 2 / (1 / n).sum() if balanced else n.sum() for n in counts]
        return np.sqrt(self.scores[self.metric] * (1 - self.scores[self.metric]) / sizes)

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for place, candidate in enumerate(self.planned):
            scores = self.scores[self.metric][place]
            record = RunFolder.of(candidate.final.key).read_record()
            row = {
                "run": candidate.final.key,
                "title": candidate.title,
                "score": scores.mean().item(),
            }
            row |= {
                "scores": dict(zip(self.sources, scores.tolist(), strict=True)),
                "noise": self.choice.noise[place] * (place != self.choice.best),
                "within_noise": self.choice.within_noise[place],
                "trained": record is not None,
            }
            for name in METRICS if self.held_out else ():
                row[f"target_{name}"] = getattr(record, f"target_{name}", None)
            rows.append(row)
        return rows

    def _verdict(self) -> list[str]:
        choice = self.choice
        titles = [candidate.title for candidate in self.planned]
        near = [t for t, within in zip(titles, choice.within_noise, strict=True) if within]
        if choice.chosen != choice.best:
            why = f"It is within noise of the best, {titles[choice.best]}, and it is simpler."
        elif near[1:]:
            why = f"It scored best. Within noise of it, and less simple: {'; '.join(near[1:])}."
        else:
            why = "It scored best, by more than noise." if titles[1:] else "It had no rival."
        spans = [
            f"{name.replace('_', ' ')} about {span['mean']:.0%} ({span['low']:.0%} to "
            f"{span['high']:.0%})"
            for name, span in self.expected.items()
        ]
        lines = [
            f"Recommended: {self.winner.title}. {why}",
            f"Its run is {self.winner.final.key}, trained on {', '.join(self.sources)}.",
            f"At a new domain, expect {', and '.join(spans)}. The range is that of "
            f"{len(self.sources)} domains, so one like them falls below it about one time in "
            f"{len(self.sources) + 1}.",
        ]
        if self.held_out:
            lines.append(f"Held out, with no part in the choice: {', '.join(self.held_out)}.")
        return lines + [f"Left out: {title}. {cause}" for title, cause in self.left_out.items()]
