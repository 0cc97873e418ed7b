"""Reading the domain and the class of each image from the folders that it lies in.

Extra folders on top are passed through. In deeper trees, the class is the level whose names the
domains share. If two levels do, a numbered one such as batch2 gives way to a later, unnumbered one.
Links are followed, and hidden files and __MACOSX are ignored.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mbdg_repro.applied.images.layouts.folder_names import (
    IMAGE_FOLDER,
    SAY_WHICH,
    SPLITS,
    find_masks,
    find_splits,
    is_only_a_split,
    split_named,
    strictest,
)
from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.datasets.table import (
    ONLY_DOMAIN,
    UNLABELLED,
    Found,
    ImageTable,
    Parts,
    as_rows,
    tidy,
)

LAYOUT = "Arrange them as DOMAIN/CLASS/IMAGE or CLASS/IMAGE, or list them in a CSV manifest."
ROLES = ("domain", "class", "split", "group", "*")
GROUP_FOLDER = re.compile(
    r"(patient|subject|participant|case|slide|lesion)[-_ ]*([a-z]{0,5}[-_]?\d.*)", re.IGNORECASE
)
LAST = -1
Cells = tuple[str, str, str, str]
"""An image's label, domain, split and group."""


@dataclass(frozen=True)
class Levels:
    """Which of an image's folders, below `top`, names what."""

    top: Parts
    domain: int | None
    label: int
    pattern: str

    def read(self, folders: Parts) -> tuple[str, str] | None:
        """The label and the domain of an image in `folders`, if it lies deep enough."""
        below = folders[len(self.top) :]
        deepest = max(self.domain or 0, 1 if self.label == LAST else self.label)
        if folders[: len(self.top)] != self.top or len(below) <= deepest:
            return None
        domain = ONLY_DOMAIN if self.domain is None else below[self.domain]
        return tidy(below[self.label]), tidy(domain)


def list_folder(
    folder: Path, found: Found, layout: str | None = None, has_domains: bool = False
) -> ImageTable:
    """The table of a folder's images, by `layout` or else by the folders' depths and names."""
    if not found.images:
        unread = "".join(f" {p}: {why}." for p, why in list(found.passed_over.items())[:1])
        raise InputError(f"{folder} holds no images.{unread} {LAYOUT}")
    reasons = _not_of_a_class(folder, found.images)
    files = [parts for parts in found.images if parts not in reasons]
    if not files:
        raise InputError(f"{folder} holds no labelled images. {LAYOUT}")
    if layout:
        pattern, cells = _read_as_given(files, layout)
    else:
        pattern, cells = _read_by_guessing(folder, files, has_domains)

    rows = []
    left_out = dict(found.passed_over)
    for parts in found.images:
        names = None if parts in reasons else cells.get(parts[:-1])
        if names is None:
            left_out[tidy("/".join(parts))] = reasons.get(parts, "not inside a class folder")
        else:
            rows.append(("/".join(parts), *names))
    group = next((row[-1] for row in rows if row[-1]), None)
    groups_from = group and f"folders such as {group}"
    reading = f"Folders, as {pattern}/IMAGE."
    return ImageTable(folder, folder, as_rows(rows), left_out, reading, groups_from)


def _not_of_a_class(folder: Path, files: Sequence[Parts]) -> dict[Parts, str]:
    """The files that belong to no class, each with the reason."""
    reasons = dict.fromkeys(find_masks(folder, files), "a mask, and no image of a class")
    folders = {parts[:-1] for parts in files}
    unlabelled = {names for names in folders if any(map(UNLABELLED.fullmatch, names))}
    return reasons | {parts: "it has no label" for parts in files if parts[:-1] in unlabelled}


def _group_among(folders: Sequence[str]) -> str:
    return next((tidy(name) for name in folders if GROUP_FOLDER.fullmatch(name)), "")


def _read_as_given(files: Sequence[Parts], layout: str) -> tuple[str, dict[Parts, Cells | None]]:
    """The layout's pattern, and the cells of the images in each folder."""
    roles = layout.lower().strip("/").removesuffix("/image").split("/")
    for role in roles:
        require_choice("level of a layout", role, ROLES)
    if roles.count("class") != 1 or any(roles.count(role) > 1 for role in ROLES[:-1]):
        raise InputError(f"The layout {layout} must have one class, and no other role twice.")
    cells = {folders: _by_roles(folders, roles) for folders in {parts[:-1] for parts in files}}
    labels = sorted({names[0] for names in cells.values() if names})
    splits = [name for name in labels if is_only_a_split(name)]
    if len(set(map(split_named, splits))) > 1:
        raise InputError(f"The layout {layout} makes classes of {', '.join(splits)}. {SAY_WHICH}")
    return "/".join(roles).upper(), cells


def _by_roles(folders: Parts, roles: Sequence[str]) -> Cells | None:
    """A folder that the layout gives no role may still name a split or a group."""
    named = {role: name for role, name in zip(roles, folders, strict=False) if role != "*"}
    if "class" not in named or ("domain" in roles and "domain" not in named):
        return None
    others = [name for level, name in enumerate(folders) if roles[level:][:1] in ([], ["*"])]
    splits = [split_named(name) for name in others if is_only_a_split(name)]
    if "split" in named:
        if not split_named(named["split"]):
            raise InputError(
                f"The folder {named['split']} is no split. Call it one of {', '.join(SPLITS)}, "
                "or write * for that level of the layout."
            )
        splits.append(split_named(named["split"]))
    group = tidy(named.get("group", "")) or _group_among(others)
    return tidy(named["class"]), tidy(named.get("domain", ONLY_DOMAIN)), strictest(splits), group


