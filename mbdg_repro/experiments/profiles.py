"""Reading the profiles, which are data: see profiles.toml."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.settings import Range
from mbdg_repro.experiments.system import PACKAGE

PROFILES: dict[str, Any] = tomllib.loads(
    (PACKAGE / "experiments/profiles.toml").read_text(encoding="utf-8")
)


@dataclass(frozen=True)
class Sizes:
    """What a profile says of one algorithm on one kind of data."""

    settings: dict[str, Any]
    search: dict[str, Range]


def read_profile(
    profile: str,
    families: Sequence[str],
    sections: Sequence[str],
    search: Mapping[str, Range | str] | None = None,
) -> Sizes:
    """Families and sections run from general to specific, which wins.

    The profile's ranges go on top of the algorithm's `search`. A name borrows that one's range.
    """
    settings: dict[str, Any] = {}
    ranges: dict[str, Any] = dict(search or {})
    for table in _tables(profile, families, sections):
        settings |= table
        ranges |= table.get("search", {})
    settings.pop("search", None)
    lent = {
        name: ranges.get(span) if isinstance(span, str) else span for name, span in ranges.items()
    }
    return Sizes(
        settings, {name: Range.model_validate(span) for name, span in lent.items() if span}
    )


def profile_settings(
    profile: str, families: Sequence[str], sections: Sequence[str]
) -> dict[str, Any]:
    return read_profile(profile, families, sections).settings


def _tables(
    profile: str, families: Sequence[str], sections: Sequence[str]
) -> Iterator[dict[str, Any]]:
    for name, section, family in product(_lineage(profile), sections, families):
        yield from _section(name, family, section)


def _section(profile: str, family: str, section: str) -> Iterator[dict[str, Any]]:
    """The tables that this section starts from, and then its own."""
    table = dict(PROFILES[profile].get(family, {}).get(section, {}))
    if other := table.pop("like", None):
        yield from _section(other, family, section)
    yield table


def _lineage(profile: str) -> list[str]:
    """The profile that it starts from, if there is one, and then itself."""
    require_choice("profile", profile, PROFILES)
    return [*filter(None, [PROFILES[profile].get("like")]), profile]


def is_full_size(profile: str) -> bool:
    """Whether it has the papers' networks and steps."""
    return "paper" in _lineage(profile)


def require_fit(profile: str, families: Sequence[str]) -> None:
    require_choice("profile", profile, PROFILES)
    fitting = [name for name in PROFILES if families[0] in PROFILES[_lineage(name)[0]]]
    if profile not in fitting:
        names = ", ".join(fitting)
        raise InputError(f"The {profile} profile is not for {families[0]}. Choose from: {names}.")
