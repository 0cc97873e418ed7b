"""A domain's brightness, colour, sharpness and size, which a person can check by eye."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mbdg_repro.experiments.datasets.decoding import White, read_image, to_square, truncated_images

SIDE = 96
MEASURES = {
    "brightness": "the mean of red, green and blue, from 0 to 100",
    "contrast": "the standard deviation of brightness",
    "warmth": "the mean of red less blue",
    "greenness": "the mean of green less the other two",
    "sharpness": f"at {SIDE} pixels, the step between neighbours, in percent of the contrast",
    "size": "the side of a square with as many pixels as the file has",
}
Statistics = dict[str, tuple[float, ...]]
"""For each measure: its lower quartile, its median and its upper quartile over the images."""


@truncated_images(allowed=True)
def statistics_of(files: Iterable[Path], white: White) -> Statistics:
    quartiles = np.quantile([_measure(file, white) for file in files], [0.25, 0.5, 0.75], axis=0)
    return dict(zip(MEASURES, map(tuple, quartiles.T.tolist()), strict=True))


def _measure(file: Path, white: White) -> list[float]:
    decoded = read_image(file, white)
    red, green, blue = to_square(decoded.image, SIDE) * (100 / 255)
    grey = (red + green + blue) / 3
    steps = np.abs(np.diff(grey, axis=0)).mean() + np.abs(np.diff(grey, axis=1)).mean()
    return [
        grey.mean(),
        grey.std(),
        (red - blue).mean(),
        (green - (red + blue) / 2).mean(),
        100 * (steps / 2) / max(grey.std(), 0.1),
        math.sqrt(decoded.pixels),
    ]
