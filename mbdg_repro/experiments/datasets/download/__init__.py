"""Putting a published dataset under MBDG_DATA. It appears there whole, or not at all.

An existing folder is never replaced. HF_ENDPOINT names a mirror of the Hub, and HF_TOKEN signs in
to it.
"""

import gzip
import logging
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from filelock import FileLock
from tqdm.utils import CallbackIOWrapper

from mbdg_repro.core.errors import InputError, RunError, require_choice
from mbdg_repro.core.loop import progress_bar
from mbdg_repro.experiments.datasets.catalog import ALIASES
from mbdg_repro.experiments.datasets.download.sources import SOURCES, Source
from mbdg_repro.experiments.datasets.download.transfer import Remote, fetch
from mbdg_repro.experiments.system import data_folder

log = logging.getLogger(__name__)
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error)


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
    """A folder beside the destination, so that the last step is a rename. A resume reuses it."""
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


def unpack(archive: Path, folder: Path) -> None:
    """The content decides the format, and the file's name does not."""
    bar = progress_bar("Unpacking", archive.stat().st_size, 0, "B", show=True)
    with archive.open("rb") as raw, bar:
        start = raw.peek(64)[:64]
        file = CallbackIOWrapper(bar.update, raw)
        if start.lstrip().startswith(b"<"):
            raise InputError(f"{archive} is an HTML page, not an archive. Download it again.")
        try:
            (_unzip if start.startswith(b"PK") else _untar)(file, folder)
        except (*DAMAGE, EOFError) as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise InputError(
                f"{archive} is cut off, damaged, or no zip or tar archive ({reason}). Get it again."
            ) from None
        except (NotImplementedError, RuntimeError) as error:
            raise InputError(f"Cannot unpack {archive}: {error}. Unpack it yourself.") from None


def _unzip(file: IO[bytes], folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            member.filename = _inside(member.filename, stat.S_ISLNK(member.external_attr >> 16))
        archive.extractall(folder, archive.infolist())


def _untar(file: IO[bytes], folder: Path) -> None:
    with tarfile.open(fileobj=file) as archive:
        archive.extraction_filter = lambda member, _: member  # `_inside` is the filter.
        for member in archive:
            member.name = _inside(member.name, not (member.isfile() or member.isdir()))
            archive.extract(member, folder, set_attrs=False)
        # tarfile takes a cut between two members for the end, and never reads gzip's checksum.
        assert archive.fileobj is not None
        archive.fileobj.seek(archive.offset)
        if len(archive.fileobj.read(2**24)) < tarfile.BLOCKSIZE:
            raise EOFError("it ends too early")


def _inside(name: str, is_special: bool) -> str:
    forward = name.replace("\\", "/")
    path = PurePosixPath(forward)
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive:
        raise InputError(f"The archive's member {name!r} lies outside its folder. It is refused.")
    if is_special:
        raise InputError(f"The archive's member {name!r} is a link or a device. It is refused.")
    return forward
