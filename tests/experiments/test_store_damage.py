"""Kills, full disks, damaged files, two processes and NaN."""

import errno
import io
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from helpers import first_steps, interrupt, outcome, small, train
from warm import python

import mbdg_repro
from mbdg_repro import DivergedError, InputError, RunError
from mbdg_repro.core.methods import mbdg
from mbdg_repro.experiments.runs import loop
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder

CHILD = """
import os, pathlib, signal, sys
import mbdg_repro
from mbdg_repro.experiments.store import checkpoints

spec, victim = mbdg_repro.RunSpec.model_validate_json(sys.argv[1]), sys.argv[2]
checkpoints.CHECKPOINT_SECONDS = 0
rename = pathlib.Path.replace

def die_while_saving(partial, path):
    if path.name == victim:
        partial.write_bytes(partial.read_bytes()[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(partial, path)

pathlib.Path.replace = die_while_saving
run = mbdg_repro.train(spec, mbdg_repro.load(spec.dataset), device="cpu", progress=False)
print(run.record.model_dump_json())
"""


@pytest.fixture(autouse=True)
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)


def flip_a_bit(path):
    """In the bytes of a weight, where a reader that skips checksums notices nothing."""
    weights = max(torch.load(path)["weights"].values(), key=torch.numel)
    content = bytearray(path.read_bytes())
    content[content.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("victim", "resumes_at"),
    [("checkpoint-000000003.pt", 2), ("weights.pt", 5), ("record.json", 5)],
)
def test_a_process_killed_while_saving_resumes_exactly(colored, new_home, victim, resumes_at):
    spec = small(colored, "mbdg", transformation="known")
    unbroken = train(spec, colored)
    new_home()
    assert python("-c", CHILD, spec.model_dump_json(), victim).returncode == -signal.SIGKILL
    resumed = train(spec, colored)
    assert first_steps(resumed) == [0, resumes_at]
    assert outcome(resumed) == outcome(unbroken)
    assert {path.name for path in resumed.path.iterdir()} - {"lock"} == {
        "record.json",
        "weights.pt",
    }


def test_two_processes_share_one_run(colored, new_home):
    spec = small(colored, "mbdg", steps=40)
    with ThreadPoolExecutor(2) as pool:
        children = list(pool.map(lambda _: python("-c", CHILD, spec.model_dump_json(), ""), "ab"))
    first, second = (json.loads(child.stdout) for child in children)
    assert first == second
    assert len(first["environments"]) == 1
    new_home()
    assert train(spec, colored).record.weights_sha256 == first["weights_sha256"]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"PK")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(colored, new_home, damage):
    spec = small(colored, "erm")
    unbroken = train(spec, colored)
    new_home()
    damage(interrupt(spec, colored, at=4).checkpoint_files()[0])
    resumed = train(spec, colored)
    assert first_steps(resumed) == [0, 3]
    assert outcome(resumed) == outcome(unbroken)


