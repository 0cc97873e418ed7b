"""Reading the profiles, which are data: see profiles.toml."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.search import Range
from mbdg_repro.system import PACKAGE

PROFILES: dict[str, Any] = tomllib.loads((PACKAGE / "profiles.toml").read_text(encoding="utf-8"))


def profile_settings(
    profile: str, families: Sequence[str], sections: Sequence[str]
) -> dict[str, Any]:
    """The settings of `sections` for `families`. Both run from general to specific, which wins."""
    tables = _tables(profile, families, sections)
    return {name: value for table in tables for name, value in table.items() if name != "search"}


def profile_search(
    profile: str, families: Sequence[str], sections: Sequence[str], own: Mapping[str, Range | str]
) -> dict[str, Range]:
    """An algorithm's `own` ranges, with the profile's on top. A name borrows that one's range."""
    ranges: dict[str, Any] = dict(own)
    for table in _tables(profile, families, sections):
        ranges |= table.get("search", {})
    lent = {name: ranges.get(r) if isinstance(r, str) else r for name, r in ranges.items()}
    return {name: Range.model_validate(each) for name, each in lent.items() if each}


def _tables(
    profile: str, families: Sequence[str], sections: Sequence[str]
) -> Iterator[dict[str, Any]]:
    require_choice("profile", profile, PROFILES)
    for section in sections:
        for family in families:
            table = dict(PROFILES[profile].get(family, {}).get(section, {}))
            if other := table.pop("like", None):
                yield PROFILES[other][family][section]
            yield table


def require_fit(profile: str, families: Sequence[str]) -> None:
    require_choice("profile", profile, PROFILES)
    if families[0] not in PROFILES[profile]:
        fitting = ", ".join(name for name in PROFILES if families[0] in PROFILES[name])
        raise InputError(f"The {profile} profile is not for {families[0]}. Choose from: {fitting}.")
