"""What MBDG and DDG share in a training loop of the user's own."""

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..primal_dual import Constraint


class Objective(nn.Module):
    """Calling it gives the Lagrangian of a batch, and `step` takes the dual step.

    `terms` has the latest call's risk and distance, and the multiplier, as numbers.
    """

    def __init__(self, constraint: Constraint) -> None:
        super().__init__()
        self.constraint = constraint
        self._latest: dict[str, Tensor] = {}
        self._distances: list[Tensor] = []

    def lagrangian(self, risk: Tensor, distance: Tensor) -> Tensor:
        """ℓ + λ (d − γ). A call without gradients, as for validation, does not move λ."""
        self._latest = {"risk": risk.detach(), "distance": distance.detach()}
        if torch.is_grad_enabled():
            self._distances.append(distance.detach())
        return risk + self.constraint.penalty(distance)

    def step(self) -> None:
        """λ ← max(0, λ + η (d − γ)), with the mean d of the calls since the last step.

        A d that is not finite is left out, as a gradient scaler leaves out that primal step.
        """
        if not self._distances:
            raise InputError("No distance is waiting. Call the objective on a batch before step().")
        distance = torch.stack(self._distances).mean()
        self._distances.clear()
        self.constraint.step(distance.where(distance.isfinite(), self.constraint.margin))

    @property
    def terms(self) -> dict[str, float]:
        terms = self._latest | {"multiplier": self.constraint.multiplier}
        return {name: value.item() for name, value in terms.items()}
