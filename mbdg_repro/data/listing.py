"""A list of image files with their labels and domains, before any image is read."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from mbdg_repro.errors import InputError, require_choice

MOST_DOMAINS = 1000
ONLY_DOMAIN = "all"
"""The domain of images that were given none."""
MAPPING = (
    "Map a name to its common one with --map-class OLD=NEW, or class_map={'OLD': 'NEW'} in Python. "
    "Map it to itself if it really is a class of its own."
)


@dataclass(frozen=True)
class Listing:
    source: Path
    """The folder or manifest that was read."""
    root: Path
    """What relative paths start from."""
    rows: pd.DataFrame
    """Text columns path, label and domain. An official benchmark may add part and region."""
    misplaced: dict[str, str] = field(default_factory=dict)
    """Images that have no label or a format that is not read, each with the reason."""
    reading: str = ""
    """How the layout was understood, in a sentence or two."""
    pools_splits: bool = False
    """Whether it trains on what the user may have meant to keep for testing."""

    def __post_init__(self) -> None:
        if self.rows.empty:
            raise InputError(f"{self.source} holds no labelled images.")
        if (count := self.rows["domain"].nunique()) > MOST_DOMAINS:
            raise InputError(
                f"{self.source} has {count:,} domains, and the limit is {MOST_DOMAINS:,}. "
                "Group them, or leave the domains out: MBDG and DDG need none."
            )
        if alike := _alike(self.rows["domain"].unique()):
            raise InputError(
                f"{self.source} has the domains {alike}. Holding out one would leave the other in "
                "training. Spell them the same, or clearly apart."
            )


def tidy(name: str) -> str:
    """One spelling for a name. macOS stores é as two characters, and others as one."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text).strip()


def locate(root: Path, path: str) -> Path:
    """A manifest and the disk may spell an accent in different ways. Names on disk are UTF-8."""
    if path.isascii():
        return root / path
    forms = [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    spellings = [root / os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]
    return next(filter(os.path.exists, [root / path, *spellings]), spellings[0])


def correspond(first: pd.Series, second: pd.Series) -> bool:
    """Whether two columns are the same but for their names."""
    return len(set(zip(first, second, strict=True))) == first.nunique() == second.nunique()


def _alike(names: Iterable[str]) -> str | None:
    """Two names that differ only in case, letter width or a final full stop."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if seen.setdefault(plain, name) != name:
            return f"{seen[plain]!r} and {name!r}"
    return None


def match_classes(listing: Listing, class_map: Mapping[str, str]) -> Listing:
    """Rename classes, and refuse names that seem to differ between the domains.

    A key of `class_map` is a class, or DOMAIN/CLASS for that class in one domain.
    """
    rows, renames = listing.rows, {tidy(str(k)): tidy(str(v)) for k, v in class_map.items()}
    if renames:
        qualified = rows["domain"] + "/" + rows["label"]
        for old, new in renames.items():
            if not new:
                raise InputError(f"The class {old!r} is mapped to an empty name.")
            if not (qualified == old).any():
                require_choice("class to map", old, sorted(rows["label"].unique()))
        labels = [
            renames.get(specific, renames.get(label, label))
            for specific, label in zip(qualified, rows["label"], strict=True)
        ]
        rows = rows.assign(label=labels)
    else:
        _require_one_numbering(listing)
    _require_agreement(rows, confirmed=set(renames.values()))
    if alike := _alike(sorted(set(rows["label"].unique()) - set(renames))):
        raise InputError(f"{listing.source} has the classes {alike}. {MAPPING}")
    return replace(listing, rows=rows)


def _require_one_numbering(listing: Listing) -> None:
    """Lists that were made for each domain alone may each number the classes in their own way."""
    rows = listing.rows
    if rows["domain"].nunique() < 2 or not all(map(str.isdecimal, rows["label"].unique())):
        return
    folders = [path.rpartition("/")[0].rpartition("/")[2] for path in rows["path"]]
    pairs = rows.assign(folder=folders)[["domain", "folder", "label"]].drop_duplicates()
    if not all(correspond(own["folder"], own["label"]) for _, own in pairs.groupby("domain")):
        return
    for folder, own in pairs.groupby("folder"):
        if folder and own["label"].nunique() > 1:
            where = ", ".join(f"{row.label} in {row.domain}" for row in own.itertuples())
            raise InputError(
                f"The domains' labels do not line up: the folder {folder} has the label {where}. "
                "Open the folder itself, or rename labels with --map-class DOMAIN/OLD=NEW."
            )


def split_renames(texts: Iterable[str], listing: Listing) -> dict[str, str]:
    """OLD=NEW, where either may hold "=": at the first one that has a class before it."""
    pairs = listing.rows[["domain", "label"]].drop_duplicates()
    known, renames = {*pairs["label"], *(pairs["domain"] + "/" + pairs["label"])}, {}
    for text in texts:
        places = [place for place, character in enumerate(text) if character == "="]
        place = next((place for place in places if tidy(text[:place]) in known), places[0])
        renames[text[:place]] = text[place + 1 :]
    return renames


def _require_agreement(rows: pd.DataFrame, confirmed: set[str]) -> None:
    """Lacking a class is fine. Lacking one while having one that no other has is suspect."""
    names = {domain: set(labels.unique()) for domain, labels in rows.groupby("domain")["label"]}
    spread = Counter(name for own in names.values() for name in own)
    lone = {name for name, domains in spread.items() if domains == 1} - confirmed
    suspects = [domain for domain, own in names.items() if own & lone and len(own) < len(spread)]
    if not suspects:
        return
    shown = list(dict.fromkeys([*suspects, *names]))[:12]
    lines = [f"  {domain}: {', '.join(sorted(names[domain]))}" for domain in sorted(shown)]
    raise InputError(
        "\n".join(
            [
                "The domains disagree on their class names:",
                *lines,
                f"Found in one domain only: {', '.join(sorted(lone))}.",
                MAPPING,
            ]
        )
    )
