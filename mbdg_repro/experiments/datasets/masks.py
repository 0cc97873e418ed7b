"""Telling segmentation masks from the images that they lie beside.

A folder with such a name counts as masks if an `images` folder is beside it, or if its files have
few shades. 7_mask.png beside 7.png is one too.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mbdg_repro.experiments.datasets.decoding import UnreadableImageError, read_image
from mbdg_repro.experiments.datasets.files import Parts

MASK = r"masks?|segmentations?|segs?|gt|ground[-_ ]?truths?|annotations?|anns?|labels?|trimaps?"
MASK_FOLDER = re.compile(rf"(.*[-_ ])?({MASK})([-_ ].*|class|object)?", re.IGNORECASE)
MASK_FILE = re.compile(rf"(.+?)[-_ .]({MASK})([-_ ]?\d+)?", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
LOOSE = ""
"""In place of a subfolder's name, for the files that lie in the folder itself."""
FILES_LOOKED_AT = 3
FEW_SHADES, MOST_OF_A_MASK = 8, 0.85
"""In a mask, so few shades cover so much of the image: any, or in a JPEG the outermost."""


def find_masks(root: Path, files: Sequence[Parts]) -> set[Parts]:
    return _in_folders_of_masks(root, files) | _named_after_their_images(files)


def _named_after_their_images(files: Sequence[Parts]) -> set[Parts]:
    """As 7_mask.png is, beside 7.png."""
    stems = {parts: parts[-1].rpartition(".")[0] for parts in files}
    present = {(parts[:-1], stem) for parts, stem in stems.items()}
    masks = set()
    for parts, stem in stems.items():
        match = MASK_FILE.fullmatch(stem)
        if match and (parts[:-1], match[1]) in present:
            masks.add(parts)
    return masks


def _in_folders_of_masks(root: Path, files: Sequence[Parts]) -> set[Parts]:
    """A name alone does not decide: photographs of faces may have the classes mask and no_mask."""
    inside: dict[Parts, dict[str, list[Parts]]] = defaultdict(lambda: defaultdict(list))
    for parts in files:
        for level, name in enumerate(parts[:-1]):
            inside[parts[:level]][name].append(parts)
        inside[parts[:-1]][LOOSE].append(parts)
    masks: set[Parts] = set()
    for folders in inside.values():
        named = [name for name in folders if MASK_FOLDER.fullmatch(name)]
        others = [name for name in folders if name not in named]
        if not named or not others:
            continue
        if not any(map(IMAGE_FOLDER.fullmatch, others)):
            if _look_like_masks(root, folders[others[0]]):
                continue
            named = [name for name in named if _look_like_masks(root, folders[name])]
        masks.update(parts for name in named for parts in folders[name])
    return masks


def _look_like_masks(root: Path, files: Sequence[Parts]) -> bool:
    for parts in files[:FILES_LOOKED_AT]:
        try:
            image = read_image(root.joinpath(*parts), white="own").image
        except UnreadableImageError:
            return False
        counts = np.array(image.convert("L").histogram())
        commonest = np.sort(counts)[-FEW_SHADES:].sum()
        extremes = counts[:FEW_SHADES].sum() + counts[-FEW_SHADES:].sum()
        if max(commonest, extremes) < MOST_OF_A_MASK * counts.sum():
            return False
    return True
