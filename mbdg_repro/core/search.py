"""The ranges of a random search over hyperparameters."""

import json
import random
from collections.abc import Mapping
from typing import Any

from .settings import Settings, Value


class Range(Settings):
    """One of `choices`; or U(low, high), as an exponent of `base` if there is one."""

    low: float = 0.0
    high: float = 1.0
    base: float | None = None
    whole: bool = False
    """Whether to truncate."""
    choices: tuple[Value, ...] = ()

    def at(self, share: float) -> Value:
        """The quantile `share`, which is in [0, 1)."""
        if self.choices:
            return self.choices[int(share * len(self.choices))]
        value = self.low + share * (self.high - self.low)
        value = value if self.base is None else self.base**value
        # Rounded, because a power's last bit differs between machines and would change the key.
        return int(value) if self.whole else float(f"{value:.4g}")


def uniform(low: float, high: float) -> Range:
    return Range(low=low, high=high)


def power(base: float, low: float, high: float, whole: bool = False) -> Range:
    return Range(base=base, low=low, high=high, whole=whole)


def choice(*choices: Value) -> Range:
    return Range(choices=choices)


def ranges_of(algorithm: Any) -> dict[str, Any]:
    """Its class's `search` on top of its bases', but for the settings that it no longer has."""
    ranges: dict[str, Any] = {}
    for base in reversed(algorithm.__mro__):
        ranges |= vars(base).get("search", {})
    bases = [base for base in algorithm.__mro__ if hasattr(base, "Hyperparameters")]
    once = {name for base in bases for name in base.Hyperparameters.model_fields}
    gone = once - set(algorithm.Hyperparameters.model_fields)
    return {name: span for name, span in ranges.items() if name not in gone}


def draw_values(ranges: Mapping[str, Range], draw: int, trial: int) -> dict[str, Value]:
    """Draw 0 is the defaults. Each name has its own stream, so a new range disturbs no other.

    The held-out domains play no part: leave-one-domain-out compares runs of equal settings.
    """
    if draw == 0:
        return {}
    return {
        name: span.at(random.Random(json.dumps([name, draw, trial])).random())
        for name, span in ranges.items()
    }
