"""Decoding a list of images once, into a file that is then memory-mapped."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from mbdg_repro.data.decoding import UnreadableImageError, White, read_image, to_square
from mbdg_repro.data.listing import locate
from mbdg_repro.errors import RunError, unwritable_home
from mbdg_repro.system import (
    PARTIAL,
    home_folder,
    progress_bar,
    write_atomically,
    writing_atomically,
)

FORMAT = 2
"""Part of a cache's name. A cache of another format is rebuilt from the images."""
CHUNK = 256
MOST_THREADS = 8
BAR_FROM = 2000
CHECKSUM = ".crc32"
Decoded = tuple[str, str, float | None, bytes]
"""An image's digest, the reason if it is unreadable, its peak, and its pixels."""


@dataclass(frozen=True)
class Survey:
    """What reading every image once found."""

    digests: list[str]
    """Of each image's pixels at full size, so they depend on no name or format. "" if unread."""
    unreadable: dict[int, str]
    """The reason, by position."""
    peaks: dict[int, float]
    """Of each image of more than 8 bits: its brightest value as a share of white."""


class ImageCache:
    """The decoded images of one source. A change to any file's size or times starts a new cache."""

    def __init__(self, source: Path, root: Path, paths: Sequence[str], white: White) -> None:
        self.source, self.root, self.paths, self.white = source, root, paths, white
        self._checked: set[int] = set()
        self._survey: Survey | None = None

    @cached_property
    def _signature(self) -> str:
        sha = hashlib.sha256(f"{FORMAT} {self.white}".encode())
        for path in self.paths:
            sha.update(path.encode(errors="surrogateescape") + b"\0")
            with suppress(OSError):
                s = locate(self.root, path).stat()
                sha.update(f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}".encode())
        return sha.hexdigest()[:16]

    @property
    def folder(self) -> Path:
        source = hashlib.sha256(os.fsencode(self.source.resolve())).hexdigest()[:16]
        return home_folder() / "cache" / source / self._signature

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
        """Its checksum is compared once, when it is first opened."""
        file = self._file(pixels)
        if not file.is_file() or file.stat().st_size != len(self.paths) * 3 * pixels**2:
            return False
        if pixels not in self._checked and _is_whole(file):
            self._checked.add(pixels)
        return pixels in self._checked

    def _build(self, pixels: int | None) -> None:
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder.parent / "lock"):
                self._survey = self._survey or self._saved_survey()
                if self._survey is None or (pixels and not self._has(pixels)):
                    self._remove_stale_files()
                    self._decode(pixels)
        except OSError as error:
            raise unwritable_home(self.folder.parent, error) from error

    def _remove_stale_files(self) -> None:
        for other in self.folder.parent.iterdir():
            if other.is_dir() and other != self.folder:
                shutil.rmtree(other, ignore_errors=True)
        for leftover in self.folder.glob(f"*{PARTIAL}"):
            leftover.unlink()

    def _saved_survey(self) -> Survey | None:
        if not _is_whole(file := self.folder / "survey.json"):
            return None
        saved = json.loads(file.read_bytes())
        return Survey(saved["digests"], dict(saved["unreadable"]), dict(saved["peaks"]))

    def _decode(self, pixels: int | None) -> None:
        survey, checksum = Survey([], {}, {}), 0
        with writing_atomically(self._file(pixels)) if pixels else nullcontext() as file:
            for position, (digest, reason, peak, content) in enumerate(self._read_all(pixels)):
                survey.digests.append(digest)
                if reason:
                    survey.unreadable[position] = reason
                if peak is not None:
                    survey.peaks[position] = peak
                if file is not None:
                    file.write(content)
                    checksum = zlib.crc32(content, checksum)
            if self._survey is not None and survey.digests != self._survey.digests:
                raise RunError(f"Images of {self.source} changed after loading. Load it again.")
        if pixels:
            write_atomically(self._file(pixels).with_suffix(CHECKSUM), b"%d" % checksum)
            self._checked.add(pixels)
        pairs = {name: list(getattr(survey, name).items()) for name in ("unreadable", "peaks")}
        text = json.dumps({"digests": survey.digests} | pairs).encode()
        write_atomically(self.folder / "survey.json", text)
        write_atomically(self.folder / f"survey{CHECKSUM}", b"%d" % zlib.crc32(text))
        self._survey = survey

    def _read_all(self, pixels: int | None) -> Iterator[Decoded]:
        count, threads = len(self.paths), min(MOST_THREADS, os.cpu_count() or 1)
        bar = progress_bar("Decoding images", count, 0, "image", show=count >= BAR_FROM)
        with ThreadPoolExecutor(threads) as pool, bar:
            for start in range(0, count, CHUNK):
                chunk = self.paths[start : start + CHUNK]
                yield from pool.map(partial(self._read, pixels=pixels), chunk)
                bar.update(len(chunk))

    def _read(self, path: str, pixels: int | None) -> Decoded:
        try:
            image = read_image(locate(self.root, path), self.white)
        except UnreadableImageError as error:
            return "", str(error), None, bytes(3 * (pixels or 0) ** 2)
        sha = hashlib.sha256(str(image.size).encode())
        sha.update(image.tobytes())
        content = to_square(image, pixels).tobytes() if pixels else b""
        return sha.hexdigest()[:24], "", image.info.get("peak"), content


def _is_whole(file: Path) -> bool:
    checksum = 0
    try:
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                checksum = zlib.crc32(block, checksum)
        return file.with_suffix(CHECKSUM).read_bytes() == b"%d" % checksum
    except FileNotFoundError:
        return False
