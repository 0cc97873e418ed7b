"""Errors that users are meant to read. The command line prints them without a traceback."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

log = logging.getLogger(__name__)


class InputError(ValueError):
    """A request that cannot be served. The message names the cause and the remedy."""


class MissingDataError(InputError):
    """A dataset is not on this machine. The message says how to get it."""


class RunError(RuntimeError):
    """A run had to stop. What it had saved is kept."""


class DivergedError(RunError):
    """A loss term or a weight became NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, after the log has said what is saved."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the traceback."""
        return ["Interrupted."]


def unwritable_home(folder: Path, error: OSError) -> RunError:
    """For a folder under MBDG_HOME."""
    return RunError(
        f"Cannot write to {folder}: {error.strerror}. "
        "Set MBDG_HOME to a folder that can be written and has room."
    )


def unreadable(path: Path, error: OSError) -> InputError | RunError:
    """For a stored file. An error of the disk or the network says nothing about its content."""
    cause = f"Cannot read {path}: {error.strerror or error}."
    if isinstance(error, PermissionError):
        return InputError(f"{cause} Check its owner and permissions.")
    return RunError(f"{cause} It is left as it is. Run the same command again.")


@contextmanager
def explaining_memory() -> Iterator[None]:
    """torch reports it as a RuntimeError, in other words on each device."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        said = any(words in str(error).lower() for words in ("out of memory", "allocate memory"))
        if isinstance(error, RunError) or not (said or isinstance(error, MemoryError)):
            raise
        raise RunError(
            "Out of memory. Lower batch_size, pixels or width, choose a smaller backbone, or use "
            "fewer workers. Everything saved before is kept."
        ) from error


@contextmanager
def explaining_interrupts() -> Iterator[None]:
    """For work that resumes by itself."""
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        log.warning("Finished runs and the latest checkpoints are kept. Run it again to go on.")
        raise Interrupted from None


def weights_not_loaded(backbone: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the pretrained weights of {backbone}: {str(error).strip().rstrip('.')}. "
        "They are fetched once from the Hugging Face Hub and kept under HF_HOME. To start "
        "from random weights on purpose, set backbone_weights=random."
    )


def require_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    """Refuse `value` unless it is one of `choices`, which the message then lists."""
    valid = list(choices)
    if value in valid:
        return
    close = get_close_matches(str(value).lower(), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(valid)}.")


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
