"""Reading NAME=VALUE, from the command line or from a notebook's parameter."""

from collections.abc import Iterable, Sequence

from mbdg_repro.core.errors import InputError


def parse_pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or []:
        if "=" not in text:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
    return each_once(option, (text.split("=", 1) for text in texts or []))


def each_once(option: str, pairs: Iterable[Sequence[str]]) -> dict[str, str]:
    """Refuse a name that is given two values, of which a dict would keep only the last."""
    values: dict[str, str] = {}
    for name, value in ((name.strip(), value.strip()) for name, value in pairs):
        if values.setdefault(name, value) != value:
            raise InputError(
                f"{option} gives {name} twice, as {values[name]!r} and {value!r}. Give one value, "
                "and run the command again for the other."
            )
    return values


def parse_flags(texts: list[str] | None) -> dict[str, str | bool]:
    """Options of sbatch. One without a value, such as exclusive, is True."""
    values = each_once("--slurm", (text.partition("=")[::2] for text in texts or []))
    return {name: value or True for name, value in values.items()}
