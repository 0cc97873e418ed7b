"""The store's folders under MBDG_HOME. They are their owner's alone, until the owner shares them.

MBDG_HOME and the folders in it may have other uses, so only what the store made is closed.
"""

import logging
import re
import stat
from contextlib import suppress
from pathlib import Path

from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.system import home_folder

log = logging.getLogger(__name__)

RUNS, PRIVATE, CACHE, DATASETS, SLURM = "runs", "private", "cache", "datasets", "slurm"
OF_A_GROUP = stat.S_ISGID | stat.S_IWGRP
"""The mode of a folder that was set up for a group to work in."""
ENTRIES = {
    RUNS: re.compile(r".+-[0-9a-f]{16}"),
    CACHE: re.compile(r"[0-9a-f]{16}|features|transformations"),
    DATASETS: re.compile(r"[0-9a-f]{16}|tmp\w+\.partial"),
    SLURM: re.compile(r"lock|\d+_.+|\.submission_file_.+"),
}
"""The names that the store gives to what it puts in each folder."""


def store_folder(name: str, entry: str = "") -> Path:
    """One of the five folders, or an `entry` of it, ready to be written.

    What is new is as open as `private` is, even inside a folder that a team shares.
    """
    home = home_folder()
    try:
        if not (home / PRIVATE).is_dir():
            _close(home)
        allowed = stat.S_IMODE((home / PRIVATE).stat().st_mode)
        (home / name).mkdir(allowed, exist_ok=True)
        is_more_open = (home / name).stat().st_mode & 0o777 & ~allowed
        (home / name / entry).mkdir(allowed if is_more_open else 0o777, exist_ok=True)
    except OSError as error:
        raise unwritable_home(home / name / entry, error) from error
    return home / name / entry


def _close(home: Path) -> None:
    """Close a new store, or one from before format 3, once. What is shared later stays so."""
    home.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    allowed = stat.S_IRWXU | stat.S_ISGID
    if home.stat().st_mode & OF_A_GROUP == OF_A_GROUP:
        allowed |= stat.S_IRWXG
    for name, pattern in ENTRIES.items():
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # Or a colleague's.
            entries = list((home / name).iterdir())
            ours = [entry for entry in entries if pattern.fullmatch(entry.name)]
            for place in [home / name] if ours and ours == entries else ours:
                mode = stat.S_IMODE(place.stat().st_mode)
                if mode & ~allowed:
                    place.chmod(mode & allowed)
                    log.warning("%s is now closed to other users. chmod shares it.", place)
    (home / PRIVATE).mkdir(allowed, exist_ok=True)
