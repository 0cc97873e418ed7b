"""Where each dataset is published, and how its files become the layout that `load` reads."""

import csv
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile
from torchvision.datasets import MNIST

from mbdg_repro.data import wilds
from mbdg_repro.data.catalog import OFFICIAL_COUNTS, PUBLISHED
from mbdg_repro.data.folders import image_files
from mbdg_repro.data.images import PARTIAL
from mbdg_repro.data.mnist import read_mnist
from mbdg_repro.download.archives import unpack
from mbdg_repro.download.transfer import OTHERWISE, Remote, request
from mbdg_repro.errors import InputError, RunError, require_choice
from mbdg_repro.progress import progress_bar

MNIST_MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
VLCS_ARCHIVE = (
    "https://drive.usercontent.google.com/download"
    "?id=1skwblH1_okBwxWxmRsp9_qi15hyPpxg8&export=download&confirm=t"
)
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")


@dataclass(frozen=True)
class Source:
    folder: str
    """Its name under MBDG_DATA."""
    remotes: Callable[[], list[Remote]]
    convert: Callable[[list[Path], Path], None]
    """From the files of `remotes` to a folder."""
    markers: tuple[str, ...]
    """Names, in lower case, one of which lies directly inside the dataset's folder."""
    verify: Callable[[Path], bool]
    """Whether a folder has the official counts. It raises `InputError` if it is unusable."""

    def locate(self, unpacked: Path) -> Path:
        """The dataset's folder, under whatever top folders the archive had."""
        for folder, folders, files in os.walk(unpacked):
            folders[:] = sorted(set(folders) - {"__MACOSX"})
            if any(name.lower() in self.markers for name in (*folders, *files)):
                return Path(folder)
        raise InputError(f"This is not {self.folder}: it has none of {', '.join(self.markers)}.")


def _hub_files(repository: str, revision: str) -> list[Remote]:
    """The parquet files of a dataset on the Hugging Face Hub, with the checksums that it lists."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{hub}/api/datasets/{repository}/tree/{revision}?recursive=true"
    with request(url) as response:
        try:
            files = {
                f["path"]: f["lfs"]["oid"]
                for f in response.json()
                if f["path"].endswith(".parquet")
            }
        except (ValueError, KeyError, TypeError):
            html = response.text.lstrip().startswith("<")
            what = "an HTML page" if html else "something else"
            raise RunError(f"{url} sent {what} in place of a list of files. {OTHERWISE}") from None
    if not files:
        raise RunError(f"{url} lists no parquet file. {OTHERWISE}")
    base = f"{hub}/datasets/{repository}/resolve/{revision}"
    # The local name keeps the path's words, which tell a shard's split.
    return [
        Remote(f"{base}/{path}", path.replace("/", "-").replace("\\", "-"), ("sha256", digest))
        for path, digest in sorted(files.items())
    ]


def _parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    try:
        table = ParquetFile(path)
        if missing := [name for name in columns if name not in table.schema_arrow.names]:
            raise InputError(
                f"{path.name} has no column {', '.join(missing)}. Is it the right file?"
            )
        with progress_bar(path.name, table.metadata.num_rows, 0, "image", show=True) as bar:
            for batch in table.iter_batches(256, columns=columns):
                yield from batch.to_pylist()
                bar.update(len(batch))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is cut off or damaged ({error}). Get it again.") from None


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _convert_pacs(files: list[Path], folder: Path) -> None:
    rows = (row for file in files for row in _parquet_rows(file, ["image", "domain", "label"]))
    for number, row in enumerate(rows):
        require_choice("domain of PACS", row["domain"], OFFICIAL_COUNTS["pacs"])
        label = dict(enumerate(PACS_CLASSES)).get(row["label"], row["label"])
        require_choice("class of PACS", label, PACS_CLASSES)
        content = row["image"]["bytes"]
        suffix = "png" if content.startswith(b"\x89PNG") else "jpg"
        _write(folder / row["domain"] / label / f"{number:05d}.{suffix}", content)


def _convert_camelyon17(files: list[Path], folder: Path) -> None:
    columns = [*wilds.PATCH_COLUMNS, "label", "slide", "center"]
    with (folder / "metadata.csv").open("w", newline="") as metadata:
        writer = csv.writer(metadata)
        writer.writerow(["", *wilds.PATCH_COLUMNS, "tumor", "slide", "center", "split"])
        rows = ((file, row) for file in files for row in _parquet_rows(file, ["image", *columns]))
        for number, (file, row) in enumerate(rows):
            patient, *rest = values = [int(row[name]) for name in columns]
            _write(folder / wilds.PATCH.format(*values), row["image"]["bytes"])
            # The mirror's "validation" holds both of WILDS' sets. Hospital 1 is the other one.
            split = int("validation" in file.name and row["center"] != 1)
            writer.writerow([number, f"{patient:03d}", *rest, split])


def _copy_mnist(files: list[Path], folder: Path) -> None:
    (folder / "raw").mkdir()
    for file in files:
        shutil.copy(file, folder / "raw")


def _mnist_files() -> list[Remote]:
    return [Remote(f"{MNIST_MIRROR}/{name}", name, ("md5", md5)) for name, md5 in MNIST.resources]


def _no_fmow() -> list[Remote]:
    raise InputError(f"FMoW has no source that is known to work. {OTHERWISE}")


def _unpack_first(files: list[Path], folder: Path) -> None:
    unpack(files[0], folder)


def _has_official_counts(name: str, folder: Path) -> bool:
    data = PUBLISHED[name].read(folder, False)
    present = {"/".join(parts) for parts in image_files(folder)}
    if missing := [path for path in data.listing.rows["path"] if path not in present]:
        raise InputError(
            f"{len(missing):,} of the listed images are missing, such as {missing[0]}."
        )
    return not data.name.endswith(PARTIAL)


def _images(
    name: str,
    remotes: Callable[[], list[Remote]],
    convert: Callable[[list[Path], Path], None],
    *markers: str,
) -> Source:
    lower = tuple(marker.lower() for marker in markers)
    return Source(
        PUBLISHED[name].folder, remotes, convert, lower, partial(_has_official_counts, name)
    )


SOURCES = {
    "mnist": Source(
        "MNIST",
        _mnist_files,
        _copy_mnist,
        ("raw",),
        lambda folder: bool(read_mnist(folder / "raw")),
    ),
    "pacs": _images(
        "pacs",
        partial(_hub_files, "flwrlabs/pacs", "394113073258ead631f617d2e13bb377c0715c4b"),
        _convert_pacs,
        *OFFICIAL_COUNTS["pacs"],
    ),
    "vlcs": _images(
        "vlcs",
        lambda: [Remote(VLCS_ARCHIVE, "VLCS.tar.gz")],
        _unpack_first,
        *OFFICIAL_COUNTS["vlcs"],
    ),
    "camelyon17": _images(
        "camelyon17",
        partial(
            _hub_files, "wltjr1007/Camelyon17-WILDS", "d784d5344ba6c967f83f9f3d9b2f1e2a4d6eb78f"
        ),
        _convert_camelyon17,
        "metadata.csv",
    ),
    "fmow-wilds": _images("fmow-wilds", _no_fmow, _unpack_first, "rgb_metadata.csv"),
}
