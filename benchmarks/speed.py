"""Time and memory of steps, whole runs, a sweep and the command line: `make bench`.

    python benchmarks/speed.py [PART]... [--domainbed CHECKOUT] [--device D]

Run it on an idle machine. It needs MNIST and PACS under MBDG_DATA, and skips what it lacks. Every
measurement is a process of its own, with an empty store.
"""

import argparse
import csv
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mbdg_repro.experiments.profiles import profile_settings
from mbdg_repro.experiments.system import data_folder

COMMAND = [sys.executable, "-m", "mbdg_repro"]
PARTS = ("steps", "feeding", "run", "pacs", "sweep", "commands")
DIGITS = "--profile paper --set evaluate_every=0"
ERM = f"colored-mnist --hold-out=-90% --algorithm erm {DIGITS}"
MBDG = f"colored-mnist --hold-out=-90% --algorithm mbdg {DIGITS} --set transformation=known"
RUNS = {
    "ERM, digits": ERM,
    "MBDG, digits": MBDG,
    "ERM, float32": f"{ERM} --set precision=float32",
    "MBDG, float32": f"{MBDG} --set precision=float32",
    "MUNIT, digits": "colored-mnist --hold-out=-90% --algorithm munit --profile paper",
    "DDG, digits": f"rotated-mnist --hold-out=0 --algorithm ddg {DIGITS}",
    "ERM, PACS": "pacs --hold-out=sketch --algorithm erm --profile {images}",
    "MBDG, PACS": "pacs --hold-out=sketch --algorithm mbdg --profile {images} "
    "--set generator.steps=1",
}


@dataclass(frozen=True)
class Process:
    seconds: float
    megabytes: float
    """The peak resident memory."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.megabytes:.0f} MB"


def timed(command: Sequence[object], home: Path, extra: Mapping[str, str] | None = None) -> Process:
    environment = os.environ | {
        "MBDG_HOME": str(home),
        "MBDG_DATA": str(data_folder()),
        **(extra or {}),
    }
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        child = subprocess.Popen(
            [*map(str, command)], stdout=output, stderr=errors, env=environment
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, status
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read())
        return Process(
            seconds, usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10), output.read()
        )


def has(folder: str) -> bool:
    if not (found := (data_folder() / folder).is_dir()):
        print(f"Skipped: needs {folder} under MBDG_DATA.")
    return found


def steps(home: Path, given: argparse.Namespace) -> None:
    probe = [sys.executable, Path(__file__).with_name("step_probe.py")]
    machine = json.loads(timed([*probe, "machine", given.device], home).output)
    print(f"{machine['name']}: {machine['flops'] / 1e9:.0f} GFLOP/s in a float32 matrix product")
    images, count = ("laptop", 20) if machine["is_cpu"] else ("paper", 1000)
    print(f"{count} steps. Digits at the paper profile, and PACS at the {images} profile.")
    print(f"{'':14} step (ms) floor (ms) ÷ floor  data run (s)    MB GPU MB")
    medians = {}
    for name, arguments in RUNS.items():
        if not has("PACS" if "PACS" in name else "MNIST"):
            continue
        options = [*arguments.format(images=images).split(), "--set", f"steps={count}"]
        process = timed([*probe, "train", *options, "--device", given.device], home)
        row = json.loads(process.output.splitlines()[-1])
        medians[name], floor = row["step"], row["flop"] / machine["flops"]
        print(
            f"{name:14}{1e3 * row['step']:10.1f}{1e3 * floor:11.1f}{row['step'] / floor:8.2f}"
            f"{row['data']:6.1%}{process.seconds - row['counting']:8.1f}{process.megabytes:6.0f}"
            f"{row['gpu_bytes'] / 2**20:7.0f}"
        )
    for kind in ("digits", "float32"):
        if erm := medians.get(f"ERM, {kind}"):
            print(f"MBDG's step ÷ ERM's, {kind}: {medians[f'MBDG, {kind}'] / erm:.2f}")


def feeding(home: Path, given: argparse.Namespace) -> None:
    if has("PACS"):
        print(timed([sys.executable, Path(__file__).with_name("feeding.py")], home).output, end="")


def run(home: Path, given: argparse.Namespace) -> None:
    """ERM on ColoredMNIST: the paper's network and batch, and a checkpoint every 100 steps."""
    if not has("MNIST"):
        return
    options = ["colored-mnist", "--hold-out=-90%", "--profile=paper", f"--set=steps={given.steps}"]
    ours = our_run(options, home, given)
    print(f"Ours on ColoredMNIST, {given.steps} steps: {ours}")
    if given.domainbed:
        options = ["--dataset=ColoredMNIST", "--test_envs=2", "--checkpoint_freq=100"]
        options += [f"--steps={given.steps}", f"--data_dir={unpacked_mnist(home)}"]
        run_domainbed(28, options, home, given, ours)
    print_scores(home, "-90%")


