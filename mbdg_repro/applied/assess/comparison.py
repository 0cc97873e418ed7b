"""What `compare` found, as a table, a summary and a report."""

from functools import cached_property, partial
from typing import Any

import pandas as pd

from mbdg_repro.applied.assess import pages, ranking
from mbdg_repro.applied.assess.contenders import METRICS
from mbdg_repro.applied.assess.ranking import Ranking
from mbdg_repro.applied.shipping.scores import describe_missed, score_parts, unseen_by
from mbdg_repro.core.errors import RunError
from mbdg_repro.experiments.runs.run import Run, open_run
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.tables import Table, percent
from mbdg_repro.experiments.tables.warnings import SIGNS_OF_TRAINING, describe_repeats


class Comparison(Ranking):
    """The result of `compare`: `run`, `candidates`, `expected`, `warnings`, `summary`, `report`."""

    @property
    def run(self) -> Run:
        """The recommended model, trained on every domain that was not held out."""
        if self.winner is None:
            raise RunError(" ".join(ranking.finding(self)))
        return open_run(self.winner.spec.key)

    @cached_property
    def _missed(self) -> list[str]:
        """The classes that the winner mostly misses at a domain that it did not train on."""
        if self.winner is None:
            return []
        frames = [self.by_domain]
        if self.held_out:
            run = self.run
            predictor = run.predictor(self.folds.device)
            parts = [part for part in unseen_by(run, self.data) if part.name == "held out"]
            logits_of = partial(run.outputs, predictor, self.data)
            frames.append(score_parts(predictor, parts, self.data, logits_of))
        return describe_missed(pd.concat([frame[["domain", "confusion"]] for frame in frames]))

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
            "verdict": " ".join([*ranking.finding(self), *self._details()]),
            "warnings": self.warnings,
        }

    @property
    def warnings(self) -> list[str]:
        """The classes that the winner misses, and what `inspect` and `train` would say."""
        texts = [*self._missed, *self.contents["warnings"]]
        if self.data.skipped:
            count = len(self.data.skipped)
            texts.append(f"Unusable files, left out: {count:,}. `mbdg-repro inspect` lists them.")
        texts += filter(None, [describe_repeats(self._images_left_out())])
        for candidate in self.shortlist:
            specs = (candidate.final, *candidate.folds)
            records = [RunFolder.of(spec.key).read_record() for spec in specs]
            for sign in SIGNS_OF_TRAINING:
                found = list(filter(None, (sign(record) for record in records if record)))
                texts += [f"{candidate.title}. {text}" for text in found[:1]]
        return texts

    def report(self, path: PathLike) -> None:
        """Write one HTML file. It holds some of the data's images, and names no file or path."""
        details = ranking.details(self) + [f"Left out: {title}." for title in self.left_out]
        finding = ranking.finding(self)
        table = self.table(with_verdict=False)
        sections = [
            pages.Section("Finding", finding, command=ranking.next_command(self, with_paths=False)),
            pages.Section("Candidates", details, [table], warnings=self.warnings),
            pages.of_data(self.contents | {"warnings": []}),
            pages.of_scores(self.by_domain, self._about_the_errors()),
            pages.of_curves(open_run(self.leader.members[0].folds[0].key).record),
        ]
        with_g = {c.final.transformation: c.folds[0] for c in self.shortlist}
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
        notes = [*self._details(), *(f"Warning: {text}" for text in self.warnings)]
        notes += ranking.finding(self)
        notes.append(f"Next: {ranking.next_command(self, with_paths=True)}")
        bold = {(self.winner.title, "")} if self.winner else set()
        return Table(frame, self.candidates, caption, notes if with_verdict else [], best=bold)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _images_left_out(self) -> dict[str, int]:
        """The number of repeated images that were not scored, in each held-out domain."""
        counts = {name: own.repeats.get("train", 0) for name, own in self.folds.domains.items()}
        return {name: count for name, count in counts.items() if count}

    def _details(self) -> list[str]:
        """A cause may name files, so a report has none."""
        causes = [f"Left out: {title}. {cause}" for title, cause in self.left_out.items()]
        return ranking.details(self) + causes

    def _about_the_errors(self) -> str:
        return (
            f"These are the errors of this candidate: {self.leader.title}. Each domain is scored "
            "by runs that did not train on it."
        )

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
