"""Finding image files, and the table of their paths, classes, domains, splits and groups."""

import mimetypes
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd
from PIL import Image

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.decoding import SUFFIXES, open_image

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
CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
METADATA = ("metadata.csv", "metadata.jsonl", "_classes.csv")
UNREAD = frozenset(
    f".{suffix}"
    for kind in (
        "dcm dicom nii nrrd mha svs ndpi czi nd2 lif",
        "raw dng cr2 cr3 nef arw orf raf rw2",
        "svg exr hdr jxl jxr pam npy",
    )
    for suffix in kind.split()
)
"""Medical, microscope, camera and other formats that Pillow does not know."""
TYPES = mimetypes.MimeTypes().types_map[True]
"""Python's own table, which is the same on every machine."""

Parts = tuple[str, ...]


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
    """A name without case, letter width, a final full stop, or separators beside a letter."""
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


@dataclass
class Found:
    images: list[Parts] = field(default_factory=list)
    metadata: list[Parts] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """By path: the reason."""


def find_files(folder: Path) -> Found:
    """The files below a folder, in order. Links are followed, but not in circles."""
    found = Found()
    _walk(folder, (), (), found)
    return found


def _walk(folder: Path, above: Parts, visited: Parts, found: Found) -> None:
    real = os.path.realpath(folder)
    if real in visited:
        return
    try:
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        path = folder / entry.name
        parts = (*above, entry.name)
        if os.path.isdir(entry):  # noqa: PTH112  (entry.is_dir raises on a link to itself)
            _walk(path, parts, (*visited, real), found)
        elif path.suffix.lower() in SUFFIXES:
            found.images.append(parts)
        else:
            reason = _reason_to_report(path)
            if reason:
                found.passed_over[tidy("/".join(parts))] = reason
            elif entry.name in METADATA:
                found.metadata.append(parts)


def _reason_to_report(path: Path) -> str | None:
    suffix = path.suffix.lower()
    kind = TYPES.get(suffix, "")
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a link to itself)
        if kind and not suffix[1:].isdecimal() and len(suffix) > 2:
            return "a link that leads nowhere"
        raise InputError(f"The link {path} leads nowhere. Repair it or remove it.")
    known = suffix in Image.registered_extensions() and not kind.startswith(("app", "video"))
    if suffix in UNREAD or kind.startswith("image/") or known or path.name.endswith(".nii.gz"):
        return f"{suffix} is not a format that can be read: convert it to PNG"
    if kind.startswith("text/") or not path.is_file():
        return None
    try:
        with open_image(path):
            pass
    except Exception:  # Pillow rejects other files with many kinds of exception.
        return None
    return "an image without an image's suffix: rename it"
