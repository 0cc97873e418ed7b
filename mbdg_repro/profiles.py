"""Reading the profiles, which are data: see profiles.toml."""

import tomllib
from collections.abc import Sequence
from typing import Any

from mbdg_repro.errors import require_choice
from mbdg_repro.locations import PACKAGE

PROFILES: dict[str, Any] = tomllib.loads((PACKAGE / "profiles.toml").read_text(encoding="utf-8"))


def profile_settings(
    profile: str, families: Sequence[str], sections: Sequence[str]
) -> dict[str, Any]:
    """The settings of `sections` for `families`. Both run from general to specific, which wins."""
    require_choice("profile", profile, PROFILES)
    settings: dict[str, Any] = {}
    for section in sections:
        for family in families:
            settings |= PROFILES[profile].get(family, {}).get(section, {})
    return settings
