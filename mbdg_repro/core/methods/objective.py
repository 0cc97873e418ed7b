"""What both objectives share: the Lagrangian, the dual step, and the default loss and distance."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..primal_dual import Constraint
from ..tensors import Normalisation, at_least_float32

UPDATES_WITHOUT_A_STEP = 20
"""After this many updates of the weights, `step` seems to have been forgotten."""
Loss = Callable[[Any, Any], Tensor]
"""(outputs, targets) → a scalar."""
Distance = Callable[[Any, Any], Tensor]
"""(outputs, outputs after G) → one value for each image."""

IGNORED = -100
"""The label that torch's cross-entropy leaves out."""
ROUNDING = 0.02
OWN_LOSS = (
    "Give your own loss, such as loss=nn.BCEWithLogitsLoss() for one logit or several labels an "
    "image, or loss=nn.MSELoss() for regression."
)
OWN_DISTANCE = (
    "Give your own distance, such as distance=lambda a, b: (a.sigmoid() - b.sigmoid()).square() "
    "for one logit or several labels an image, or the same without the sigmoids for regression."
)


class Objective(nn.Module):
    """Calling it gives the Lagrangian of a batch, and `step` takes the dual step.

    `terms` has the latest call's risk and distance, and the multiplier, as numbers.
    """

    def __init__(
        self, constraint: Constraint, loss: Loss | None, normalisation: Normalisation
    ) -> None:
        super().__init__()
        if not (loss is None or callable(loss)):
            raise InputError(f"loss must be a function of outputs and targets, not {loss!r}.")
        self.constraint = constraint
        self.loss = cross_entropy if loss is None else loss
        self.normalisation = normalisation
        self._latest: dict[str, Tensor] = {}
        self._distances: list[Tensor] = []
        self._versions: set[int] = set()

    def risk(self, outputs: Any, targets: Any) -> Tensor:
        risk = self.loss(outputs, targets)
        if not (isinstance(risk, Tensor) and risk.ndim == 0):
            got = tuple(risk.shape) if isinstance(risk, Tensor) else type(risk).__name__
            raise InputError(f"loss must give a scalar tensor, not {got}. Take its mean.")
        return risk

    def lagrangian(self, risk: Tensor, distance: Tensor) -> Tensor:
        """ℓ + λ (d − γ). A call without gradients, as for validation, does not move λ."""
        self._note(risk.detach(), distance.detach())
        return risk + self.constraint.penalty(distance)

    def step(self) -> None:
        """λ ← max(0, λ + η (d − γ)), with the mean d of the calls since the last step."""
        if not self._distances:
            raise InputError("No distance is waiting. Call the objective on a batch before step().")
        distance = torch.stack(self._distances).mean()
        self._distances.clear()
        self._versions.clear()
        self.constraint.step(distance)

    @property
    def terms(self) -> dict[str, float]:
        terms = self._latest | {"multiplier": self.constraint.multiplier}
        return {name: value.item() for name, value in terms.items()}

    @torch.compiler.disable  # Compiled, it would be compiled again for each length of the list.
    def _note(self, risk: Tensor, distance: Tensor) -> None:
        self._latest = {"risk": risk, "distance": distance}
        if not torch.is_grad_enabled():
            return
        if self._distances and self.constraint.dual_step:
            self._warn_if_step_is_forgotten()
        self._distances.append(distance)

    def _warn_if_step_is_forgotten(self) -> None:
        """A weight's version rises with each update, and not while gradients accumulate."""
        if len(self._versions) >= UPDATES_WITHOUT_A_STEP:
            return
        self._versions.add(sum(w._version for w in self.parameters() if w.requires_grad))
        if len(self._versions) == UPDATES_WITHOUT_A_STEP:
            warnings.warn(
                f"The weights were updated {UPDATES_WITHOUT_A_STEP} times without a call of "
                "objective.step(), so the multiplier is a fixed weight. Call it after each step of "
                "the optimizer, or give dual_step=0 if you mean that.",
                stacklevel=1,
            )


def cross_entropy(logits: Any, targets: Any) -> Tensor:
    """torch's, which gives a number for many outputs and targets that it does not fit."""
    misfit = why_not_one_class(logits, targets) or _why_no_labels(logits, targets)
    if misfit:
        raise InputError(f"The default loss is the cross-entropy, and {misfit}. {OWN_LOSS}")
    logits = at_least_float32(logits)
    if targets.is_floating_point():
        return F.cross_entropy(logits, targets.to(logits.dtype))
    _require_classes(targets, logits.shape[1])
    return F.cross_entropy(logits, targets.long())


def require_fit_for_kl(logits: Any, targets: Any) -> None:
    misfit = why_not_one_class(logits, targets)
    if misfit:
        raise InputError(
            f"The default distance compares softmax distributions, and {misfit}. {OWN_DISTANCE}"
        )


def why_not_one_class(logits: Any, targets: Any) -> str | None:
    """Why a softmax over the outputs is not what the task asks for, if that shows."""
    if not isinstance(logits, Tensor):
        return f"the model's output is a {type(logits).__name__}, and no tensor of logits"
    if logits.ndim < 2 or logits.shape[1] < 2:
        return f"the model's output of shape {tuple(logits.shape)} lacks logits for two classes"
    if isinstance(targets, Tensor) and targets.shape == logits.shape:
        shares = at_least_float32(targets.detach())
        if shares.min() < 0 or (shares.sum(dim=1) - 1).abs().max() > ROUNDING:
            return "these targets are no probabilities over the classes"
    return None


def _why_no_labels(logits: Tensor, targets: Any) -> str | None:
    if not isinstance(targets, Tensor):
        return f"the targets are a {type(targets).__name__}, and no tensor of classes"
    of_indices = (len(logits), *logits.shape[2:])
    if targets.shape == (logits.shape if targets.is_floating_point() else of_indices):
        return None
    return (
        f"targets of {targets.dtype} and shape {tuple(targets.shape)} are neither whole class "
        f"indices of shape {of_indices}, nor floating-point probabilities of the logits' shape"
    )


@torch.compiler.disable
def _require_classes(labels: Tensor, count: int) -> None:
    low, high = map(int, labels.aminmax())
    if low >= 0 and high < count:
        return
    strays = [label for label in labels.unique().tolist() if label not in (IGNORED, *range(count))]
    if strays:
        raise InputError(
            f"The model has logits for {count} classes, and a target is {strays[0]}. If that is a "
            f"void label, give loss=nn.CrossEntropyLoss(ignore_index={strays[0]})."
        )
