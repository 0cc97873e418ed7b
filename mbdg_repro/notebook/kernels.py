"""The kernels that a batch runs its notebooks in."""

import os
import tempfile
from pathlib import Path
from typing import Any, ClassVar

from ipykernel.kernelspec import make_ipkernel_cmd
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from mbdg_repro.core.loop import TO_TERMINAL
from mbdg_repro.notebook.parameters import RETRAIN

LONGEST_FOLDER = 70
"""In bytes. A socket's whole path ends at 103 on macOS, and at 107 on Linux."""


def _folder_for_sockets() -> str:
    """A cluster's TMPDIR may be too long for them."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= LONGEST_FOLDER else "/tmp"


class OwnKernel(AsyncKernelManager):
    """Starts this interpreter, whichever Python the user's "python3" kernel points to."""

    environment: ClassVar[dict[str, str]] = {TO_TERMINAL: "1"}

    def __init__(self, **options: Any) -> None:
        # Sockets in a private folder, where there are such: no other user can listen in.
        if os.name == "posix":
            self._sockets = tempfile.TemporaryDirectory(dir=_folder_for_sockets())
            options |= {"transport": "ipc", "ip": str(Path(self._sockets.name, "kernel"))}
        super().__init__(**options)

    @property
    def kernel_spec(self) -> KernelSpec:
        # Left uncaptured, the kernel's progress bars reach the terminal.
        options = ["--IPKernelApp.capture_fd_output=False"]
        # Shutting down interrupts the kernel, which it would sometimes log as an error.
        command = make_ipkernel_cmd(extra_arguments=[*options, "--log-level=CRITICAL"])
        return KernelSpec(argv=command, language="python", env=self.environment)


class SharingKernel(OwnKernel):
    """A kernel with one thread. Each of several at once would otherwise take every core."""

    environment = OwnKernel.environment | {"OMP_NUM_THREADS": "1"}


class RetrainingKernel(OwnKernel):
    environment = OwnKernel.environment | {RETRAIN: "1"}
