"""Does the package work on this machine's GPU? `make gpu-check`.

It needs no network and no dataset, and stops within 8 minutes. The checks are in gpu_checks.py.
They run in child processes, so a crash or a hang fails one check and the others go on.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_checks import ALONE, CHECKS, SLOW, Skipped

from mbdg_repro import InputError
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.loop import environment_of
from mbdg_repro.experiments.system import capacity

SHARED_END, TIMINGS_END = 0.7, 0.94
"""Shares of the time allowed: when the checks that share the GPU must be over, and the rest."""
MOST_AT_ONCE = 6


class Result(NamedTuple):
    name: str
    outcome: str
    note: str
    trace: str = ""


def check_here(names: Sequence[str], device: torch.device, results: Path) -> None:
    """The child. It ends early if an error has left the GPU unusable to this process."""
    logging.disable(logging.INFO)
    for name in names:
        try:
            result = Result(name, "passed", CHECKS[name](device))
        except Skipped as reason:
            result = Result(name, "skipped", str(reason))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            result = Result(name, "FAILED", cause, traceback.format_exc())
        with results.open("a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)
        print(f"{result.outcome}: {name}", flush=True)
        if device.type == "cuda":
            try:
                torch.cuda.synchronize(device)
            except RuntimeError:
                return


def check_in_children(names: Sequence[str], device: torch.device, deadline: float) -> list[Result]:
    """In one child, and in a new one whenever that ends with checks left."""
    done: list[Result] = []
    while (left := names[len(done) :]) and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (results := Path(folder, "results")).touch()
            command = [sys.executable, __file__, f"--device={device}", f"--child={results}", *left]
            environment = os.environ | {"MBDG_HOME": folder, "OMP_NUM_THREADS": "1"}
            with (log := Path(folder, "log")).open("wb") as errors:
                child = subprocess.Popen(command, env=environment, stdout=sys.stderr, stderr=errors)
            try:
                code = child.wait(deadline - time.monotonic())
                cause = f"Its process ended with code {code}."
            except subprocess.TimeoutExpired:
                child.kill()
                code, cause = child.wait(), "It ran out of time."
            new = [Result(*json.loads(line)) for line in results.read_text("utf-8").splitlines()]
            if len(new) < len(left) and (code or not new):
                new.append(
                    Result(left[len(new)], "FAILED", cause, log.read_text("utf-8", "replace"))
                )
            done += new
    return done + [Result(name, "FAILED", "No time was left to start it.") for name in left]


def check_all(names: Sequence[str], device: torch.device, allowed: float) -> list[Result]:
    shared_end, end = (time.monotonic() + share * allowed for share in (SHARED_END, TIMINGS_END))
    lanes = min(MOST_AT_ONCE, capacity())
    shared = sorted((name for name in names if name not in ALONE), key=lambda n: n not in SLOW)
    slow = [[name] for name in shared if name in SLOW and device.type == "cuda"]
    quick, spare = shared[len(slow) :], max(1, lanes - len(slow))
    with ThreadPoolExecutor(lanes) as pool:
        parts = pool.map(
            lambda part: check_in_children(part, device, shared_end),
            [*(quick[lane::spare] for lane in range(spare)), *slow],
        )
    timings = check_in_children([n for n in names if n in ALONE], device, end)
    results = [*(result for part in parts for result in part), *timings]
    return sorted(results, key=lambda result: names.index(result.name))


def report(results: Sequence[Result], device: torch.device, seconds: float) -> str:
    about, counts = environment_of(device), Counter(result.outcome for result in results)
    versions = ", ".join(f"{name} {version}" for name, version in about.versions.items())
    lines = [f"{about.device}, beside {about.processor} on {about.system}. {versions}.", ""]
    lines += [f"{each.outcome:8}{each.name:30} {each.note}".rstrip() for each in results]
    lines += [f"\n{each.name}:\n{each.trace}" for each in results if each.trace]
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return "\n".join([*lines, "", f"{tally}, in {seconds:.0f} s.", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="names from the report; by default, all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=8, help="the time allowed")
    parser.add_argument("--report", type=Path, default=Path("outputs", "gpu-check.txt"))
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given, started = parser.parse_args(), time.monotonic()
    if unknown := [name for name in given.checks if name not in CHECKS]:
        parser.error(f"There is no check {unknown[0]!r}. Choose from: {', '.join(CHECKS)}.")
    try:
        device = choose_device(given.device)
    except InputError as error:
        parser.error(str(error))
    if given.child:
        return check_here(given.checks, device, given.child)
    given.report.parent.mkdir(parents=True, exist_ok=True)
    results = check_all(given.checks or list(CHECKS), device, 60 * given.minutes)
    text = report(results, device, time.monotonic() - started)
    given.report.write_text(text, encoding="utf-8")
    print(f"{text}This report is in {given.report}.")
    sys.exit(any(result.outcome == "FAILED" for result in results))


if __name__ == "__main__":
    main()
