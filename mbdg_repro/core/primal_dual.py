"""An inequality constraint and its multiplier, for any PyTorch loop. Imports only torch."""

import math
from collections.abc import Callable
from typing import Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

SMOOTHING = 0.1
PROPORTIONAL_GAIN = 1.0
AUTO_RANGE = (1e-3, 1e3)
"""Of an automatic multiplier. It moves by factors, so it could never leave zero."""


class Constraint(nn.Module):
    """Keeps a measured distance d(θ) under a margin γ by dual ascent.

    The primal step minimises loss(θ) + λ (d(θ) − γ), and the dual step is

        λ ← max(0, λ + η (d(θ) − γ)).

    With `count` = K there are K distances, each with its own multiplier, and the primal term is
    their mean, (1/K) Σ_e λ_e (d_e − γ), as in equation (82) of MBDG.

    η has the units of λ over those of d, so each problem needs its own. `dual_step="auto"` is our
    addition, and has no units. It is a proportional-integral controller of log λ:

        log λ ← log λ + κ r + (r − r_before),    r = (d̄ − γ) / (d̄ + γ),

    where d̄ is a running mean of d over about ten steps, and κ = 30 / `steps`, within 0.01 to 0.2.

    The multiplier is a buffer: `state_dict` saves it, `to` moves it, and no optimizer sees it.
    It stays in float32 when the module is cast to a lower precision.

    Args:
        margin: γ, the largest distance allowed.
        dual_step: η, or "auto". Zero leaves the multiplier a fixed weight.
        multiplier: the starting λ.
        count: the number of constraints, or None for one scalar constraint.
        steps: for "auto": about how many steps training will take.
        synchronise: whether the dual step averages d over the processes of torch.distributed, if
            there are several. Each of them must then call `step`.
    """

    multiplier: Tensor
    smoothed: Tensor

    def __init__(
        self,
        margin: float = 0.025,
        dual_step: float | Literal["auto"] = 0.05,
        multiplier: float = 1.0,
        count: int | None = None,
        steps: int = 1000,
        synchronise: bool = True,
    ) -> None:
        super().__init__()
        numbers = {"margin": margin, "multiplier": multiplier}
        for name, value in (
            numbers | {"dual_step": 0 if dual_step == "auto" else dual_step}
        ).items():
            if not (math.isfinite(value) and value >= 0):
                raise ValueError(f"{name} must be finite and at least 0, not {value}.")
        for name, whole in {"count": count, "steps": steps}.items():
            if whole is not None and whole < 1:
                raise ValueError(f"{name} must be at least 1, not {whole}.")
        if dual_step == "auto" and margin == 0:
            raise ValueError("dual_step=auto aims at the margin, which must be above 0.")
        self.margin = margin
        self.dual_step = dual_step
        self.synchronise = synchronise
        shape = () if count is None else (count,)
        precise = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("multiplier", torch.full(shape, multiplier, dtype=precise))
        if dual_step == "auto":
            self.integral_gain = min(0.2, max(0.01, 30 / steps))
            self.register_buffer("smoothed", torch.full(shape, margin, dtype=precise))

    def penalty(self, distance: Tensor) -> Tensor:
        """The term to add to the loss. `distance` has the multiplier's shape: () or (count,)."""
        # The copy lets `step` come before or after `backward`.
        return (self.multiplier.clone() * self._violation(distance)).mean()

    @torch.no_grad()
    def step(self, distance: Tensor) -> None:
        """Raise the multiplier where the margin is exceeded, and lower it where there is slack.

        A distance that is not finite is left out, as a gradient scaler leaves out that primal step.
        """
        violation = self._mean_over_processes(self._violation(distance))
        if self.dual_step != "auto":
            self.multiplier.add_(violation.nan_to_num(0, 0, 0), alpha=self.dual_step).clamp_(min=0)
            return
        counts = violation.isfinite()
        before = self._relative_violation()
        smoothed = self.smoothed.lerp((violation + self.margin).clamp(min=0), SMOOTHING)
        self.smoothed.copy_(smoothed.where(counts, self.smoothed))
        now = self._relative_violation()
        change = self.integral_gain * now + PROPORTIONAL_GAIN * (now - before)
        self.multiplier.mul_((change * counts).exp()).clamp_(*AUTO_RANGE)

    def _relative_violation(self) -> Tensor:
        return (self.smoothed - self.margin) / (self.smoothed + self.margin)

    def _mean_over_processes(self, violation: Tensor) -> Tensor:
        """The mean over all processes, on the multiplier's device."""
        if self.synchronise and dist.is_available() and dist.is_initialized():
            violation = violation / dist.get_world_size()
            dist.all_reduce(violation)
        return violation.to(self.multiplier.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its like come through here. In bfloat16, a dual step would round to nothing."""

        def keeping_precision(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype.itemsize >= 4 else tensor.to(changed.device)

        return super()._apply(keeping_precision, recurse)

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

    Gradients flow through both sides. It is computed in float32 at least, since in half precision
    a small divergence is mostly rounding. A class with a logit of −∞ adds nothing.
    """
    precise = torch.promote_types(logits.dtype, torch.float32)
    log_p = logits.log_softmax(dim=1, dtype=precise)
    log_q = transformed_logits.log_softmax(dim=1, dtype=precise)
    log_ratio = (log_p - log_q).masked_fill(log_p.isneginf(), 0)
    return (log_p.exp() * log_ratio).sum(dim=1)
