"""Reading the domain and the class of each image from the folders that it lies in."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mbdg_repro.data.files import Found, Parts
from mbdg_repro.data.listing import ONLY_DOMAIN, Listing, tidy
from mbdg_repro.data.splits import SAY_WHICH, Splits, find_splits
from mbdg_repro.errors import InputError, require_choice

LAYOUT = "Arrange them as DOMAIN/CLASS/IMAGE or CLASS/IMAGE, or list them in a CSV manifest."
ROLES = ("domain", "class", "split", "*")
LAST = -1


@dataclass(frozen=True)
class Levels:
    """Which of an image's folders, below `top`, names what."""

    top: Parts
    domain: int | None
    label: int
    pattern: str

    def read(self, parts: Parts) -> tuple[str, str] | None:
        """Its label and its domain, if it lies deep enough."""
        folders = parts[len(self.top) : -1]
        deepest = max(self.domain or 0, 1 if self.label == LAST else self.label)
        if parts[: len(self.top)] != self.top or len(folders) <= deepest:
            return None
        domain = ONLY_DOMAIN if self.domain is None else folders[self.domain]
        return tidy(folders[self.label]), tidy(domain)


def list_folder(
    folder: Path, found: Found, layout: str | None = None, has_domains: bool = False
) -> Listing:
    """By `layout`, such as "domain/*/class", or else by the depths and names of the folders."""
    if not found.images:
        unread = "".join(f" {p}: {why}." for p, why in list(found.passed_over.items())[:1])
        raise InputError(f"{folder} holds no images.{unread} {LAYOUT}")
    splits = Splits(set(), set()) if layout else find_splits(found.images)
    files = {p: splits.without(p) for p in found.images if p[:-1] not in splits.unlabelled}
    levels = _given(layout) if layout else _guessed(folder, list(files.values()), has_domains)
    rows, misplaced = [], dict(found.passed_over)
    for parts in found.images:
        if parts in files and (names := levels.read(files[parts])):
            rows.append(("/".join(parts), *names))
        else:
            misplaced[tidy("/".join(parts))] = "not inside a class folder"
    reading = f"Folders, as {'/'.join([*map(tidy, levels.top), levels.pattern])}/IMAGE."
    if pooled := sorted({tidy(each[-1]) for each in splits.folders - splits.unlabelled}):
        reading += (
            f" The splits {', '.join(pooled)} are pooled, and each run draws its own validation "
            "images. If they are domains, say so with --layout domain/class."
        )
    table = pd.DataFrame(rows, columns=["path", "label", "domain"], dtype=object)
    return Listing(folder, folder, table, misplaced, reading, len(pooled) > 1)


def _given(layout: str) -> Levels:
    roles = layout.lower().strip("/").removesuffix("/image").split("/")
    for role in roles:
        require_choice("level of a layout", role, ROLES)
    if roles.count("class") != 1 or roles.count("domain") > 1:
        raise InputError(f"The layout {layout} must have one class, and at most one domain.")
    domain = roles.index("domain") if "domain" in roles else None
    return Levels((), domain, roles.index("class"), "/".join(roles).upper())


def _guessed(folder: Path, files: list[Parts], has_domains: bool) -> Levels:
    top, depth = _top_and_depth(files, has_domains)
    inner = [parts[len(top) : -1] for parts in files if parts[: len(top)] == top]
    if depth == 1:
        raise InputError(f"The images in {folder} are not in two or more class folders. {LAYOUT}")
    deep = sorted({each for each in inner if len(each) > 1})
    example = "/".join([*top, *max(deep, key=len, default=())])
    if depth == 2:
        if _lines_up(deep, 1):
            flat = min(each[0] for each in inner if len(each) == 1)
            raise InputError(
                f"{folder} can be read in two ways: {example} looks like DOMAIN/CLASS, but {flat} "
                "holds its images directly. Give --layout domain/class or --layout class."
            )
        return Levels(top, None, 0, "CLASS")
    between = range(1, min(map(len, deep)) - 1)
    places = [1] if depth == 3 and _lines_up(deep, 1) else [*between, LAST]
    if len({len(each) for each in deep}) > 1 and 1 not in places:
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
    direct = fitting == [1] or all(len(each) == 2 for each in deep)
    return Levels(top, 0, fitting[0], "DOMAIN/CLASS" if direct else "DOMAIN/…/CLASS")


def _lines_up(folders: Sequence[Parts], place: int) -> bool:
    """Whether most names at that level are shared by domains, and each domain has such a one."""
    domains: dict[str, set[str]] = defaultdict(set)
    for each in folders:
        domains[tidy(each[place])].add(each[0])
    shared = [own for own in domains.values() if len(own) > 1]
    everywhere = set().union(*shared) == {each[0] for each in folders}
    return len(shared) >= max(2, len(domains) / 2) and everywhere


def _numbered(folders: Sequence[Parts], place: int) -> bool:
    """As batches, sessions and years are."""
    return all(re.search(r"\d", each[place]) for each in folders)


def _top_and_depth(files: list[Parts], has_domains: bool) -> tuple[Parts, int]:
    """The extra folders on top, and the number of levels below them, the file's included."""
    ((depth, _),) = Counter(map(len, files)).most_common(1)
    usual = [parts for parts in files if len(parts) >= depth]
    extra, least = 0, 3 if has_domains else 1
    while depth - extra > least and len({parts[extra] for parts in usual}) == 1:
        extra += 1
    top = usual[0][:extra]
    # Nested folders in one large class or domain must not make its neighbours look misplaced.
    beside = [p for p in files if extra and len(p) > extra + 1 and p[:extra] != top]
    return ((), min(map(len, beside))) if beside else (top, depth - extra)
