"""The store's folders under MBDG_HOME. They are their owner's alone, until the owner shares them.

MBDG_HOME itself may be a folder that has other uses, so only one that we create is closed.
"""

import logging
import stat
from contextlib import suppress
from pathlib import Path

from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.system import home_folder

log = logging.getLogger(__name__)

RUNS, PRIVATE, CACHE, DATASETS, SLURM = "runs", "private", "cache", "datasets", "slurm"
OF_A_GROUP = stat.S_ISGID | stat.S_IWGRP
"""The mode of a folder that was set up for a group to work in."""


def store_folder(name: str) -> Path:
    """One of the five, ready to be written. A new one is as open as `private` is."""
    home = home_folder()
    try:
        if not (home / PRIVATE).is_dir():
            _close(home)
        (home / name).mkdir(stat.S_IMODE((home / PRIVATE).stat().st_mode), exist_ok=True)
    except OSError as error:
        raise unwritable_home(home / name, error) from error
    return home / name


def _close(home: Path) -> None:
    """Once, in a new store or in one from before format 3. So what is shared later stays so."""
    home.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    allowed = stat.S_IRWXU | stat.S_ISGID
    if home.stat().st_mode & OF_A_GROUP == OF_A_GROUP:
        allowed |= stat.S_IRWXG
    for name in (RUNS, CACHE, DATASETS, SLURM):
        with suppress(FileNotFoundError, PermissionError):  # It may be a colleague's.
            mode = stat.S_IMODE((home / name).stat().st_mode)
            if mode & ~allowed:
                (home / name).chmod(mode & allowed)
                log.warning("%s is now closed to other users. chmod shares it.", home / name)
    (home / PRIVATE).mkdir(allowed, exist_ok=True)
