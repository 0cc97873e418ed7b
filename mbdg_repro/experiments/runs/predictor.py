"""The one way from an image to an answer, for a run, an exported file and a user's own model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import stream
from mbdg_repro.core.tensors import CPU, from_rgb
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.datasets.decoding import (
    DARK,
    DEEP_WHITE,
    Decoded,
    UnreadableImageError,
    White,
    read_image,
    to_square,
)
from mbdg_repro.experiments.devices import in_precision

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""
OfImages = Callable[[Tensor], Tensor]
"""A function of (N, C, H, W) in [0, 1]."""


@dataclass(frozen=True)
class Preprocessing:
    pixels: int
    channels: int
    white: White = None

    def read(self, file: Path) -> tuple[Tensor, Decoded]:
        """(C, H, W) in [0, 1], and what decoding found."""
        decoded = read_image(file, self.white)
        if self.white is None and decoded.peak is not None and decoded.peak < DARK:
            raise UnreadableImageError(
                f"it uses {decoded.peak:.0%} of the range of 16 bits, and would be read as black. "
                "Say which value is white, as in --white 4095 for 12 bits"
            )
        square = torch.tensor(to_square(decoded.image, self.pixels))
        return from_rgb(square[None] / 255, self.channels)[0], decoded

    def applied_to(self, data: Benchmark) -> Benchmark:
        """`data` as `read` would decode it, unless it was loaded with a white of its own."""
        if data.white is None and self.white is not None:
            data = data.with_white(self.white)
        data.prepare(self.pixels)
        return data

    @property
    def recipe(self) -> str:
        """What `read` does, for someone who has only an exported file."""
        white = self.white or f"{DEEP_WHITE} (1 for floating-point values)"
        white = "its own brightest value" if white == "own" else white
        channels = {1: "Take the mean of R, G and B. ", 2: "Keep R and G. ", 3: ""}[self.channels]
        return (
            "Take the image's first page, and turn it upright by its EXIF tag. "
            f"If it is grey with more than 8 bits, divide it by {white}, multiply by 255 and round "
            "to 8 bits; invert it then if it is a TIFF in which zero is white. "
            "If it has transparent parts (alpha), lay it over a white background. "
            "Of a TIFF whose last band is no transparency, drop that band. "
            "If it has a colour profile, convert it to sRGB. "
            f"Convert it to RGB, resize it to {self.pixels} x {self.pixels} with Pillow's bilinear "
            f"filter, and divide by 255. {channels}Give float32 of shape (images, {self.channels}, "
            f"{self.pixels}, {self.pixels}). The model normalises its own input."
        )


@dataclass(frozen=True)
class Threshold:
    """Of two classes, `positive` is the answer if its probability is over `value`."""

    positive: str
    value: float


@dataclass(frozen=True)
class Predictor:
    name: str
    network: OfImages
    """Gives (N, classes) logits."""
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    device: torch.device = CPU
    context_size: int | None = None
    """If an answer depends on the other images of its batch: how many belong in one."""
    threshold: Threshold | None = None
    """The network's logits already include it, so their largest is always the answer."""
    sought: str | None = None
    """Of two classes: the one that the user said they look for."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.without_threshold(logits).softmax(dim=1)

    def without_threshold(self, logits: Tensor) -> Tensor:
        """A threshold moves the answers, and never a probability that we report."""
        if self.threshold is None:
            return logits
        odds = self.threshold.value / (1 - self.threshold.value)
        shifts = [math.log(odds) * (name == self.threshold.positive) for name in self.classes]
        return logits + logits.new_tensor(shifts)

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """The logits on the CPU, computed without TF32."""
        with in_precision("float32"):
            return self.network(images.to(self.device)).cpu()

    def batches(self, count: int, side: int | None = None) -> list[Tensor]:
        """The positions of the images in each batch. `side` is theirs, as they are stored."""
        if self.context_size is None:
            size = images_at_once(side or self.preprocessing.pixels, self.device)
            return list(torch.arange(count).split(size))
        # Folders and splits are sorted by class, and a context of classmates would give it away.
        return list(torch.randperm(count, generator=stream("context")).split(self.context_size))

    @torch.no_grad()
    def outputs(self, split: Split, change: OfImages | None = None) -> Tensor:
        """The network's, for each image of a split that has some, after `change` if given."""
        batches = self.batches(len(split), split.array.shape[-1])
        outputs = []
        for positions in batches:
            images = split[positions].images(self.device)
            outputs.append(self.logits(change(images) if change else images))
        return torch.cat(outputs)[torch.cat(batches).argsort()]

    def labels(self, split: Split, change: OfImages | None = None) -> Tensor:
        """The position in `classes` of each image's answer."""
        return self.outputs(split, change).argmax(dim=1) if len(split) else split.labels

    def class_positions(self, data: Benchmark) -> Tensor:
        """Where each class of `data` is among ours, if we can read the data."""
        labelled = data.classes if data.is_labelled else ()
        unknown = [name for name in labelled if name not in self.classes]
        if unknown:
            raise InputError(
                f"{self.name} knows the classes {', '.join(self.classes)}, but the data also has "
                f"{', '.join(unknown)}. Rename them with class_map when you load it."
            )
        channels = self.preprocessing.channels
        if data.channels != channels:
            raise InputError(f"{self.name} reads {channels} channels, not {data.channels}.")
        return torch.tensor([self.classes.index(name) for name in labelled])


class Predicting(nn.Module):
    """An algorithm's own `predict` as a module, so that an export answers as it does."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm

    def forward(self, images: Tensor) -> Tensor:
        return self.algorithm.predict(images)


def predictor_of(algorithm: Algorithm, name: str = "", white: White = None) -> Predictor:
    task = algorithm.task
    how = Preprocessing(algorithm.spec.pixels, task.channels, white)
    overridden = type(algorithm).predict is not Algorithm.predict
    network = Predicting(algorithm) if overridden else algorithm.deployed
    return Predictor(name, network, task.classes, how, algorithm.device, algorithm.context_size)


def images_at_once(pixels: int, device: torch.device) -> int:
    return max(32, PIXELS_AT_ONCE * (16 if device.type == "cuda" else 1) // pixels**2)


@torch.no_grad()
def apply_to(function: OfImages, split: Split, device: torch.device, size: int = 0) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    size = size or images_at_once(split.array.shape[-1], device)
    return torch.cat([function(chunk.images(device)) for chunk in split.chunks(size)]).cpu()
