"""ColoredMNIST and RotatedMNIST, as DomainBed defines them."""

from abc import abstractmethod

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mbdg_repro.data.benchmark import Benchmark, Domain, Split, resize, split_domain
from mbdg_repro.data.mnist import Digits
from mbdg_repro.errors import require_choice
from mbdg_repro.seeding import stream

LABEL_NOISE = 0.25
COLOUR_NOISE = {"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}


class DigitBenchmark(Benchmark):
    """Digits shuffled by the trial and dealt in turn to the domains, so none is in two."""

    def __init__(self, name: str, digits: Digits) -> None:
        self.name = name
        self.digits = digits
        self.fingerprint = digits.fingerprint

    def dealt(self, name: str, trial: int) -> Tensor:
        """The positions in `digits` of the domain's images."""
        require_choice(f"domain of {self.name}", name, self.domains)
        order = torch.randperm(len(self.digits.labels), generator=stream(trial, "deal"))
        return order[self.domains.index(name) :: len(self.domains)]

    def domain(self, name: str, trial: int, pixels: int) -> Domain:
        positions = self.dealt(name, trial).numpy()
        images, labels = self.render(
            torch.from_numpy(self.digits.images[positions]),
            torch.from_numpy(self.digits.labels[positions]).long(),
            name,
            stream(trial, "noise", name),
        )
        array = torch.cat(
            [resize(part.float(), pixels).round().byte() for part in images.split(512)]
        )
        return split_domain(name, Split(array.numpy(), torch.arange(len(labels)), labels), trial)

    @abstractmethod
    def render(
        self, images: Tensor, digits: Tensor, domain: str, noise: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """8-bit (N, 28, 28) and the digits they show → 8-bit (N, C, 28, 28) and their labels."""


class ColoredMNIST(DigitBenchmark):
    """Is the digit under 5? A quarter of the labels are flipped, and colour follows the label."""

    families = ("digits", "colored-mnist")
    domains = tuple(COLOUR_NOISE)
    classes = ("5-9", "0-4")
    channels = 2

    def render(
        self, images: Tensor, digits: Tensor, domain: str, noise: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        label_draw, colour_draw = torch.rand(2, len(digits), generator=noise)
        labels = (digits < 5) ^ (label_draw < LABEL_NOISE)
        colours = labels ^ (colour_draw < COLOUR_NOISE[domain])
        lit = torch.stack([~colours, colours], dim=1)
        return images[:, None] * lit[:, :, None, None], labels.long()


class RotatedMNIST(DigitBenchmark):
    """Which digit is it? Each domain turns its digits counter-clockwise by its own angle."""

    families = ("digits", "rotated-mnist")
    domains = ("0", "15", "30", "45", "60", "75")
    classes = tuple("0123456789")
    channels = 1

    def render(
        self, images: Tensor, digits: Tensor, domain: str, noise: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        # Bicubic, as in the DomainBed version behind the published tables.
        turned = [
            np.asarray(Image.fromarray(image).rotate(int(domain), Image.Resampling.BICUBIC))
            for image in images.numpy()
        ]
        return torch.from_numpy(np.stack(turned))[:, None], digits
