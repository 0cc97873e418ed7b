"""The checkpoint that a selection rule picks from one finished run, and its weights."""

from pathlib import Path

from torch import Tensor

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.tables.outcomes import chosen_step, outcome_of
from mbdg_repro.experiments.tables.reading import read_outcomes
from mbdg_repro.experiments.tables.selection import LAST_STEP, rule_called, select

NEEDS = {
    "training-domain": "validation images, so a validation_share above 0",
    "transformed-validation": "validation images and a G: its own, or validate_under",
    "ood-validation": "one of the -wilds datasets",
    "oracle": "one held-out domain, with validation images",
    "leave-one-domain-out": "one held-out domain, and beside it the runs of that rule's sweep",
}


def step_by(selection: str, record: Record, path: Path) -> int:
    rule = rule_called(selection)
    if rule is LAST_STEP:
        return record.step
    spec = record.spec
    step = None
    if record.evaluations and selection not in ("oracle", "leave-one-domain-out"):
        step = chosen_step(spec, outcome_of(record).domains, record.evaluations, selection)
    elif record.evaluations and len(spec.held_out) == 1:
        outcome = outcome_of(record)
        runs = {
            other.held_out: other
            for other in (read_outcomes(path.parent) if rule.uses_pairs else [])
            if (other.experiment, other.method, other.trial, other.draw)
            == (outcome.experiment, outcome.method, outcome.trial, outcome.draw)
            and other.scores_every_step
        }
        choice = select(rule, spec.held_out[0], [runs | {outcome.held_out: outcome}])
        step = None if choice is None else choice.evaluation.step
    if step is None:
        raise InputError(f"{selection} picks no step of {spec.key}. It needs {NEEDS[selection]}.")
    return step


def kept_weights(record: Record, path: Path, step: int) -> dict[str, Tensor]:
    """Of the deployed module, at an earlier step than the last."""
    again = f"Remove the run with `mbdg-repro runs remove {record.spec.key}`, and train it again"
    if step not in record.kept:
        raise InputError(
            f"The rule picks step {step}, whose weights were not kept. {again}. For "
            "leave-one-domain-out, set keep_every_checkpoint=true."
        )
    file = RunFolder(path).kept_file(step)
    content = checkpoints.load(file)
    if content is None or checkpoints.digest(content["weights"]) != record.kept[step]:
        raise InputError(f"{file} is missing or damaged. {again}.")
    return content["weights"]
