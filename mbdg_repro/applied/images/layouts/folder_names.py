"""Folders and files whose names say that they are a split or a mask, and no class.

A folder with such a name counts as masks if an `images` folder is beside it, or if its files have
few shades. 7_mask.png beside 7.png is one too.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.decoding import UnreadableImageError, read_image
from mbdg_repro.experiments.datasets.table import TEST, TRAIN, VALIDATION, Parts

NEVER_A_CLASS = re.compile(
    r"(test(ing)?|val(idation)?|pred(ict(ion)?)?)([-_ ]?(set|data|images|imgs))?", re.IGNORECASE
)
SPLITS = {
    **dict.fromkeys(["train", "training", "trainval"], TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "crossval", "dev"], VALIDATION),
    **dict.fromkeys(
        ["test", "testing", "eval", "evaluation", "pred", "predict", "prediction", "holdout"], TEST
    ),
}
SPLIT = re.compile(
    rf"(.*[-_. ]|public|private)?({'|'.join(SPLITS)})"
    r"(?:ing)?(?:[-_. ]?(?:set|data|images|imgs|split))?((?:[-_. ]|\d).*)?",
    re.IGNORECASE,
)
"""What comes before a split's word, the word, and what comes after it."""
SAY_WHICH = "Say what each level of folders is, as in --layout domain/split/class."
MASK = r"masks?|segmentations?|segs?|gt|ground[-_ ]?truths?|annotations?|anns?|labels?|trimaps?"
MASK_FOLDER = re.compile(rf"(.*[-_ ])?({MASK})([-_ ].*|class|object)?", re.IGNORECASE)
MASK_FILE = re.compile(rf"(.+?)[-_ .]({MASK})([-_ ]?\d+)?", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
LOOSE = ""
"""In place of a subfolder's name, for the files that lie in the folder itself."""
FILES_LOOKED_AT = 3
FEW_SHADES, MOST_OF_A_MASK = 8, 0.85
"""In a mask, so few shades cover so much of the image: any, or in a JPEG the outermost."""


@cache
def split_named(name: str) -> str:
    """The split that a name such as Training_Set or val2017 stands for, or ""."""
    match = SPLIT.fullmatch(name)
    return SPLITS[match[2].lower()] if match else ""


def is_only_a_split(name: str) -> bool:
    """Whether a name says nothing but a split, as test_2 does and test tube does not."""
    match = SPLIT.fullmatch(name)
    return match is not None and not (match[3] or "").strip("-_. 0123456789")


def strictest(splits: Iterable[str]) -> str:
    """Of the splits that an image's folders name: the one that lets training see least of it."""
    return max(splits, key=["", TRAIN, VALIDATION, TEST].index, default="")


@dataclass(frozen=True)
class Splits:
    folders: set[Parts]
    unlabelled: set[Parts]
    """Those that hold their images directly, beside folders that have classes."""

    @property
    def are_several(self) -> bool:
        return len({split_named(folder[-1]) for folder in self.folders}) > 1

    def without(self, parts: Parts) -> Parts:
        if not self.folders:
            return parts
        return tuple(name for n, name in enumerate(parts, 1) if parts[:n] not in self.folders)

    def of(self, parts: Parts) -> str:
        if not self.folders:
            return ""
        names = (name for n, name in enumerate(parts, 1) if parts[:n] in self.folders)
        return strictest(map(split_named, names))


def find_splits(files: Sequence[Parts], strict: bool = True) -> Splits:
    """The folders that are splits. A folder called train among buses and cars is a class.

    Where folders name the classes, a doubt is an error. Without `strict`, something else does.
    """
    children: dict[Parts, set[str]] = defaultdict(set)
    for folder in {parts[:-1] for parts in files}:
        for level, name in enumerate(folder):
            children[folder[:level]].add(name)
    folders = set()
    unlabelled = set()
    for parent, names in sorted(children.items()):
        nested = {name for name in names if (*parent, name) in children}
        try:
            splits = _splits_among(names, nested, "/".join(parent) or "The folder")
        except InputError:
            if strict:
                raise
            splits = set(filter(is_only_a_split, names))
        folders |= {(*parent, name) for name in splits}
        unlabelled |= {(*parent, name) for name in splits - nested if nested}
    return Splits(folders, unlabelled)


def _splits_among(names: set[str], nested: Collection[str], where: str) -> set[str]:
    """`nested` are those with folders of their own."""
    kinds: dict[tuple[str | None, ...], dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        match = SPLIT.fullmatch(name)
        if match:
            rest = (match[3] or "").strip("-_. ")
            kinds[match[1], "" if rest.isdecimal() else rest][name] = match[2].lower()
    for (before, after), words in kinds.items():
        several = len(set(words.values())) > 1
        plain = not (before or after)
        if len(words) == len(names) and (several or (plain and len(words) == 1 and nested)):
            return set(words)
        if several and set(words) & set(nested):
            raise InputError(
                f"{where} holds {', '.join(words)}, which look like splits, beside "
                f"{', '.join(sorted(names - set(words))[:5])}, which may be domains or more "
                f"copies. Move one kind away. Or: {SAY_WHICH}"
            )
    flat = {name for name in names if NEVER_A_CLASS.fullmatch(name)} - set(nested)
    if flat and len(nested) < len(names - flat):
        raise InputError(
            f"{where} holds {', '.join(sorted(flat))}, which may be a class or unlabelled images. "
            "Move it away, or confirm the class with --layout class or --layout domain/class."
        )
    return flat if nested else set()


def find_masks(root: Path, files: Sequence[Parts]) -> set[Parts]:
    return _in_folders_of_masks(root, files) | _named_after_their_images(files)


def _named_after_their_images(files: Sequence[Parts]) -> set[Parts]:
    """The masks that are named after an image, as 7_mask.png is beside 7.png."""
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
