"""The objectives' default loss and distance, which are for one class an image, and their limits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..tensors import at_least_float32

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