def pacs(home: Path, given: argparse.Namespace) -> None:
    """ERM on PACS at the laptop profile. DomainBed has no setting that freezes stages."""
    if not has("PACS"):
        return
    ours = our_run(["pacs", "--hold-out=sketch", "--profile=laptop"], home, given)
    print(f"Ours on PACS, decoding included: {ours}")
    if given.domainbed:
        laptop = profile_settings("laptop", ["images"], ["classifier"])
        hyperparameters = {
            "resnet18": True,
            "resnet50_augmix": False,
            "freeze_bn": True,
            "batch_size": laptop["images_per_step"] // 3,
        }
        options = ["--dataset=PACS", "--test_envs=3", f"--hparams={json.dumps(hyperparameters)}"]
        options += [f"--steps={laptop['steps']}", f"--data_dir={data_folder()}"]
        run_domainbed(laptop["pixels"], options, home, given, ours)
    print_scores(home, "sketch")


def our_run(options: Sequence[str], home: Path, given: argparse.Namespace) -> Process:
    command = [*COMMAND, "train", *options, "--algorithm=erm", f"--device={given.device}"]
    return timed([*command, *(f"--set={each}" for each in given.set)], home)


def run_domainbed(
    pixels: int, options: Sequence[str], home: Path, given: argparse.Namespace, ours: Process
) -> None:
    output = home / "domainbed"
    command = [sys.executable, Path(__file__).with_name("domainbed_probe.py"), pixels, *options]
    variables = {"PYTHONPATH": given.domainbed}
    if given.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    theirs = timed([*command, "--algorithm=ERM", f"--output_dir={output}"], home, variables)
    rows = map(json.loads, (output / "results.jsonl").read_text().splitlines())
    step = statistics.median(row["step_time"] for row in rows if row["step"])
    print(f"DomainBed: {theirs}, step {step:.4f} s")
    print(f"DomainBed's time ÷ ours: {theirs.seconds / ours.seconds:.2f}")


def print_scores(home: Path, domain: str) -> None:
    for folder in (home, *home.glob("domainbed")):
        table = timed(
            [*COMMAND, "table", folder, "--selection=training-domain", "--format=csv"], home
        )
        for row in csv.DictReader(table.output.splitlines()):
            if row["domain"] == domain:
                print(f"{'Ours' if folder == home else 'DomainBed'} on {domain}: {row['mean']}%")


def unpacked_mnist(home: Path) -> Path:
    """torchvision would go to the network for files that are only there packed."""
    (raw := home / "data" / "MNIST" / "raw").mkdir(parents=True)
    for file in (data_folder() / "MNIST" / "raw").glob("*ubyte*"):
        content = file.read_bytes()
        (raw / file.stem).write_bytes(gzip.decompress(content) if file.suffix == ".gz" else content)
    return home / "data"


def sweep(home: Path, given: argparse.Namespace) -> None:
    """The runs' own time tells a sweep's overhead from cores that slow each other."""
    options = "colored-mnist-5k --algorithm erm --selection training-domain --draws 1 --trials 4"
    seconds, training = [], []
    for workers in (1, 2):
        command = [
            *COMMAND,
            "sweep",
            *options.split(),
            f"--workers={workers}",
            f"--device={given.device}",
        ]
        seconds.append(timed(command, home / str(workers), {"OMP_NUM_THREADS": "1"}).seconds)
        records = (home / str(workers)).glob("runs/*/record.json")
        training.append(sum(json.loads(file.read_bytes())["seconds"] for file in records))
    one, two = seconds
    print(f"12 laptop runs: {one:.0f} s with one worker, {two:.0f} s with two: {one / two:.2f}×")
    print("Inside the runs: {:.0f} s with one worker, {:.0f} s with two.".format(*training))


def commands(home: Path, given: argparse.Namespace) -> None:
    options = "colored-mnist-5k --algorithm erm --selection oracle --profile smoke"
    timed([*COMMAND, "sweep", *options.split()], home)
    for name, arguments in {"--help": ["--help"], "table of 12 runs": ["table", home]}.items():
        times = [timed([*COMMAND, *arguments], home).seconds for _ in range(5)]
        print(f"{name}: {statistics.median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--domainbed", help="the path of a DomainBed checkout, to time as well")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=1001, help="of the whole run on digits")
    parser.add_argument("--set", action="append", default=[], help="a setting of our whole runs")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}")
    if given.domainbed and not Path(given.domainbed, "domainbed", "scripts", "train.py").is_file():
        parser.error(f"{given.domainbed} is no DomainBed checkout")
    sys.stdout.reconfigure(line_buffering=True)
    for name, part in zip(PARTS, (steps, feeding, run, pacs, sweep, commands), strict=True):
        if name in (given.parts or PARTS):
            with tempfile.TemporaryDirectory() as home:
                part(Path(home), given)
            print()


if __name__ == "__main__":
    main()
