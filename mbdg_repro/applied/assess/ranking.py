"""The ranking of `compare`'s contenders, and its finding in words."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from mbdg_repro.applied.assess.candidates import Candidate
from mbdg_repro.applied.assess.contenders import METRICS, Folds
from mbdg_repro.applied.assess.pages import on_data, on_run
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.applied.shipping.recommendation import recommend
from mbdg_repro.core.transformations.registry import in_words
from mbdg_repro.experiments.datasets.catalog import is_users_own
from mbdg_repro.experiments.runs.run import open_run


class Ranking:
    def __init__(
        self, shortlist: Sequence[Candidate], folds: Folds, left_out: Mapping[str, str]
    ) -> None:
        self.shortlist = shortlist
        self.folds = folds
        self.data = folds.data
        self.metric = folds.goal.metric
        self.left_out = dict(left_out)
        self.held_out = shortlist[0].final.held_out
        self.contents = inspect(self.data)
        self.contenders = folds.contenders(shortlist)
        scores = np.array([contender.scores[self.metric] for contender in self.contenders])
        self.chance = folds.chance()
        favourite = int(np.argmax([len(contender.members) for contender in self.contenders]))
        self.choice = recommend(scores, folds.sizes(), self.chance, favourite)
        chosen = self.choice.chosen
        self.winner = None if chosen is None else self.contenders[chosen]
        self.leader = self.winner or self.contenders[self.choice.best]

    @property
    def expected(self) -> dict[str, dict[str, float]]:
        """At a new domain: the mean, lowest and highest of the winner's scores, at its threshold.

        With a positive class, they include the sensitivity and the specificity.
        """
        scores = self.by_domain.filter([*METRICS, "sensitivity", "specificity"])
        return {
            str(name): {
                "mean": float(own.mean()),
                "low": float(own.min()),
                "high": float(own.max()),
            }
            for name, own in scores.dropna(axis=1, how="all").items()
        }

    @cached_property
    def by_domain(self) -> pd.DataFrame:
        return self.folds.evaluate(self.leader)


def finding(result: Ranking) -> list[str]:
    """The choice, and what to expect of it."""
    metric = result.metric.replace("_", " ")
    span = result.expected[result.metric]
    too_short = "The smoke profile only checks the code, and its runs are too short to learn."
    if result.winner is None:
        return [
            "No model is recommended, since none is clearly better than chance at a new domain.",
            f"The best has a {metric} of {span['mean']:.0%}, and one answer to every image has "
            f"{result.chance:.0%}. With so many candidates, and your numbers of images and "
            f"groups, luck alone can reach {min(1, result.choice.needed):.0%}.",
            *[too_short] * _is_smoke(result),
            *_sensitivity(result),
        ]
    return [
        f"The recommended model is the run {result.winner.spec.key} ({result.winner.title}).",
        f"At a new domain, expect a {metric} of about {span['mean']:.0%}: it scored from "
        f"{span['low']:.0%} to {span['high']:.0%} on yours when it had not trained on them.",
        *_sensitivity(result),
    ]


def _sensitivity(result: Ranking) -> list[str]:
    positive = result.folds.goal.positive
    if positive is None:
        return []
    scores = [
        f"a {name} of {span['mean']:.0%} ({span['low']:.0%} to {span['high']:.0%})"
        for name, span in result.expected.items()
        if name in ("sensitivity", "specificity")
    ]
    return [f"For {result.data.classes[positive]}, your domains gave {' and '.join(scores)}."]


def next_command(result: Ranking, with_paths: bool) -> str:
    if result.winner is None:
        return on_data("compare" if _is_smoke(result) else "inspect", result.data, with_paths)
    run = open_run(result.winner.spec.key)
    if not result.winner.can_join:
        return on_run("evaluate", run, "LABELLED_IMAGES_OF_THE_NEW_SITE", with_paths)
    return on_run("adapt", run, "FOLDER_OF_THE_NEW_SITE", with_paths)


def _is_smoke(result: Ranking) -> bool:
    return all(candidate.final.profile == "smoke" for candidate in result.shortlist)


def details(result: Ranking) -> list[str]:
    finals = [candidate.final for candidate in result.shortlist]
    names = dict.fromkeys(filter(None, (spec.transformation for spec in finals)))
    lines = [in_words(name) for name in names]
    if names:
        lines.insert(0, "MBDG trains a model to answer alike on an image and on its copy after G.")
    if is_users_own(result.data) and {spec.augmentation for spec in finals} == {"none"}:
        lines.append(
            "No image was mirrored or turned. If yours have no up or down, and no left or right, "
            "try --set augmentation=turns."
        )
    last = result.contenders[-1]
    if len(last.members) > 1:
        pairs = zip(last.members, last.shares, strict=True)
        listed = "; ".join(f"{share:.0%} {member.title}" for member, share in pairs)
        scores = "scores without a threshold" if last.threshold else "scores"
        lines.append(f"The ensemble averages these, weighted by their {scores}: {listed}.")
    if result.winner is not None:
        lines += _about_the_winner(result)
        if _is_smoke(result):
            lines.append("The smoke profile's runs are too short to ship. Leave out --profile.")
    if result.held_out:
        lines.append(f"Held out, with no part in the choice: {', '.join(result.held_out)}.")
    return lines


def _about_the_winner(result: Ranking) -> list[str]:
    winner = result.leader
    best = result.contenders[result.choice.best]
    lines = []
    if len(winner.members) > 1:
        singles = [
            c for c in result.contenders if c.members[0] in winner.members and c is not winner
        ]
        single = max(singles, key=lambda contender: contender.scores[result.metric].mean())
        lines.append(
            "No single model beats the ensemble by more than noise, and the ensemble does not "
            f"rest on one. For a smaller and faster model, take {single.spec.key} ({single.title})."
        )
    elif winner is not best:
        lines.append(f"The winner is within noise of the best ({best.title}), and it is simpler.")
    if winner.threshold is not None:
        wanted = result.folds.goal.sensitivity
        lines.append(
            f"It answers {winner.threshold['positive']} above a probability of "
            f"{winner.threshold['threshold']:.3g}."
        )
        if wanted is None:
            lines.append(
                "That threshold is chosen for balanced accuracy. Each domain is scored at the one "
                "that the others give."
            )
        else:
            lines.append(
                f"That threshold is chosen for a sensitivity of {wanted:.0%} on average over your "
                "domains, and their scores are at it. A new domain can miss that aim."
            )
    count = len(result.folds.sources)
    lines.append(
        f"A new domain of the same kind as your {count} domains scores below all of them about "
        f"one time in {count + 1}."
    )
    return lines
