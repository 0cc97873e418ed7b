"""Telling folders such as train and test from domains and classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mbdg_repro.data.files import Parts
from mbdg_repro.errors import InputError

NEVER_A_CLASS = "test|testing|val|validation|unlabell?ed"
SPLIT = re.compile(
    rf"(.*[-_. ])?(train|training|valid|crossval|dev|eval|pred|{NEVER_A_CLASS})"
    r"(?:ing)?(?:[-_. ]?(?:set|data|images|split))?((?:[-_. ]|\d).*)?",
    re.IGNORECASE,
)
SAY_WHICH = "Say what each level of folders is, as in --layout domain/split/class."


@dataclass(frozen=True)
class Splits:
    folders: set[Parts]
    unlabelled: set[Parts]
    """Those that hold their images directly, beside folders that have classes."""

    def without(self, parts: Parts) -> Parts:
        if not self.folders:
            return parts
        return tuple(name for n, name in enumerate(parts, 1) if parts[:n] not in self.folders)


def find_splits(files: Sequence[Parts]) -> Splits:
    """By their names, and by their neighbours': a train among buses and cars is a class."""
    children: dict[Parts, set[str]] = defaultdict(set)
    for folder in {parts[:-1] for parts in files}:
        for level, name in enumerate(folder):
            children[folder[:level]].add(name)
    folders, unlabelled = set(), set()
    for parent, names in sorted(children.items()):
        nested = {name for name in names if (*parent, name) in children}
        own = _splits_among(names, nested, "/".join(parent) or "The folder")
        folders |= {(*parent, name) for name in own}
        unlabelled |= {(*parent, name) for name in own - nested if nested}
    return Splits(folders, unlabelled)


def _splits_among(names: set[str], nested: Collection[str], where: str) -> set[str]:
    """`nested` are those with folders of their own."""
    kinds: dict[tuple[str | None, ...], dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        if match := SPLIT.fullmatch(name):
            rest = (match[3] or "").strip("-_. ")
            kinds[match[1], "" if rest.isdecimal() else rest][name] = match[2].lower()
    for (before, after), own in kinds.items():
        several, plain = len(set(own.values())) > 1, not (before or after)
        if len(own) == len(names) and (several or (plain and len(own) == 1 and nested)):
            return set(own)
        if several and set(own) & set(nested):
            raise InputError(
                f"{where} holds {', '.join(own)}, which look like splits, beside "
                f"{', '.join(sorted(names - set(own))[:5])}, which may be domains or more copies. "
                f"Move one kind away. Or: {SAY_WHICH}"
            )
    flat = {name for name in names if re.fullmatch(NEVER_A_CLASS, name, re.I)} - set(nested)
    if flat and len(nested) < len(names - flat):
        raise InputError(
            f"{where} holds {', '.join(sorted(flat))}, which may be a class or unlabelled images. "
            "Move it away, or confirm the class with --layout class or --layout domain/class."
        )
    return flat if nested else set()
