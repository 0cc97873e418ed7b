"""DDG in a training loop of the user's own, from the equations that the stored DDG takes too."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..networks.classifiers import device_of, feature_size
from ..networks.ddg import ConcatGenerator
from ..primal_dual import Constraint
from ..processes import SharedBatch
from ..settings import require_within_limits, validate
from ..tensors import Normalisation, PerChannel, at_least_float32, without_autocast
from . import ddg_additions as ours
from .ddg import derangement, printed_distance
from .ddg_settings import JointSettings
from .objective import Loss, Objective

ON_DIGITS = {"margin": 0.025, "dual_step": 0.01, "multiplier": 0.5}
ON_PHOTOGRAPHS = {"margin": 0.056, "dual_step": 0.2, "multiplier": 2.2}
"""The authors' values. They measure a photograph's error after ImageNet's normalisation, where it
is 4.42 times as large, so these are converted to [0, 1]."""
ADDED_ON_PHOTOGRAPHS = {
    "variation_noise": 0.1,
    "variation_weight": 1e-4,
    "class_mean_weight": 1e-4,
    "blurred_weight": 0.0,
    "warm_up": 100,
}
"""Those of the laptop profile. On digits, our additions have the defaults of their settings."""
PAINTED_DIRECTLY = 32
"""With our additions, a perceptron paints the pixels of images up to this size."""


class DDGObjective(Objective):
    """Algorithm 1 around your own classifier. It brings v and D, which are among its parameters.

        d = mean max(|D(s(x), v(x̃)) − x| − γ, 0)

    The classifier descends ℓ(x) + λ (d − γ), v and D descend d, and λ ← max(0, λ + η (d − γ)).

    Args:
        featurizer: from the loader's (N, channels, height, width) to (N, features).
        head: from those to outputs.
        pixels: the images' side, or their height and width.
        loss: of outputs and targets. By default, the cross-entropy.
        mean, std: those with which the loader has normalised the images, if it has.
        additions: train with our additions, which are not the paper's method. Only with them does
            a swap depend on its variation donor. They need class labels.
        warp: whether our additions let v move the image. By default, unless it has three channels.
        swap_weight: above 0, the risk gains that times ℓ(x*), for x* = D(s(x), v(x̃)): DDG-Aug.
        width, variation_size: of D's narrowest layer, and of v.
        constraint: arguments of `Constraint`. By default, the authors' values for photographs
            if there are three channels, and otherwise those for digits.
    """

    started: Tensor
    steps_taken: Tensor

    def forward(self, images: Tensor, labels: Any) -> Tensor:
        x = self._in_range(images)
        s = self.featurizer(images)
        risk = self.risk(self.head(s), labels)
        with without_autocast(x.device):
            rebuild = self._as_printed if self.additions is None else self._with_additions
            distance, of_generator, swaps = rebuild(x, s.to(x.dtype), labels)
        if self.swap_weight:
            swapped = self.featurizer(self.normalisation.redo(swaps.to(images.dtype)))
            risk = risk + self.swap_weight * self.risk(self.head(swapped), labels)
        # The last term is zero. It gives v and D their gradient, and s that of d times λ.
        return self.lagrangian(risk, distance.detach()) + (of_generator - of_generator.detach())

    def _as_printed(self, x: Tensor, s: Tensor, labels: Any) -> tuple[Tensor, Tensor, Tensor]:
        """d, what v and D descend, and the swaps."""
        batch = self._start(x)
        v = batch.gather(self.generator.encode(x))
        other_v = v[batch.own_part(derangement(v))]
        margin = self.constraint.margin
        errors, distance = printed_distance(self.generator, x, self._weighted(s), other_v, margin)
        return distance, distance, (x + errors).detach()

    @torch.compiler.disable
    def _with_additions(self, x: Tensor, s: Tensor, labels: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The same in the partner reading. An image's partner is another of the batch."""
        settings = self.additions
        assert settings is not None
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim != 1:
            raise InputError(
                "additions=True pairs images of one class, so it needs a class index for each "
                "image. Give those as the targets, or leave out additions."
            )
        generator = self.generator
        batch = self._start(x)
        code = batch.gather(generator.encode(x))
        classes = batch.gather(labels.long())
        v = code[batch.own] + batch.own_part(ours.noise_for(code, generator, settings))
        s_of_partners = batch.gather(s)[batch.own_part(ours.partners_among(classes))]

        errors, distance = ours.partner_distance(generator, x, self._weighted(s_of_partners), v)
        if settings.blurred_weight:  # That term trains v and D, and must not reach s.
            errors, _ = ours.partner_distance(generator, x, s_of_partners.detach(), v)
        penalties = ours.penalties(code, errors, classes, generator)
        of_generator = ours.generator_loss(distance, penalties, settings, int(self.steps_taken))
        swaps = x
        if self.swap_weight:
            with torch.no_grad():
                swaps = generator.decode(s, code[batch.own_part(derangement(code))])
        return distance, of_generator, swaps

    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)) for each pair of images a and b. All are as the loader gives them."""
        self._in_range(semantic_donors)
        b = self._in_range(variation_donors)
        s = self.featurizer(semantic_donors)
        with without_autocast(b.device):
            swaps = self.generator.decode(s.to(b.dtype), self.generator.encode(b))
        return self.normalisation.redo(swaps.to(variation_donors.dtype))

    def step(self) -> None:
        super().step()
        if self.additions is not None:
            self.steps_taken += 1

    def _weighted(self, s: Tensor) -> Tensor:
        """The same values, through which λ times the gradient flows back."""
        return s.detach() + self.constraint.multiplier.clone() * (s - s.detach())

    @torch.compiler.disable
    def _in_range(self, images: Tensor) -> Tensor:
        """The images in [0, 1], and in the generator's precision."""
        x = self.normalisation.undo(images)
        if x.shape[1:] != self.shape:
            raise InputError(
                f"This objective decodes images of shape {self.shape}, and these have "
                f"{tuple(x.shape[1:])}. Resize them, or give it channels={x.shape[1]} and "
                f"pixels={tuple(x.shape[2:])}."
            )
        return x.to(self.generator.offset.dtype)

    @torch.compiler.disable
    def _start(self, x: Tensor) -> SharedBatch:
        """Validation involves no other process, and leaves the decoder as it is."""
        trains = torch.is_grad_enabled()
        batch = SharedBatch(x, trains and self.constraint.synchronise)
        if trains and not self.started:
            colours = at_least_float32(x.detach()).mean(dim=(2, 3), keepdim=True)
            self.generator.start_at_mean_colour(batch.gather(colours))
            self.started.fill_(True)
        return batch

    def __init__(
        self,
        featurizer: nn.Module,
        head: nn.Module,
        channels: int = 3,
        pixels: int | tuple[int, int] = 32,
        *,
        loss: Loss | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        additions: bool = False,
        warp: bool | None = None,
        swap_weight: float = 0.0,
        width: int = 16,
        variation_size: int = 8,
        **constraint: Any,
    ) -> None:
        usual: dict[str, Any] = ON_PHOTOGRAPHS if channels == 3 else ON_DIGITS
        super().__init__(Constraint(**usual | constraint), loss, Normalisation(mean, std))
        if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in (featurizer, head)):
            raise InputError(
                "The processes must share DDG's decoder too. Give the plain featurizer and head, "
                "and wrap the whole objective in DistributedDataParallel."
            )
        if warp and not additions:
            raise InputError("The warp is one of our additions. Give additions=True with it.")
        self.featurizer = featurizer
        self.head = head
        self.swap_weight = swap_weight
        size = (pixels, pixels) if isinstance(pixels, int) else (pixels[0], pixels[1])
        sizes = {"pixels": max(size), "width": width, "variation_size": variation_size}
        require_within_limits(sizes)
        self.shape = (channels, *size)
        self.additions = _our_settings(channels, warp) if additions else None

        halvings = max(1, (min(size) // 7).bit_length() - 1)  # Down to a map of 7 to 14 pixels.
        self.generator = ConcatGenerator(
            (channels, size),
            feature_size(featurizer, channels, size),
            width,
            halvings,
            variation_size,
            upsamplings=0 if additions and max(size) <= PAINTED_DIRECTLY else halvings,
            warps=bool(self.additions and self.additions.warp),
            tints=bool(self.additions and self.additions.tint),
        )
        self.register_buffer("started", torch.tensor(False))
        if additions:
            self.register_buffer("steps_taken", torch.tensor(0))
        self.to(device_of(featurizer))


def _our_settings(channels: int, warp: bool | None) -> JointSettings:
    for_photographs = ADDED_ON_PHOTOGRAPHS if channels == 3 else {}
    devices = {"warp": channels != 3 if warp is None else warp, "tint": channels > 1}
    return validate(JointSettings, for_photographs | devices)
