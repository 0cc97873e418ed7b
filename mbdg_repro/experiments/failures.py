"""What goes wrong around a run, in words that name the remedy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mbdg_repro.core.errors import InputError, RunError

log = logging.getLogger(__name__)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, after the log has said what is saved."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the traceback."""
        return ["Interrupted."]


def unwritable_home(folder: Path, error: OSError) -> RunError:
    """The error for a folder under MBDG_HOME that cannot be written."""
    return RunError(
        f"Cannot write to {folder}: {error.strerror}. "
        "Set MBDG_HOME to a folder that can be written and has room."
    )


def unreadable(path: Path, error: OSError) -> InputError | RunError:
    """The error for a stored file that cannot be read. That says nothing about its content."""
    cause = f"Cannot read {path}: {error.strerror or error}."
    if isinstance(error, PermissionError):
        return InputError(f"{cause} Check its owner and permissions.")
    return RunError(f"{cause} It is left as it is. Run the same command again.")


def is_out_of_memory(error: Exception) -> bool:
    """torch reports it as a RuntimeError, in other words on each device."""
    said = any(words in str(error).lower() for words in ("out of memory", "allocate memory"))
    return isinstance(error, MemoryError) or (said and not isinstance(error, RunError))


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Out of memory. Lower batch_size, pixels or width, choose a smaller backbone, or use "
            "fewer workers. Everything saved before is kept."
        ) from error


@contextmanager
def explaining_interrupts() -> Iterator[None]:
    """Say on Ctrl-C that the work will resume by itself."""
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
