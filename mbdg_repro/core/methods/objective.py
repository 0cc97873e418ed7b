"""What MBDG and DDG share in a training loop of the user's own."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..normalisation import Normalisation
from ..primal_dual import Constraint
from .defaults import Loss, cross_entropy

UPDATES_WITHOUT_A_STEP = 20
"""After this many updates of the weights, `step` seems to have been forgotten."""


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