def _read_by_guessing(
    folder: Path, files: Sequence[Parts], has_domains: bool
) -> tuple[str, dict[Parts, Cells | None]]:
    splits = find_splits(files)
    labelled = [parts for parts in files if parts[:-1] not in splits.unlabelled]
    bare = {parts[:-1]: splits.without(parts[:-1]) for parts in labelled}
    bare = _without_wrappers(_without_groups(bare))
    levels = _guessed(folder, [(*bare[parts[:-1]], parts[-1]) for parts in labelled], has_domains)
    cells: dict[Parts, Cells | None] = {}
    for folders, names in bare.items():
        place = levels.read(names)
        if place is not None:
            others = [name for name in folders if tidy(name) not in place]
            cells[folders] = (*place, splits.of(folders), _group_among(others))
    return "/".join([*map(tidy, levels.top), levels.pattern]), cells


def _without_groups(folders: dict[Parts, Parts]) -> dict[Parts, Parts]:
    """Below the top level, a folder such as patient_7 is neither a domain nor a class."""
    return {
        key: (*names[:1], *(name for name in names[1:] if not GROUP_FOLDER.fullmatch(name)))
        for key, names in folders.items()
    }


def _without_wrappers(folders: dict[Parts, Parts]) -> dict[Parts, Parts]:
    """In CLASS/images/IMAGE, the folder called images says nothing."""
    inside: dict[Parts, set[str]] = defaultdict(set)
    for names in folders.values():
        inside[names[:-1]].update(names[-1:])
    wrappers = {
        (*parent, name)
        for parent, names in inside.items()
        for name in names
        if len(names) == 1 and IMAGE_FOLDER.fullmatch(name)
    }
    return {key: names[:-1] if names in wrappers else names for key, names in folders.items()}


def _guessed(folder: Path, files: list[Parts], has_domains: bool) -> Levels:
    top, depth = _top_and_depth(files, has_domains)
    inner = [parts[len(top) : -1] for parts in files if parts[: len(top)] == top]
    if depth == 1 and not top:
        raise InputError(f"The images in {folder} are not in class folders. {LAYOUT}")
    if depth == 1:  # A test set may have one class.
        return Levels(top[:-1], None, 0, "CLASS")
    deep = sorted({names for names in inner if len(names) > 1})
    example = "/".join([*top, *max(deep, key=len, default=())])
    if depth == 2:
        if _lines_up(deep, 1):
            flat = min(names[0] for names in inner if len(names) == 1)
            raise InputError(
                f"{folder} can be read in two ways: {example} looks like DOMAIN/CLASS, but {flat} "
                "holds its images directly. Give --layout domain/class or --layout class."
            )
        return Levels(top, None, 0, "CLASS")
    between = range(1, min(map(len, deep)) - 1)
    places = [1] if depth == 3 and _lines_up(deep, 1) else [*between, LAST]
    if len({len(names) for names in deep}) > 1 and 1 not in places:
        places.insert(0, 1)
    fitting = [place for place in places if _lines_up(deep, place)]
    if fitting[1:] and fitting[-1] == LAST and not _numbered(deep, LAST):
        fitting = [place for place in fitting if not _numbered(deep, place)]
    if depth == 3 and not fitting:
        fitting = [1]  # The names of the classes are compared later, with a message of their own.
    if len(fitting) != 1:
        why = "more than one level has" if fitting else "no level has"
        raise InputError(
            f"The images in {folder} lie too deep to tell domain from class, as in {example}: "
            f"{why} the same names in all the folders on top. {SAY_WHICH}"
        )
    direct = fitting == [1] or all(len(names) == 2 for names in deep)
    return Levels(top, 0, fitting[0], "DOMAIN/CLASS" if direct else "DOMAIN/…/CLASS")


def _lines_up(folders: Sequence[Parts], place: int) -> bool:
    """Whether most names at that level are shared by domains, and each domain has such a one."""
    domains: dict[str, set[str]] = defaultdict(set)
    for names in folders:
        domains[tidy(names[place])].add(names[0])
    shared = [found_in for found_in in domains.values() if len(found_in) > 1]
    everywhere = set().union(*shared) == {names[0] for names in folders}
    return len(shared) >= max(2, len(domains) / 2) and everywhere


def _numbered(folders: Sequence[Parts], place: int) -> bool:
    """Whether the names are numbered, as batches, sessions and years are."""
    return all(re.search(r"\d", names[place]) for names in folders)


def _top_and_depth(files: list[Parts], has_domains: bool) -> tuple[Parts, int]:
    """The extra folders on top, and the number of levels below them, the file's included."""
    ((depth, _),) = Counter(map(len, files)).most_common(1)
    usual = [parts for parts in files if len(parts) >= depth]
    extra = 0
    least = 3 if has_domains else 1
    while depth - extra > least and len({parts[extra] for parts in usual}) == 1:
        extra += 1
    top = usual[0][:extra]
    # Nested folders in one large class or domain must not make its neighbours look misplaced.
    beside = [p for p in files if extra and len(p) > extra + 1 and p[:extra] != top]
    return ((), min(map(len, beside))) if beside else (top, depth - extra)
