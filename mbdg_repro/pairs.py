"""Reading NAME=VALUE, on the command line and in a notebook's parameters."""

from mbdg_repro.errors import InputError


def parse_pairs(option: str, given: list[str] | None) -> dict[str, str]:
    for text in given or []:
        if "=" not in text:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
    pairs = (text.split("=", 1) for text in given or [])
    return {name.strip(): value.strip() for name, value in pairs}
