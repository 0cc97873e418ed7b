"""The named datasets without their images: enough to plan runs, and to say what they will cost."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Split
from mbdg_repro.experiments.datasets.catalog import BLOOD_CELLS, OFFICIAL_COUNTS
from mbdg_repro.experiments.datasets.digits import PARTS, ColoredMNIST, DigitBenchmark, RotatedMNIST
from mbdg_repro.experiments.datasets.wilds import HOSPITALS, TEST
from mbdg_repro.experiments.spec import OOD_VALIDATION, VALIDATION_SHARE

PATCHES = dict(zip(HOSPITALS, (59_436, 34_904, 85_054, 129_838, 146_722), strict=True))
WILDS_ROLES = {HOSPITALS[1]: OOD_VALIDATION, HOSPITALS[2]: TEST}
YEARS = {str(year): 8_031 for year in range(2002, 2013)}
"""FMoW's images before 2013, as if each year had as many."""
FINGERPRINTS = {
    "colored-mnist": "c2069063c1105f2b",
    "rotated-mnist": "c2069063c1105f2b",
    "pacs": "165af8fa85e93a2b",
    BLOOD_CELLS: "7b13f5169780290f",
}
"""Of the copies behind the project's records, so that a plan without the images finds those."""
CELLS = {"barcelona": 600, "bccd": 339, "cellavision": 97, "tecom": 299}


@dataclass(eq=False)
class Outline(Benchmark):
    name: str
    families: tuple[str, ...]
    counts: Mapping[str, int]
    """Images of each domain."""
    class_count: int
    channels: int = 3

    def __post_init__(self) -> None:
        self.fingerprint = FINGERPRINTS.get(self.name, "outline")
        self.domains = tuple(self.counts)
        self.classes = tuple(map(str, range(self.class_count)))
        self.official_held_out = (TEST,) if TEST in self.counts else ()

    def domain(self, name: str, trial: int, pixels: int, share: float = VALIDATION_SHARE) -> Domain:
        blank = np.zeros((1, self.channels, pixels, pixels), np.uint8)
        zeros = torch.zeros(self.counts[name], dtype=torch.int64)
        images = Split(blank, zeros, zeros, pixels)
        cut = int({OOD_VALIDATION: 1, TEST: 0}.get(name, share) * len(images))
        return Domain(name, train=images[cut:], validation=images[:cut])


def _of_digits(name: str, kind: type[DigitBenchmark]) -> Outline:
    counts = dict.fromkeys(kind.domains, sum(PARTS.values()) // len(kind.domains))
    return Outline(name, kind.families, counts, len(kind.classes), kind.channels)


OUTLINES = {
    outline.name: outline
    for outline in [
        _of_digits("colored-mnist", ColoredMNIST),
        _of_digits("rotated-mnist", RotatedMNIST),
        Outline("pacs", ("images", "pacs"), OFFICIAL_COUNTS["pacs"], 7),
        Outline("vlcs", ("images", "vlcs"), OFFICIAL_COUNTS["vlcs"], 5),
        Outline("camelyon17", ("images", "camelyon17"), PATCHES, 2),
        Outline(
            "camelyon17-wilds",
            ("images", "wilds", "camelyon17-wilds"),
            {WILDS_ROLES.get(name, name): count for name, count in PATCHES.items()},
            class_count=2,
        ),
        Outline(
            "fmow-wilds",
            ("images", "wilds", "fmow-wilds"),
            YEARS | {OOD_VALIDATION: 19_915, TEST: 22_108},
            class_count=62,
        ),
        Outline(BLOOD_CELLS, ("images",), CELLS, 4),
    ]
}
