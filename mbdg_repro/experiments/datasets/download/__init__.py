"""Putting a published dataset under MBDG_DATA. It appears there whole, or not at all.

An existing folder is never replaced. HF_ENDPOINT names a mirror of the Hub, and HF_TOKEN signs in
to it.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mbdg_repro.core.errors import InputError, RunError, require_choice
from mbdg_repro.experiments.datasets.catalog import ALIASES
from mbdg_repro.experiments.datasets.download.archives import unpack
from mbdg_repro.experiments.datasets.download.sources import SOURCES, Source
from mbdg_repro.experiments.datasets.download.transfer import Remote, fetch
from mbdg_repro.experiments.system import data_folder

log = logging.getLogger(__name__)


def download(name: str, archive: Path | None = None, url: str | None = None) -> Path:
    """Install `name` from its usual source, from an `archive` on disk, or from one at `url`."""
    require_choice("dataset to download", name, sorted([*SOURCES, *ALIASES]))
    source = SOURCES[ALIASES.get(name, name)]
    if archive is not None and url is not None:
        raise InputError("Give either --archive or --url, not both.")
    archive = archive and archive.expanduser()
    if archive is not None and not archive.is_file():
        raise InputError(f"There is no archive {archive}.")
    destination = data_folder() / source.folder
    if not destination.exists():
        with _workspace(source) as workspace:
            if not destination.exists():
                _install(source, archive, url, workspace, destination)
                return destination
    try:
        source.verify(destination)
    except InputError as error:
        raise InputError(f"{destination} exists and is left alone. Move it away. {error}") from None
    log.warning("%s exists and is left alone. To replace it, move it away first.", destination)
    return destination


@contextmanager
def _workspace(source: Source) -> Iterator[Path]:
    """Beside the destination, so that the last step is a rename. It survives for a resume."""
    workspace = data_folder() / ".downloads" / source.folder
    try:
        workspace.mkdir(parents=True, exist_ok=True)
        with FileLock(workspace.with_name(f"{source.folder}.lock")):
            workspace.mkdir(exist_ok=True)
            yield workspace
    except OSError as error:
        raise RunError(
            f"Cannot write to {data_folder()}: {error.strerror}. "
            "Set MBDG_DATA to a folder that can be written and has room."
        ) from error


def _install(
    source: Source, archive: Path | None, url: str | None, workspace: Path, destination: Path
) -> None:
    usual = archive is None and url is None
    if archive is not None:
        files = [archive]
    else:
        files = (
            source.fetch(workspace) if url is None else [fetch(Remote(url, "archive"), workspace)]
        )
    staging = workspace / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        if source.convert and (usual or _is_parquet(files[0])):
            source.convert(files, staging)
        else:
            unpack(files[0], staging)
        found = source.locate(staging)
        if not source.verify(found) and usual:
            raise InputError(f"The download lacks part of {source.folder}, and was not installed.")
        found.rename(destination)
    except InputError:
        if archive is None and not (usual and source.convert):
            # Nothing vouches for these files, and the next attempt must not meet them again.
            shutil.rmtree(workspace, ignore_errors=True)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(workspace)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
