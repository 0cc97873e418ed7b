"""What is evaluated at each checkpoint. Nothing here flows back into training."""

import copy
from collections.abc import Sequence

from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain
from mbdg_repro.evaluation import Transformed, score_held_out, score_seen
from mbdg_repro.record import Evaluation
from mbdg_repro.report.outcomes import planned
from mbdg_repro.report.selection import RULES, select
from mbdg_repro.transformations import Transformation

WITHOUT_THE_TARGET = ("training-domain", "transformed-validation", "ood-validation")
"""The rules that choose a checkpoint from the run's own validation scores."""


class Scorer:
    """With `score_target="selected"`, the held-out domains wait until training is over.

    Until then, the weights that each rule prefers so far are kept. Only those and the last are
    scored on the target, which is most of the images.
    """

    def __init__(
        self, algorithm: Algorithm, domains: Sequence[Domain], under: Transformation | None
    ) -> None:
        self.algorithm, self.under = algorithm, None if under is None else Transformed(under)
        self.seen = [domain for domain in domains if domain.name not in algorithm.spec.held_out]
        self.held_out = [domain for domain in domains if domain.name in algorithm.spec.held_out]
        self.candidates: dict[int, dict[str, Tensor]] = {}
        """The classifier's weights by step. They are part of a checkpoint."""

    def add_evaluation(self, evaluations: list[Evaluation], step: int) -> None:
        spec, evaluation = self.algorithm.spec, Evaluation(step=step, validation={}, target={})
        self.algorithm.eval()
        score_seen(self.algorithm, self.seen, self.under, evaluation)
        evaluations.append(evaluation)
        if spec.score_target == "always" or step == spec.steps:
            score_held_out(self.algorithm, self.held_out, evaluation, with_validation=True)
        if spec.score_target == "selected" and self.held_out:
            self._keep_candidates(evaluations)
            if step == spec.steps:
                self._score_candidates(evaluations)

    def _keep_candidates(self, evaluations: list[Evaluation]) -> None:
        target = self.held_out[0].name
        alone = self.algorithm.spec.model_copy(update={"held_out": (target,)})
        outcome = planned(alone, [*(domain.name for domain in self.seen), target], evaluations)
        draws = [{outcome.held_out: outcome}]
        choices = (select(RULES[name], target, draws) for name in WITHOUT_THE_TARGET)
        steps = {choice.evaluation.step for choice in choices if choice is not None}
        self.candidates = {step: self.candidates.get(step) or self._weights() for step in steps}

    def _score_candidates(self, evaluations: list[Evaluation]) -> None:
        last = self._weights()
        for evaluation in evaluations[:-1]:
            if evaluation.step in self.candidates:
                self.algorithm.classifier.load_state_dict(self.candidates[evaluation.step])
                score_held_out(self.algorithm, self.held_out, evaluation, with_validation=False)
        self.algorithm.classifier.load_state_dict(last)

    def _weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self.algorithm.classifier.state_dict())
