"""Signs in a finished run's record that its scores mislead, or that its constraint failed."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean

from mbdg_repro.experiments.spec import OOD_VALIDATION
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.tables import constraint_activity

log = logging.getLogger(__name__)

END_SHARE = 0.1
"""The end of training is its last tenth."""
STEPS_TO_SETTLE, STEPS_TO_LEARN = 30, 50
"""Shorter runs are not judged on their margin, and on their accuracy."""
DESTROYED = 0.7
"""Of the lead over guessing: keeping less than this share after G is not a change of style."""
NEAR_CHANCE = 0.1


def at_the_end(record: Record, term: str) -> float:
    curve = record.curves[term]
    return fmean(curve[-max(1, int(END_SHARE * len(curve))) :])


def warnings_of(record: Record) -> list[str]:
    return list(filter(None, (sign(record) for sign in SIGNS)))


def warn_of(records: Sequence[Record]) -> None:
    """A sweep's runs tend to share a fault, so each kind is spelt out for the first of them.

    The smoke profile's own G is too short to pass its checks, so that is no news.
    """
    sized = [r for r in records if r.spec.profile != "smoke" or r.spec.changed]
    for sign in SIGNS:
        texts = ((record, sign(record)) for record in (sized if sign is _failed_g else records))
        found = [(record.spec.key, text) for record, text in texts if text]
        for key, text in found[:1]:
            log.warning("Warning about %s. %s", key, text)
        if found[1:]:
            others = ", ".join(key for key, _ in found[1:6]) + (", …" if found[6:] else "")
            log.warning("More runs have such a warning, %d in all: %s.", len(found), others)


def describe_repeats(counts: Mapping[str, int]) -> str | None:
    """`counts` has the numbers of images that are not scored, by where they are."""
    listed = ", ".join(f"{count:,} of {where}" for where, count in counts.items() if count)
    if not listed:
        return None
    return (
        "Images that are left out of the scores, since an identical image, a near copy or "
        f"their group is in training: {listed}. `mbdg-repro inspect` says more."
    )


def _repeated_images(record: Record) -> str | None:
    """A named benchmark scores them, as its protocol does. Other data leaves them out."""
    counts = {
        f"{domain} ({part})": count
        for part, domains in record.left_out.items()
        for domain, count in domains.items()
    }
    if counts:
        return describe_repeats(counts)
    if not record.identical:
        return None
    return (
        f"Held-out images that are identical to one in a training domain: {record.identical:,}. "
        f"They flatter the score on {', '.join(record.spec.held_out)}. `mbdg-repro inspect` lists "
        "them."
    )


def _cautions(record: Record) -> str | None:
    return " ".join(record.cautions) or None


def _unknown_g(record: Record) -> str | None:
    if not (record.spec.g_may_know_the_target and record.spec.held_out):
        return None
    return (
        "Its G is from a file that does not show what it was learned on. If that included the "
        "held-out domain, the score there is flattered."
    )


def _failed_g(record: Record) -> str | None:
    if record.g_failure is None:
        return None
    steps = "generator.steps" if record.evaluations else "steps"
    return f"Its {record.g_failure} Look at run.transformation(). Try more {steps}, or another G."


def _no_validation(record: Record) -> str | None:
    if not (record.evaluations and record.spec.validation_share):
        return None
    validated = set(record.evaluations[-1].validation) - {*record.spec.held_out, OOD_VALIDATION}
    empty = [name for name in record.seen if name not in validated]
    if not empty or validated - set(record.seen):
        return None
    return (
        f"The validation split of {', '.join(empty)} is empty, so no rule can select by it. "
        "Add images or groups there, or raise validation_share."
    )


def _aims_at_a_margin(record: Record) -> bool:
    """A fixed weight has none, and a short run has not had the time to settle on it."""
    has_a_dual_step = bool(record.spec.hyperparameters.get("dual_step"))
    return (
        record.step >= STEPS_TO_SETTLE
        and constraint_activity.is_constrained(record)
        and has_a_dual_step
    )


def _unmet_margin(record: Record) -> str | None:
    settings = record.spec.hyperparameters
    if not _aims_at_a_margin(record):
        return None
    curve = record.curves["multiplier"]
    distance = at_the_end(record, "distance")
    margin = float(settings.get("margin") or 0)
    if (
        distance <= constraint_activity.WANDER * margin
        or curve[-1] < curve[-2 - int(END_SHARE * len(curve))]
    ):
        return None
    remedies = [] if settings["dual_step"] == "auto" else ["dual_step=auto"]
    remedies += ["a larger margin", "more steps"]
    advice = f"Try {', or '.join(remedies)}."
    if record.spec.transformation is not None:
        advice += " If G changes an image's class, choose a milder one: see run.transformation()."
    return (
        f"Its margin is unmet: the distance ended at {distance:.3g}, against a margin of "
        f"{margin:.3g}, with the multiplier at {curve[-1]:.3g} and "
        f"{'still rising' if curve[-1] > curve[-2] else 'not falling'}. {advice}"
    )


def _slack_margin(record: Record) -> str | None:
    settings = record.spec.hyperparameters
    if not _aims_at_a_margin(record):
        return None
    share = constraint_activity.binding_share(record)
    if share >= constraint_activity.LEAST_BINDING:
        return None
    stronger = ", or a G that changes more" if record.spec.transformation else ""
    return (
        f"Its constraint is slack, so the run does not test it: it bound at {share:.0%} of the "
        f"steps, and the distance ended at {at_the_end(record, 'distance'):.3g}, against a margin "
        f"of {settings.get('margin')}. Try a smaller margin{stronger}."
    )


def _destroyed_class(record: Record) -> str | None:
    """A classifier that gives one answer to everything meets any margin, so this is needed too."""
    spec = record.spec
    if spec.transformation is None or spec.uses_prior_knowledge or record.step < STEPS_TO_LEARN:
        return None
    scores = record.evaluations[-1].balanced if record.evaluations else None
    if scores and scores.transformed:
        images = "validation"
        before = fmean(scores.validation[domain] for domain in scores.transformed)
        after = fmean(scores.transformed.values())
    elif record.under_g is not None:
        images = "training"
        before, after = record.under_g
    else:
        return None
    chance = 1 / len(record.classes)
    if after - chance >= max(DESTROYED * (before - chance), NEAR_CHANCE * (1 - chance)):
        return None
    return (
        f"G may destroy the class: balanced {images} accuracy is {before:.0%} on real images and "
        f"{after:.0%} after G, where guessing gives {chance:.0%}. Look at run.transformation(), "
        "and try a lower strength or another G. If ERM scores no better, the fault is not G's."
    )


SIGNS_OF_TRAINING = (
    _unknown_g,
    _failed_g,
    _no_validation,
    _unmet_margin,
    _slack_margin,
    _destroyed_class,
)
SIGNS = (_repeated_images, _cautions, *SIGNS_OF_TRAINING)
