"""Decoding a list of images once, into a file that is then memory-mapped."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from joblib import cpu_count
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from mbdg_repro.core.errors import RunError
from mbdg_repro.core.loop import progress_bar
from mbdg_repro.experiments.datasets.decoding import (
    UnreadableImageError,
    White,
    read_image,
    to_square,
    truncated_images,
)
from mbdg_repro.experiments.datasets.table import locate, tidy
from mbdg_repro.experiments.failures import unreadable, unwritable_home
from mbdg_repro.experiments.store.access import CACHE, store_folder
from mbdg_repro.experiments.store.housekeeping import SOURCE
from mbdg_repro.experiments.system import (
    PARTIAL,
    home_folder,
    write_atomically,
    writing_atomically,
)

FORMAT = 4
"""Part of a cache's name. A cache of another format is rebuilt from the images."""
CHUNK = 256
MOST_THREADS = 8
BAR_FROM = 2000
CHECKSUM = ".crc32"


class Survey(BaseModel):
    """What reading every image once found. An image is known by its position."""

    digests: list[str] = []
    """Of each image's pixels at full size, so they depend on no name or format. "" if unread."""
    unreadable: dict[int, str] = {}
    """The reason."""
    peaks: dict[int, float] = {}
    """Of each image of more than 8 bits: its brightest value as a share of white."""
    notes: dict[str, list[int]] = {}
    """For each of decoding's `NOTES`: the images that it applies to."""


@dataclass(frozen=True)
class Read:
    squares: list[bytes]
    """The image at each size."""
    digest: str = ""
    reason: str = ""
    peak: float | None = None
    notes: tuple[str, ...] = ()


