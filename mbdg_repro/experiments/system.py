"""What the package asks of the machine: folders, safe writes, cores and a terminal."""

import json
import os
import platform
import signal
import subprocess
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from platformdirs import user_data_path

from mbdg_repro import __version__
from mbdg_repro.core.errors import RunError
from mbdg_repro.experiments.failures import unreadable

NAME = "mbdg-repro"
PACKAGE = Path(__file__).resolve().parents[1]
LIBRARIES = ("torch", "torchvision", "numpy", "pillow")
PARTIAL = ".partial"
PathLike = str | os.PathLike[str]
BYTES_A_WORKER = 2 * 2**30
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def data_folder() -> Path:
    """Datasets. Only read, so it may be read-only."""
    return _from_environment("MBDG_DATA", user_data_path(NAME) / "data")


def home_folder() -> Path:
    """Runs and caches."""
    return _from_environment("MBDG_HOME", user_data_path(NAME))


def checkout() -> Path | None:
    """The source checkout that the package runs from, or None if it was installed from a wheel."""
    return None if (PACKAGE / "bundled").is_dir() else PACKAGE.parent


def bundled(folder: str) -> Path:
    """The project's `notebooks` or `figures`, in the checkout or inside the installed package."""
    return (checkout() or PACKAGE / "bundled") / folder


def default_outputs(profile: str) -> Path:
    """Executed notebooks, and figures."""
    return (checkout() or Path.cwd()) / "outputs" / profile


def default_figures(profile: str) -> Path | None:
    """Where a notebook writes unless told otherwise. At the smoke profile it writes nothing."""
    return None if profile == "smoke" else default_outputs(profile) / "figures"


def committed_figures() -> Path:
    """The project's `figures`. Only `reproduce --profile laptop` writes there."""
    return (checkout() or Path.cwd()) / "figures"


def staging_folder(notebook: str) -> Path:
    """Where a notebook writes what will replace its folder of `figures`, if it is complete."""
    return committed_figures() / ".staging" / notebook


def _from_environment(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def bytes_in(folder: Path) -> int:
    """The size of the files below a folder, if it is there."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A running run drops its older checkpoints.
                size += Path(parent, name).stat().st_size
    return size


def read_stored(path: Path) -> bytes | None:
    """A file's bytes, or None if there is no such file. No other error passes for that."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with writing_atomically(path) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Everything saved before is kept. "
            "Make room or allow writing there, then run the same command to go on."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def deferring_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, and a second one interrupts as usual."""
    asked = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (in_main_thread and usual is signal.default_int_handler):
        yield asked
        return

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, usual)


def capacity() -> int:
    """How many workers fit: by the cores, the threads of each process, and the memory."""
    from joblib import cpu_count  # It counts a container's quota, and is slow to import.

    threads = os.environ.get("OMP_NUM_THREADS", "")
    by_cores = cpu_count() // max(1, int(threads) if threads.isdecimal() else 1)
    by_memory = [limit // BYTES_A_WORKER for limit in _memory_limits()]
    return max(1, min([by_cores, *by_memory]))


def _memory_limits() -> Iterator[int]:
    """The machine's, and those of the container or the cluster's job that this process is in."""
    if hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for line in _text_if_any(OWN_CGROUPS).splitlines():
        group = PurePosixPath(line.split(":", 2)[-1].lstrip("/"))
        for place in (group, *group.parents):
            second = CGROUPS / place / "memory.max"
            first = CGROUPS / "memory" / place / "memory.limit_in_bytes"
            limits = (_text_if_any(file).strip() for file in (second, first))
            yield from (int(limit) for limit in limits if limit.isdecimal())


def _text_if_any(file: Path) -> str:
    return file.read_text() if os.path.isfile(file) else ""  # noqa: PTH113  (never raises)


def describe_machine() -> dict[str, Any]:
    """The code and hardware that a run uses. No path, user or host name is among them."""
    commit, modified = _commit()
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return {
        "versions": {"python": platform.python_version(), NAME: __version__, **versions},
        "commit": commit,
        "modified": modified,
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
    }


def _commit() -> tuple[str | None, bool | None]:
    """The package's commit, from git in a checkout, or from what pip noted when it installed."""
    root = checkout()
    if root is None or not (root / ".git").exists():
        noted = (
            distribution.read_text("direct_url.json")
            for distribution in metadata.distributions(name=NAME)
        )
        origin = next(noted, None) or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id"), None
    try:
        return _git("rev-parse", "HEAD"), bool(_git("status", "--porcelain", "."))
    except (OSError, subprocess.CalledProcessError):
        return None, None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _processor() -> str:
    lines = _text_if_any(Path("/proc/cpuinfo")).splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
