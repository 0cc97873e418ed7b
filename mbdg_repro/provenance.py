"""The code and hardware that a run used. No path, user or host name is recorded."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from mbdg_repro.locations import PACKAGE, checkout
from mbdg_repro.record import Environment

LIBRARIES = ("mbdg-repro", "torch", "torchvision", "numpy", "pillow")


def describe_environment(device: torch.device, first_step: int) -> Environment:
    commit, modified = _commit()
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return Environment(
        first_step=first_step,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"python": platform.python_version(), **versions},
        commit=commit,
        modified=modified,
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        threads=torch.get_num_threads(),
    )


def _commit() -> tuple[str | None, bool | None]:
    """From git in a checkout, or from what pip noted when it installed from a repository."""
    root = checkout()
    if root is None or not (root / ".git").exists():
        origin = metadata.distribution("mbdg-repro").read_text("direct_url.json") or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id"), None
    try:
        return _git("rev-parse", "HEAD"), bool(_git("status", "--porcelain", "."))
    except (OSError, subprocess.CalledProcessError):
        return None, None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.is_file() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
