"""Unpacking a zip or tar file, and nothing outside its folder."""

import gzip
import lzma
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from tqdm.utils import CallbackIOWrapper

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.progress import progress_bar

DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error)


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
