"""The table of images. Every layout gives one, and nothing after it knows the layout."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd

from mbdg_repro.core.errors import InputError

COLUMNS = ["path", "label", "domain", "split", "group"]
TRAIN, VALIDATION, TEST = "train", "validation", "test"
MOST_DOMAINS = 1000
ONLY_DOMAIN = "all"
"""The domain of images that were given none."""
ABOUT_IT = r"([\W\d_]|images|imgs|photos|pictures|files|data|set|new|raw|extra|train|test|zz)*"
"""What may stand around a word such as unlabelled: marks, numbers, and words for any images."""
UNLABELLED = re.compile(
    rf"{ABOUT_IT}((un|non|not|no)[-_ ]?(label+(ed|s)?|annotated|classified|sorted|categori[sz]ed)"
    rf"|to[-_ ]?(be[-_ ]?)?(label+(ed)?|sort(ed)?)){ABOUT_IT}",
    re.IGNORECASE,
)
"""The name of a folder, or a label, which says that there is no label."""


@dataclass(frozen=True)
class ImageTable:
    source: Path
    """The folder or manifest that was read."""
    root: Path
    """What relative paths start from."""
    rows: pd.DataFrame
    """`COLUMNS`, as text. The split and the group are "" where none was given."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Files that are no labelled image in a format that is read, each with the reason."""
    reading: str = ""
    """How the layout was understood, in a sentence or two."""
    groups_from: str | None = None
    """The column, or the level of folders, that names the groups."""

    def __post_init__(self) -> None:
        if self.rows.empty:
            raise InputError(f"{self.source} holds no labelled images.")
        domains = self.rows["domain"].unique()
        if len(domains) > MOST_DOMAINS:
            raise InputError(
                f"{self.source} has {len(domains):,} domains, and the limit is {MOST_DOMAINS:,}. "
                "Group them, or leave the domains out: MBDG and DDG need none."
            )
        alike = spelt_alike(domains)
        if alike:
            raise InputError(
                f"{self.source} has the domains {alike}. Holding out one would leave the other in "
                "training. Spell them the same, or clearly apart."
            )

    def with_columns(self, **columns: object) -> Self:
        return replace(self, rows=self.rows.assign(**columns))


def as_rows(rows: Iterable[tuple[str, ...]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS, dtype=object)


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


def plain_spelling(name: str) -> str:
    """Without case, letter width, a final full stop, or separators beside a letter."""
    plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
    plain = re.sub(r"(?<=[^\W\d_])[-_ ]+(?=[^\W_])|(?<=\d)[-_ ]+(?=[^\W\d_])", "", plain)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", plain)  # As a spreadsheet writes a whole number.


def spelt_alike(names: Iterable[str], plain: Callable[[str], str] = plain_spelling) -> str | None:
    """Two of `names` that have one plain spelling, for a message."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(plain(name), name)
        if first != name:
            return f"{first!r} and {name!r}"
    return None
