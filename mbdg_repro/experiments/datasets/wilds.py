"""Camelyon17 and FMoW, read from the layout of WILDS (Koh et al., 2021).

The official split of Camelyon17 trains on hospitals 0, 3 and 4, validates on 1 and tests on 2.
FMoW's trains on the years before 2013, validates on 2013 to 2015, and also reports its worst
region. Neither takes a held-out domain.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.benchmark import NO_REGION
from mbdg_repro.experiments.datasets.images import ALL, OFFICIAL_TRAIN, PublishedImages
from mbdg_repro.experiments.datasets.table import ImageTable
from mbdg_repro.experiments.spec import OOD_VALIDATION

TEST = "test"
HOSPITALS = ("hospital-0", "hospital-1", "hospital-2", "hospital-3", "hospital-4")
REGIONS = ("Africa", "Americas", "Asia", "Europe", "Oceania")
PATCH = "patches/patient_{0:03d}_node_{1}/patch_patient_{0:03d}_node_{1}_x_{2}_y_{3}.png"
PATCH_COLUMNS = ("patient", "node", "x_coord", "y_coord")


def camelyon17(folder: Path, skip_unreadable: bool = False) -> PublishedImages:
    """DDG's protocol: five hospitals, each split by the trial, any of which can be held out."""
    table = ImageTable(folder, folder, _patches(folder).assign(split=""))
    counts = {HOSPITALS[1]: 34_904, HOSPITALS[2]: 85_054, ALL: 455_954}
    return PublishedImages("camelyon17", table, skip_unreadable, ["camelyon17"], counts, 96)


def camelyon17_wilds(folder: Path, skip_unreadable: bool = False) -> PublishedImages:
    """MBDG's protocol: train on hospitals 0, 3 and 4, validate on 1 and test on 2."""
    rows = _patches(folder)
    rows["domain"] = rows["domain"].replace({HOSPITALS[1]: OOD_VALIDATION, HOSPITALS[2]: TEST})
    counts = {OOD_VALIDATION: 34_904, TEST: 85_054, ALL: 455_954}
    return official_split("camelyon17-wilds", folder, rows, skip_unreadable, counts, 96)


def fmow_wilds(folder: Path, skip_unreadable: bool = False) -> PublishedImages:
    """Train on the years before 2013, each a domain. Validate on 2013–2015, then test."""
    file = folder / "rgb_metadata.csv"
    table = _read(file, ["split", "category", "country_code", "timestamp"])
    table = table[table["split"] != "seq"]
    times = pd.to_datetime(table["timestamp"], format="ISO8601", utc=True, errors="coerce")
    _require_all(times.notna(), table["timestamp"], file, "an ISO 8601 time")
    year = times.dt.year
    split = table["split"]
    domain = np.select(
        [
            (year < 2013) & split.isin(["train", "val"]),
            year.between(2013, 2015) & (split == "val"),
            (year >= 2016) & (split == "test"),
        ],
        [year.astype(str), OOD_VALIDATION, TEST],
        default="",
    )
    countries = _read(folder / "country_code_mapping.csv", ["alpha-3", "region"])
    positions = pd.Index(REGIONS).get_indexer(countries["region"])
    region_of = dict(zip(countries["alpha-3"], positions, strict=True))
    rows = pd.DataFrame(
        {
            # An image is named by its row before any is dropped.
            "path": [f"images/rgb_img_{row}.png" for row in table.index],
            "label": table["category"],
            "domain": domain,
            "split": np.where(split == "train", "train", "validation"),
            "group": "",
            "region": table["country_code"].map(region_of).fillna(NO_REGION).astype(int),
        }
    )
    counts = {OFFICIAL_TRAIN: 76_863, OOD_VALIDATION: 19_915}
    data = official_split(
        "fmow-wilds", folder, rows[rows["domain"] != ""], skip_unreadable, counts, 224
    )
    data.classes = tuple(sorted(table["category"].unique()))
    return data


def official_split(
    name: str, folder: Path, rows: pd.DataFrame, skip: bool, counts: dict[str, int], pixels: int
) -> PublishedImages:
    """`rows` name the domains `OOD_VALIDATION` and `TEST`, and the others' `split`."""
    fixed = rows["domain"].map({OOD_VALIDATION: "validation", TEST: TEST})
    rows = rows.assign(split=fixed.where(fixed.notna(), rows["split"]))
    # The two protocols of one folder list the same files, so they share a cache.
    data = PublishedImages(
        name, ImageTable(folder, folder, rows), skip, ["wilds", name], counts, pixels
    )
    trainable = set(rows["domain"][rows["split"] == "train"])
    if TEST not in data.domains or not trainable:
        raise InputError(f"The metadata in {folder} lacks training or test rows. Get a whole copy.")
    data.domains = tuple(d for d in data.domains if d in {*trainable, OOD_VALIDATION, TEST})
    data.official_held_out = (TEST,)
    return data


def _patches(folder: Path) -> pd.DataFrame:
    file = folder / "metadata.csv"
    table = _read(file, [*PATCH_COLUMNS, "tumor", "center", "split"])
    for name, highest in {"tumor": 1, "center": 4, "split": 1}.items():
        valid = table[name].isin([str(value) for value in range(highest + 1)])
        _require_all(valid, table[name], file, f"a number from 0 to {highest}")
    for name in PATCH_COLUMNS:
        _require_all(table[name].str.fullmatch(r"\d+"), table[name], file, "a whole number")
    places = table[list(PATCH_COLUMNS)].astype(int).itertuples(index=False)
    columns = {
        "path": [PATCH.format(*place) for place in places],
        "label": table["tumor"].map({"0": "normal", "1": "tumor"}),
        "domain": "hospital-" + table["center"],
        "split": table["split"].map({"0": "train", "1": "validation"}),
        "group": "",
    }
    return pd.DataFrame(columns)


def _read(file: Path, columns: Sequence[str]) -> pd.DataFrame:
    try:
        return pd.read_csv(file, usecols=columns, dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {file}: {reason}. Restore it from WILDS' archive.") from None


def _require_all(valid: pd.Series, column: pd.Series, file: Path, wanted: str) -> None:
    if not valid.all():
        row = valid.idxmin()
        raise InputError(f"{file}, line {row + 2}: {column.name} {column[row]!r} is not {wanted}.")
