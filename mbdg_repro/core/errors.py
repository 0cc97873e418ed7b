"""Errors that users are meant to read. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A request that cannot be served. The message names the cause and the remedy."""


class MissingDataError(InputError):
    """A dataset is not on this machine. The message says how to get it."""


class RunError(RuntimeError):
    """A run had to stop. What it had saved is kept."""


class DivergedError(RunError):
    """A loss term or a weight became NaN or infinite."""


def require_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    """Refuse `value` unless it is one of `choices`, which the message then lists."""
    valid = list(choices)
    if value in valid:
        return
    close = get_close_matches(str(value).lower(), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(valid)}.")