@dataclass
class ImageCache:
    """The decoded images of one source. A change to any file's size or times starts a new cache."""

    source: Path
    root: Path
    paths: Sequence[str]
    white: White = None
    as_published: bool = False
    """Read truncated files, and ignore colour profiles."""
    usual_sizes: tuple[int, ...] = ()
    """Made whenever the files are read, so that they never need a pass of their own."""

    def __post_init__(self) -> None:
        self._checked: set[int] = set()
        self._survey: Survey | None = None

    @cached_property
    def _signature(self) -> str:
        sha = hashlib.sha256(f"{FORMAT} {self.white} {self.as_published}".encode())
        for path in self.paths:
            sha.update(path.encode(errors="surrogateescape") + b"\0")
            with suppress(OSError):
                s = locate(self.root, path).stat()
                sha.update(f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}".encode())
        return sha.hexdigest()[:16]

    @property
    def folder(self) -> Path:
        source = hashlib.sha256(os.fsencode(self.source.resolve())).hexdigest()[:16]
        return home_folder() / CACHE / source / self._signature

    def survey(self) -> Survey:
        if self._survey is None:
            self._build(None)
        assert self._survey is not None
        return self._survey

    def array(self, pixels: int) -> NDArray[np.uint8]:
        """(images, 3, pixels, pixels), on disk. The row of an unreadable image is black."""
        if not self._has(pixels):
            self._build(pixels)
        return np.memmap(
            self._file(pixels), np.uint8, "r", shape=(len(self.paths), 3, pixels, pixels)
        )

    def _file(self, pixels: int) -> Path:
        return self.folder / f"{pixels}.rgb"

    def _has(self, pixels: int) -> bool:
        """Whether that size is cached. Its checksum is compared once, when it is first opened."""
        file = self._file(pixels)
        if not os.access(file, os.F_OK) or file.stat().st_size != len(self.paths) * 3 * pixels**2:
            return False
        if pixels not in self._checked and _is_whole(file):
            self._checked.add(pixels)
        return pixels in self._checked

    def _build(self, pixels: int | None) -> None:
        store_folder(CACHE, self.folder.parent.name)
        try:
            with FileLock(self.folder.parent / "lock"):
                self._survey = self._survey or self._saved_survey()
                if self._survey is None or (pixels and not self._has(pixels)):
                    self._remove_stale_files()
                    write_atomically(self.folder.parent / SOURCE, os.fsencode(self.source))
                    sizes = {*self.usual_sizes, pixels} if pixels else set(self.usual_sizes)
                    self._decode([size for size in sorted(sizes) if not self._has(size)])
        except OSError as error:
            raise unwritable_home(self.folder.parent, error) from error

    def _remove_stale_files(self) -> None:
        for other in self.folder.parent.iterdir():
            if other.is_dir() and other != self.folder:
                shutil.rmtree(other, ignore_errors=True)
        for leftover in self.folder.glob(f"*{PARTIAL}"):
            leftover.unlink()

    def _saved_survey(self) -> Survey | None:
        file = self.folder / "survey.json"
        return Survey.model_validate_json(file.read_bytes()) if _is_whole(file) else None

    def _decode(self, sizes: list[int]) -> None:
        survey = Survey()
        checksums = [0] * len(sizes)
        with ExitStack() as stack:
            stack.enter_context(truncated_images(self.as_published))
            files = [stack.enter_context(writing_atomically(self._file(size))) for size in sizes]
            for position, read in enumerate(self._read_all(sizes)):
                survey.digests.append(read.digest)
                if read.reason:
                    survey.unreadable[position] = read.reason
                if read.peak is not None:
                    survey.peaks[position] = read.peak
                for note in read.notes:
                    survey.notes.setdefault(note, []).append(position)
                for index, square in enumerate(read.squares):
                    files[index].write(square)
                    checksums[index] = zlib.crc32(square, checksums[index])
            if self._survey is not None and survey.digests != self._survey.digests:
                raise RunError(f"Images of {self.source} changed after loading. Load it again.")
        for size, checksum in zip(sizes, checksums, strict=True):
            write_atomically(self._file(size).with_suffix(CHECKSUM), b"%d" % checksum)
            self._checked.add(size)
        text = survey.model_dump_json().encode()
        write_atomically(self.folder / "survey.json", text)
        write_atomically(self.folder / f"survey{CHECKSUM}", b"%d" % zlib.crc32(text))
        self._survey = survey

    def _read_all(self, sizes: list[int]) -> Iterator[Read]:
        count = len(self.paths)
        threads = min(MOST_THREADS, cpu_count())
        bar = progress_bar("Decoding images", count, 0, "image", show=count >= BAR_FROM)
        with ThreadPoolExecutor(threads) as pool, bar:
            for start in range(0, count, CHUNK):
                chunk = self.paths[start : start + CHUNK]
                yield from pool.map(partial(self._read, sizes=sizes), chunk)
                bar.update(len(chunk))

    def _read(self, path: str, sizes: list[int]) -> Read:
        try:
            decoded = read_image(locate(self.root, path), self.white, not self.as_published)
        except UnreadableImageError as error:
            return Read([bytes(3 * size**2) for size in sizes], reason=tidy(str(error)))
        # It begins with the stored values, so a copy that has lost its profile is still known.
        digest = _digest(decoded.stored)
        if decoded.image is not decoded.stored:
            digest += _digest(decoded.image)
        squares = [to_square(decoded.image, size).tobytes() for size in sizes]
        return Read(squares, digest, "", decoded.peak, decoded.notes)


def _digest(image: Image.Image) -> str:
    sha = hashlib.sha256(str(image.size).encode())
    sha.update(image.tobytes())
    return sha.hexdigest()[:24]


def _is_whole(file: Path) -> bool:
    checksum = 0
    try:
        with file.open("rb") as stream:
            for block in iter(partial(stream.read, 2**22), b""):
                checksum = zlib.crc32(block, checksum)
        return file.with_suffix(CHECKSUM).read_bytes() == b"%d" % checksum
    except FileNotFoundError:
        return False
    except OSError as error:
        raise unreadable(file, error) from None
