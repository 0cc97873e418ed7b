"""Validated, frozen settings, with errors in plain words."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mbdg_repro.errors import InputError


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
