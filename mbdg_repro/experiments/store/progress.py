"""What an unfinished run has measured so far, in a file that is read without torch."""

from contextlib import suppress
from pathlib import Path

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.formats import FORMAT, migrate_spec, require_known_format
from mbdg_repro.experiments.store.record import History
from mbdg_repro.experiments.system import PathLike, read_stored, write_atomically


class Progress(History):
    format: int = FORMAT
    spec: RunSpec


def write_progress(folder: RunFolder, spec: RunSpec, history: History) -> None:
    progress = Progress(**dict(history), spec=spec)
    write_atomically(folder.progress_file, progress.model_dump_json().encode())


def note_as_begun(folder: RunFolder, spec: RunSpec) -> None:
    """Store the spec, so that a table knows what it lacks if the run fails at its start."""
    if not (folder.progress_file.exists() or folder.checkpoint_files() or folder.read_record()):
        write_progress(folder, spec, History())


def progress_in(folder: RunFolder) -> Progress | None:
    """An earlier release kept it in the checkpoints alone."""
    with suppress(ValueError):
        progress = Progress.model_validate_json(read_stored(folder.progress_file) or b"")
        require_known_format(progress.format, folder.progress_file)
        return progress
    for file in folder.checkpoint_files()[:1]:
        from mbdg_repro.experiments.store import checkpoints  # It loads torch.

        saved = checkpoints.load(file) or {}
        if "spec" in saved:
            spec = RunSpec.model_validate(migrate_spec(saved["spec"], saved["format"]))
            return Progress(**saved["history"], spec=spec)
    return None


def history_of(run: PathLike) -> History:
    """The `step`, `curves` and `evaluations` so far of a run, by its name or its folder."""
    for folder in (RunFolder(Path(run).expanduser()), RunFolder.of(str(run))):
        history = folder.read_record() or progress_in(folder)
        if history is not None:
            return history
    raise InputError(f"No run {str(run)!r} has taken a step. `mbdg-repro runs` lists the runs.")