@pytest.mark.parametrize("finished", [False, True])
def test_a_passing_read_error_loses_nothing(colored, monkeypatch, finished):
    spec = small(colored, "erm")
    path = train(spec, colored).path if finished else interrupt(spec, colored, at=4).path
    before = {file: file.read_bytes() for file in path.glob("*.*")}

    def failing(file, *arguments, open_file=io.open, **options):
        if str(file).endswith(".pt"):
            raise OSError(errno.EIO, "Input/output error")
        return open_file(file, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(io, "open", failing)
        with pytest.raises(RunError, match="Input/output error"):
            train(spec, colored)
    assert {file: file.read_bytes() for file in path.glob("*.*")} == before
    assert first_steps(train(spec, colored)) == ([0] if finished else [0, 4])


def test_a_damaged_list_of_training_images_stops_a_score_until_it_is_mended(folder):
    run = mbdg_repro.fit(folder, "erm", "night", profile="smoke")
    stored = RunFolder(run.path)
    for file in (stored.images_file, stored.site_file):
        file.write_bytes(file.read_bytes()[:-99])
    part = shutil.copytree(folder / "day", folder.with_name("part"))
    with pytest.raises(InputError, match="is damaged"):
        run.evaluate(part)
    assert mbdg_repro.fit(folder, "erm", "night", profile="smoke") == run
    assert run.evaluate(part)["images"].item() == 2 and checkpoints.load(stored.site_file)


def test_any_changed_digit_of_a_record_is_noticed(colored):
    run = train(small(colored, "erm"), colored)
    stored = RunFolder(run.path)
    text = stored.record_file.read_text()
    version = text.index('"format":') + len('"format":')
    names = text.index(":")
    for at in range(names, len(text)):
        if text[at].isdecimal() and at != version:
            stored.record_file.write_text(f"{text[:at]}{int(text[at]) ^ 1}{text[at + 1 :]}")
            assert stored.read_record() is None, text[:at]
    with pytest.raises(InputError, match="was changed"):
        mbdg_repro.open_run(run.path)
    assert outcome(train(run.record.spec, colored)) == outcome(run)


def test_damaged_final_weights_are_named_and_rebuilt(colored):
    spec = small(colored, "erm")
    run = train(spec, colored)
    flip_a_bit(run.path / "weights.pt")
    with pytest.raises(InputError, match="missing or damaged"):
        run.model()
    assert checkpoints.digest(train(spec, colored).model().state_dict()) == outcome(run)[0]


def test_a_full_disk_loses_nothing(colored, monkeypatch):
    finished, spec = train(small(colored, "erm"), colored), small(colored, "erm", trial=1)
    interrupt(spec, colored, at=2)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(RunError, match="No space left on device"):
            train(spec, colored)
        assert train(finished.record.spec, colored) == finished
    assert first_steps(train(spec, colored)) == [0, 2]


def test_training_goes_on_while_a_checkpoint_is_written(colored, monkeypatch):
    """The write is held until a later step begins, and must still have the earlier weights."""
    spec, save, take_step = small(colored, "erm", steps=3), checkpoints.save, loop.Loop._step
    going_on, digests = Event(), {}

    def step(self, batch):
        before = checkpoints.digest(self.algorithm.state_dict())
        terms = take_step(self, batch)
        if batch.step == 1:
            digests["after one step"] = before
            going_on.set()
        return terms

    def held_save(path, content):
        assert going_on.wait(60)
        digests.setdefault("saved", checkpoints.digest(content["weights"]))
        save(path, content)

    monkeypatch.setattr(loop.Loop, "_step", step)
    monkeypatch.setattr(checkpoints, "save", held_save)
    train(spec, colored)
    assert digests["saved"] == digests["after one step"]


@pytest.mark.parametrize(
    ("copying", "writing", "pause"), [(0.01, 0.1, 20), (0.5, 0.1, 50), (0.1, 8.0, 80)]
)
def test_a_costly_checkpoint_is_written_less_often(tmp_path, monkeypatch, copying, writing, pause):
    now = [0.0]

    def taking(seconds):
        return lambda *_: now.append(now[-1] + seconds)

    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr(checkpoints, "tree_map_only", taking(copying))
    monkeypatch.setattr(checkpoints, "save", taking(writing))
    with closing(checkpoints.Saver(RunFolder(tmp_path), 20)) as saver:
        saver.save(1, {})
        saver.wait()
        for later, due in {-0.1: False, 0.1: True}.items():
            now.append(copying + pause + later)
            assert saver.is_due() == due


def test_nan_stops_the_run_names_the_term_and_keeps_a_good_checkpoint(colored, monkeypatch):
    distance, factors = mbdg.prediction_distance, iter([1, 1, 1, torch.nan])
    monkeypatch.setattr(mbdg, "prediction_distance", lambda *both: next(factors) * distance(*both))
    spec = small(colored, "mbdg", transformation="known")
    with pytest.raises(DivergedError, match=r"'distance' became nan at step 4.*000003\.pt"):
        train(spec, colored)
    kept = checkpoints.newest_checkpoint(RunFolder.of(spec.key))
    assert all(weights.isfinite().all() for weights in kept["weights"].values())


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "weights": Payload()}, tmp_path / "weights.pt")
    assert checkpoints.load(tmp_path / "weights.pt") is None
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused_and_left_alone(colored):
    run = train(small(colored, "erm"), colored)
    later = json.dumps(run.record.model_dump(mode="json") | {"format": 99})
    (run.path / "record.json").write_text(later)
    for attempt in (lambda: mbdg_repro.open_run(run.path), lambda: train(run.record.spec, colored)):
        with pytest.raises(InputError, match=r"format 99.*Upgrade"):
            attempt()
    assert (run.path / "record.json").read_text() == later


def test_running_out_of_memory_names_the_settings(folder, monkeypatch):
    monkeypatch.setattr(loop.Loop, "_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match="batch_size"):
        mbdg_repro.fit(folder, "erm", profile="smoke")


def test_weights_that_may_not_be_read_get_a_message(folder, monkeypatch):
    def forbid(path):
        raise PermissionError(13, "Permission denied")

    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    monkeypatch.setattr(checkpoints.zipfile, "ZipFile", forbid)
    with pytest.raises(InputError, match=r"Cannot read .*weights\.pt: Permission denied"):
        run.model()
