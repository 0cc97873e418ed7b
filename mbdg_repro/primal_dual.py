"""An inequality constraint and its multiplier, for any PyTorch loop. Imports only torch."""

import math

import torch
from torch import Tensor, nn


class Constraint(nn.Module):
    """Keeps a measured distance d(θ) under a margin γ by dual ascent.

    The primal step minimises loss(θ) + λ (d(θ) − γ), and the dual step is

        λ ← max(0, λ + η (d(θ) − γ)).

    With `count` = K there are K distances, each with its own multiplier, and the primal term is
    their mean, (1/K) Σ_e λ_e (d_e − γ), as in equation (82) of MBDG.

    The multiplier is a buffer: `state_dict` saves it, `to` moves it, and no optimizer sees it.

    Args:
        margin: γ, the largest distance allowed.
        dual_step: η. Zero leaves the multiplier a fixed weight.
        multiplier: the starting λ.
        count: the number of constraints, or None for one scalar constraint.
    """

    multiplier: Tensor

    def __init__(
        self,
        margin: float = 0.025,
        dual_step: float = 0.05,
        multiplier: float = 1.0,
        count: int | None = None,
    ) -> None:
        super().__init__()
        for name, value in dict(margin=margin, dual_step=dual_step, multiplier=multiplier).items():
            if not (math.isfinite(value) and value >= 0):
                raise ValueError(f"{name} must be finite and at least 0, not {value}.")
        if count is not None and count < 1:
            raise ValueError(f"count must be at least 1, not {count}.")
        self.margin = margin
        self.dual_step = dual_step
        shape = () if count is None else (count,)
        self.register_buffer("multiplier", torch.full(shape, float(multiplier)))

    def penalty(self, distance: Tensor) -> Tensor:
        """The term to add to the loss. `distance` has the multiplier's shape: () or (count,)."""
        # The copy lets `step` come before or after `backward`.
        return (self.multiplier.clone() * self._violation(distance)).mean()

    @torch.no_grad()
    def step(self, distance: Tensor) -> None:
        """Raise the multiplier where the margin is exceeded, and lower it where there is slack."""
        self.multiplier.add_(self._violation(distance), alpha=self.dual_step).clamp_(min=0)

    def _violation(self, distance: Tensor) -> Tensor:
        if distance.shape != self.multiplier.shape:
            raise ValueError(
                f"Expected a distance of shape {tuple(self.multiplier.shape)}, got "
                f"{tuple(distance.shape)}. Average over the batch first, with .mean()."
            )
        return distance.to(self.multiplier.dtype) - self.margin

    def extra_repr(self) -> str:
        return f"margin={self.margin}, dual_step={self.dual_step}"


def prediction_distance(logits: Tensor, transformed_logits: Tensor) -> Tensor:
    """KL(f(x) ‖ f(G(x, e))) for each image, in nats: (N, classes) twice → (N,).

    Gradients flow through both sides.
    """
    log_p, log_q = logits.log_softmax(dim=1), transformed_logits.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)
