"""Progress bars with the time left, for terminals, logs and JupyterLab."""

import os
import sys
import threading
from typing import Any

from tqdm import tqdm

TO_TERMINAL = "MBDG_PROGRESS_TO_TERMINAL"
"""Set for the kernels that `reproduce` starts, whose notebook nobody is watching."""


def progress_bar(
    description: str, total: int | None, done: int, unit: str, show: bool
) -> "tqdm[Any]":
    options: dict[str, Any] = dict(desc=description, total=total, initial=done, unit=unit)
    options["unit_scale"] = unit == "B"
    if os.environ.get(TO_TERMINAL) and not hasattr(tqdm, "_lock"):
        # tqdm's own lock is a semaphore, which Python reports as leaked when the kernel is ended.
        tqdm.set_lock(threading.RLock())
    if not show:
        return tqdm(disable=True)
    if _in_a_kernel() and not os.environ.get(TO_TERMINAL):
        from tqdm.notebook import tqdm as widget

        return widget(mininterval=1, smoothing=0.05, **options)
    terminal = sys.__stderr__ if os.environ.get(TO_TERMINAL) else sys.stderr
    interval = 0.5 if terminal is not None and terminal.isatty() else 30
    return tqdm(file=terminal, mininterval=interval, maxinterval=60, smoothing=0.05, **options)


def _in_a_kernel() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
