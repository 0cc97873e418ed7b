"""Files over HTTP, with resume, and from the Hugging Face Hub. A failure names its cause."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import requests
from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader, ProtocolError, ReadTimeoutError

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.loop import progress_bar

log = logging.getLogger(__name__)

STALL_SECONDS = 60.0
BUSY = (429, 502, 503, 504)
RETRIES, BACKOFF_SECONDS = 8, 1.0
"""A host that names no time is asked again after waits that double, for four minutes in all."""
LONGEST_WAIT = 300
"""In seconds. If a host asks for more, the download stops and says so."""
DROPS = 3
"""The most times that a dropped connection is made again."""
BLOCK = 2**20
OTHERWISE = "If you have the data, install it with --archive FILE, or name a mirror with --url."
RESUME = "Run the same command to go on from there."


@dataclass(frozen=True)
class Remote:
    url: str
    name: str
    checksum: tuple[str, str] | None = None
    """The name of a hash in hashlib, and the file's digest."""


class BusyError(RunError):
    """The host asks us to come back later, after `seconds` if it names a time."""

    def __init__(self, answer: str, response: requests.Response) -> None:
        self.answer = answer
        self.seconds: float | None = None
        with suppress(KeyError, InvalidHeader):
            self.seconds = Retry().parse_retry_after(response.headers["Retry-After"])
        super().__init__(f"{answer}. Wait a while. Running the same command again resumes.")


class DroppedError(RunError):
    """The connection ended before the whole file had arrived."""

    def __init__(self, url: str) -> None:
        super().__init__(f"The transfer from {url} was cut off. {RESUME}")


@cache
def _session() -> requests.Session:
    """One session keeps its connections from file to file."""
    return requests.Session()


@contextmanager
def _request(url: str, headers: dict[str, str]) -> Iterator[requests.Response]:
    """A streamed GET that succeeded, or a 416 to a request for a range."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url!r} is not an http or https address. For a file, use --archive.")
    headers = {"Accept-Encoding": "identity"} | headers
    try:
        with _session().get(url, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
            answer = f"{url} answered {response.status_code} {response.reason}"
            if response.status_code in BUSY:
                raise BusyError(answer, response)
            if not response.ok and not (response.status_code == 416 and "Range" in headers):
                raise RunError(f"{answer}. {OTHERWISE}")
            yield response
    except (requests.Timeout, ReadTimeoutError):
        raise RunError(f"{url} stalled: no data for {STALL_SECONDS:g} seconds. {RESUME}") from None
    except HTTPError:
        raise DroppedError(url) from None
    except requests.RequestException as error:
        if any(isinstance(cause, ProtocolError) for cause in error.args):
            raise DroppedError(url) from None
        raise RunError(f"Cannot reach {url}: {error}. {OTHERWISE}") from None


def fetch(remote: Remote, folder: Path, show: bool = True) -> Path:
    """The file in `folder`. Until it is whole and verified it has another name."""
    folder = folder / hashlib.sha256(remote.url.encode()).hexdigest()[:12]
    folder.mkdir(exist_ok=True)
    path = folder / remote.name
    partial = folder / "partial"
    if path.is_file():
        return path
    _receive_patiently(remote, partial, folder / "version", show)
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


def _receive_patiently(remote: Remote, partial: Path, version: Path, show: bool) -> None:
    """Wait for a busy host, and connect again after a dropped connection."""
    waits = 0
    drops = 0
    while True:
        try:
            return _receive(remote, partial, version, show)
        except DroppedError:
            drops += 1
            if drops > DROPS:
                raise
            log.warning("The connection to %s dropped. Connecting again.", remote.url)
        except BusyError as busy:
            seconds = BACKOFF_SECONDS * 2**waits if busy.seconds is None else busy.seconds
            waits += 1
            if waits > RETRIES or seconds > LONGEST_WAIT:
                raise
            log.warning("%s. Waiting for %.0f seconds.", busy.answer, seconds)
            time.sleep(seconds)


def _receive(remote: Remote, partial: Path, version: Path, show: bool) -> None:
    """Download to `partial`. It resumes only if a version or a checksum vouches for the file."""
    known = version.read_text() if version.is_file() else ""
    can_resume = partial.is_file() and bool(known or remote.checksum)
    have = partial.stat().st_size if can_resume else 0
    headers = {"Range": f"bytes={have}-"} if have else {}
    if have and known:
        headers["If-Range"] = known
    with _request(remote.url, headers) as response:
        current = response.headers.get("ETag", response.headers.get("Last-Modified", ""))
        span = response.headers.get("Content-Range", "")
        is_unchanged = current == known or remote.checksum is not None
        if response.status_code == 200:
            have = 0
        elif is_unchanged and response.status_code == 416 and span == f"bytes */{have}":
            return
        elif not (is_unchanged and span.startswith(f"bytes {have}-")):
            partial.unlink(missing_ok=True)
            raise DroppedError(remote.url)
        block = response.raw.read1(BLOCK)
        _refuse_a_web_page(remote.url, response, b"" if have else block)
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdecimal() else None
        bar = progress_bar(remote.name, total, have, "B", show)
        with partial.open("ab" if have else "wb") as file, bar:
            version.write_text(current)
            while block:
                bar.update(file.write(block))
                block = response.raw.read1(BLOCK)
    if total is not None and partial.stat().st_size < total:
        raise DroppedError(remote.url)


def _refuse_a_web_page(url: str, response: requests.Response, start: bytes) -> None:
    labelled = response.headers.get("Content-Type", "").startswith("text/html")
    if labelled or re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)", start, re.I):
        title = re.search(rb"<title>([^<]{1,100})", start, re.I)
        saying = f" titled {title[1].decode(errors='replace').strip()!r}" if title else ""
        raise RunError(
            f"{url} sent an HTML page{saying} in place of the file. The host may want a sign-in, "
            f"or be over its quota. {OTHERWISE}"
        )
