"""An algorithm's settings: their checks, and their ranges in a random search."""

import json
import random
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from .errors import InputError


class Settings(BaseModel):
    """Named values that are checked once and never change."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(model: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    """Build `model` from `values`, or raise one `InputError` that lists what is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, prefix) for problem in error.errors()]
        raise InputError(" ".join(problems)) from None


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{name} is not set."
    return f"{name}={problem['input']!r} is not valid: {message[0].lower()}{message[1:]}."


LIMITS = {"pixels": 4096, "batch_size": 65_536, "stored_draws": 1000}
LARGEST_SIZE, LARGEST_NUMBER = 4096, 1e30
"""Of a hyperparameter: a network's width or size, and any other, which float32 must hold."""


def require_within_limits(values: Mapping[str, object], prefix: str = "") -> None:
    for name, value in values.items():
        sizes = name.endswith(("width", "_size", "_blocks", "_layers", "samplings", "_scales"))
        limit = LIMITS.get(name, LARGEST_SIZE if sizes else LARGEST_NUMBER)
        if isinstance(value, int | float) and abs(value) > limit:
            raise InputError(f"{prefix}{name}={value} is over the limit of {limit:,g}. Lower it.")


Value = bool | int | float | str | None


GENERATOR = "generator"
"""The role of what learns the generator that an algorithm trains with."""


WITHOUT_ADDITIONS: dict[str, Value] = {
    **dict.fromkeys(["variation_noise", "variation_weight", "class_mean_weight"], 0.0),
    **dict.fromkeys(["strain_weight", "blurred_weight", "class_weight"], 0.0),
    **dict.fromkeys(["warp", "tint", "keep_detail"], False),
    "extrapolation": 1.0,
}
"""The values that turn off what we add to DDG. Tables name a run by whether it has them."""


class Setup(Settings):
    """How large an algorithm is, how long it trains, and its hyperparameters."""

    pixels: PositiveInt
    steps: PositiveInt
    batch_size: PositiveInt
    """Images drawn from each training domain in a step."""
    hyperparameters: dict[str, Value]
    trial: NonNegativeInt = 0
    """It decides the first weights, and every random draw of a step."""
    head_rate: PositiveFloat = 1.0
    """The learning rate of the classifier's last layer, as a multiple of the other layers'."""
    head_scale: PositiveFloat = 1.0
    """Of that layer's first weights. Small ones send no noise back into a pretrained network."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the features."""
    weight_averaging: float = Field(default=0.0, ge=0, le=1)
    """The deployed weights are the mean over this last share of the steps."""
    needs: Mapping[str, "Setup"] = Field(default_factory=dict)
    """Those of the algorithms that it builds on, by their role."""

    @property
    def generator(self) -> "Setup | None":
        return self.needs.get(GENERATOR)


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
    """An algorithm's `search` on top of its bases', without the settings that it lacks."""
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
