"""Files over HTTP, with resume, and from the Hugging Face Hub. A failure names its cause."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import requests
from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError, ReadTimeoutError

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.progress import progress_bar

STALL_SECONDS = 60.0
BUSY = (429, 502, 503, 504)
RETRIES, BACKOFF_SECONDS = 8, 1.0
"""A host that names no time is asked again after waits that double, for four minutes in all."""
BLOCK = 2**20
OTHERWISE = "If you have the data, install it with --archive FILE, or name a mirror with --url."
RESUME = "Run the same command to go on from there."


@dataclass(frozen=True)
class Remote:
    url: str
    name: str
    checksum: tuple[str, str] | None = None
    """The name of a hash in hashlib, and the file's digest."""


@cache
def _session() -> requests.Session:
    """It keeps its connections, and waits for a busy host as long as that asks."""
    retries = Retry(
        connect=0,
        read=False,
        other=0,
        status=RETRIES,
        status_forcelist=BUSY,
        backoff_factor=BACKOFF_SECONDS,
        raise_on_status=False,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retries))
    return session


@contextmanager
def _request(url: str, headers: dict[str, str] | None = None) -> Iterator[requests.Response]:
    """A streamed GET that succeeded, or a 416 to a request for a range."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url!r} is not an http or https address. For a file, use --archive.")
    headers = {"Accept-Encoding": "identity"} | (headers or {})
    try:
        with _session().get(url, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
            if not response.ok and not (response.status_code == 416 and "Range" in headers):
                status = f"{response.status_code} {response.reason}"
                later = "Wait a while. Running the same command again resumes."
                remedy = later if response.status_code in BUSY else OTHERWISE
                raise RunError(f"{url} answered {status}. {remedy}")
            yield response
    except (requests.Timeout, ReadTimeoutError):
        raise RunError(f"{url} stalled: no data for {STALL_SECONDS:g} seconds. {RESUME}") from None
    except HTTPError:
        raise RunError(f"The transfer from {url} was cut off. {RESUME}") from None
    except requests.RequestException as error:
        raise RunError(f"Cannot reach {url}: {error}. {OTHERWISE}") from None


def fetch(remote: Remote, folder: Path, show: bool = True) -> Path:
    """The file in `folder`. Until it is whole and verified it has another name."""
    folder = folder / hashlib.sha256(remote.url.encode()).hexdigest()[:12]
    folder.mkdir(exist_ok=True)
    path = folder / remote.name
    partial = folder / "partial"
    if path.is_file():
        return path
    _receive(remote, partial, folder / "version", show)
    if remote.checksum is not None:
        _verify(partial, remote.url, *remote.checksum)
    return partial.replace(path)


def fetch_from_hub(repository: str, revision: str, folder: Path) -> list[Path]:
    """A dataset's parquet files, checked against the checksums that the Hub lists."""
    hub = HfApi(os.environ.get("HF_ENDPOINT"))
    files = []
    where: dict[str, Any] = {"repo_id": repository, "revision": revision, "repo_type": "dataset"}
    try:
        for entry in hub.list_repo_tree(recursive=True, **where):
            if isinstance(entry, RepoFile) and entry.lfs and entry.path.endswith(".parquet"):
                # The local name keeps the path's words, which tell a shard's split.
                path = folder / re.sub(r"[/\\]", "-", entry.path)
                files.append(path)
                if not path.is_file():
                    got = hub.hf_hub_download(
                        filename=entry.path, local_dir=folder / "hub", **where
                    )
                    _verify(Path(str(got)), repository, "sha256", entry.lfs.sha256)
                    Path(str(got)).replace(path)
    except RunError:
        raise
    except Exception as error:  # The Hub's client and the HTTP library under it have their own.
        reason = " ".join(str(error).split()).rstrip(".")
        raise RunError(
            f"Cannot get {repository} from {hub.endpoint}: {reason}. {OTHERWISE}"
        ) from None
    if not files:
        raise RunError(f"{repository} has no parquet file. {OTHERWISE}")
    return sorted(files)


def _verify(path: Path, origin: str, kind: str, expected: str) -> None:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, kind).hexdigest()
    if digest != expected:
        path.unlink()
        raise RunError(
            f"{origin} sent a file with the wrong checksum ({kind} {digest}, expected "
            f"{expected}). It was deleted. {OTHERWISE}"
        )


def _receive(remote: Remote, partial: Path, version: Path, show: bool) -> None:
    have = partial.stat().st_size if partial.is_file() else 0
    headers = {"Range": f"bytes={have}-"} if have else {}
    known = version.read_text() if have and version.is_file() else ""
    if known:
        headers["If-Range"] = known
    with _request(remote.url, headers) as response:
        span = response.headers.get("Content-Range", "")
        if response.status_code == 416 and span == f"bytes */{have}":
            return
        if response.status_code == 200:
            have = 0
        elif not span.startswith(f"bytes {have}-"):
            partial.unlink(missing_ok=True)
            raise RunError(f"{remote.url} cannot resume. Run the same command to start afresh.")
        block = response.raw.read1(BLOCK)
        _refuse_a_web_page(remote.url, response, b"" if have else block)
        version.write_text(response.headers.get("ETag", response.headers.get("Last-Modified", "")))
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdecimal() else None
        bar = progress_bar(remote.name, total, have, "B", show)
        with partial.open("ab" if have else "wb") as file, bar:
            while block:
                bar.update(file.write(block))
                block = response.raw.read1(BLOCK)
    if total is not None and partial.stat().st_size < total:
        raise RunError(f"The transfer from {remote.url} was cut off. {RESUME}")


def _refuse_a_web_page(url: str, response: requests.Response, start: bytes) -> None:
    labelled = response.headers.get("Content-Type", "").startswith("text/html")
    if labelled or re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)", start, re.I):
        title = re.search(rb"<title>([^<]{1,100})", start, re.I)
        saying = f" titled {title[1].decode(errors='replace').strip()!r}" if title else ""
        raise RunError(
            f"{url} sent an HTML page{saying} in place of the file. The host may want a sign-in, "
            f"or be over its quota. {OTHERWISE}"
        )
