"""What a finished run says about itself. Plain data: reading it needs no torch."""

import zlib
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from mbdg_repro.core.generator_checks import GeneratorChecks
from mbdg_repro.experiments.spec import OOD_VALIDATION, RunSpec
from mbdg_repro.experiments.store.formats import FORMAT, migrate_record, require_known_format

CHECKSUM = "crc32"


class Balanced(BaseModel):
    """Balanced accuracies: the mean recall of the classes that a split has. See `Evaluation`."""

    validation: dict[str, float] = Field(default_factory=dict)
    target: dict[str, float] = Field(default_factory=dict)
    transformed: dict[str, float] = Field(default_factory=dict)
    test: dict[str, float] = Field(default_factory=dict)


class Evaluation(BaseModel):
    """Accuracies, as fractions, after `step` updates."""

    step: int
    validation: dict[str, float]
    """On the validation split of every domain, held out or not."""
    target: dict[str, float]
    """On the larger split of each held-out domain: the accuracy that tables report.

    A run with `score_target="selected"` has it for few steps, and for the last step only, the
    held-out domains' validation.
    """
    worst_region: dict[str, float] = Field(default_factory=dict)
    """For FMoW: the lowest accuracy of a region, in each domain's scored split."""
    transformed: dict[str, float] = Field(default_factory=dict)
    """If the run has a G: on each training domain's validation split, after G."""
    test: dict[str, float] = Field(default_factory=dict)
    """At the last step: on the images that the data itself sets aside for testing."""
    balanced: Balanced = Field(default_factory=Balanced)
    """A record may lack them."""


class Environment(BaseModel):
    """Where some of a run's steps were taken. A run gains one each time it resumes."""

    first_step: int
    started: str
    versions: dict[str, str]
    commit: str | None
    modified: bool | None
    """Whether the package's files differed from that commit."""
    system: str
    processor: str
    device: str
    threads: int
    acceleration: list[str] = []
    """The faster paths that these steps took, such as "bfloat16"."""


class History(BaseModel):
    """What a run has measured so far."""

    step: int = 0
    seconds: float = 0.0
    curves: dict[str, list[float]] = {}
    """For each term, its mean over the steps up to the matching entry of `curves["step"]`."""
    evaluations: list[Evaluation] = []
    probes: list[dict[str, float]] = []
    """What is too costly to measure at every step: a constraint's share of the gradient."""
    environments: list[Environment] = []

    def measured(self, position: int) -> dict[str, float]:
        """The terms at one point of the curves, and the accuracies if that step was evaluated."""
        values = {name: curve[position] for name, curve in self.curves.items()}
        step = values.pop("step")
        for evaluation in self.evaluations:
            if evaluation.step != step:
                continue
            for part in ("validation", "transformed", "target"):
                values |= {
                    f"{part}/{name}": score for name, score in getattr(evaluation, part).items()
                }
        return values


class Record(History):
    """A finished run, without its weights."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    spec: RunSpec
    title: str = ""
    """The algorithm's, so that a table needs neither torch nor a plug-in. It may be missing."""
    channels: int
    classes: tuple[str, ...]
    domains: tuple[str, ...] = ()
    """All of the dataset's, in its order."""
    seen: dict[str, int]
    """The domains that training drew from, and the number of images it could draw from each."""
    weights_sha256: str
    kept: dict[int, str] = {}
    """The earlier steps whose weights are kept too, each with their digest."""
    skipped: dict[str, str] = Field(default={}, exclude=True)
    """The image files that were left out, each with the reason. Only the run's store has them."""
    identical: int = 0
    """How many held-out images have the same pixels as an image of a training domain."""
    left_out: dict[str, dict[str, int]] = {}
    """By part and domain: images that were not scored, since the run knows them or their group."""
    cautions: tuple[str, ...] = ()
    """What was amiss in the data's files. They name none."""
    under_g: tuple[float, float] | None = None
    """Without validation images: the balanced accuracy on training images, before and after G."""
    g_checks: GeneratorChecks | None = None
    """Of the G that the run learned, or of its learned G at its own size. A record may lack it."""
    white: int | Literal["own"] | None = None
    """What the data was loaded with, so that new 16-bit images are read alike."""
    architecture: dict[str, Any] | None = None
    """Of a backbone from the Hub or a folder, so that the run opens without either."""
    weights_revision: str | None = None
    """The commit on the Hub that the pretrained weights came from."""
    built_on: str | None = None
    """On stored features: the digest of the frozen backbone's weights. Likewise of members'."""
    own_features: list[float] | None = None
    """Of the user's own backbone on fixed images, by which other code in its place is noticed."""
    adaptation: dict[str, Any] | None = None
    """Of an adapted run: what `adapt` found at the site, and what it changed."""
    superseded: str | None = None
    """In the project's records: its commit, if today's code would train or name it otherwise."""

    @property
    def g_failure(self) -> str | None:
        """A sentence on the checks that its learned G failed, if it failed any."""
        return self.g_checks.describe_failures() if self.g_checks else None

    @property
    def target_accuracy(self) -> float | None:
        """The mean over held-out domains at the last step, or None if there is nothing to score."""
        scores = self.evaluations[-1].target if self.evaluations else {}
        return fmean(scores.values()) if scores else None

    @property
    def target_balanced_accuracy(self) -> float | None:
        """The same for the mean of the classes' recalls. A record may lack it."""
        scores = self.evaluations[-1].balanced.target if self.evaluations else {}
        return fmean(scores.values()) if scores else None

    @property
    def validation_accuracy(self) -> float | None:
        """The mean over the training domains' validation splits at the last step."""
        scores = self.evaluations[-1].validation if self.evaluations else {}
        return self._mean_over_sources(scores)

    def _mean_over_sources(self, scores: dict[str, float]) -> float | None:
        unseen = {*self.spec.held_out, OOD_VALIDATION} - set(self.seen)
        values = [score for domain, score in scores.items() if domain not in unseen]
        return fmean(values) if values else None

    def summary(self) -> dict[str, Any]:
        """The facts that say what was run and how it did."""
        spec = self.spec
        last = self.evaluations[-1] if self.evaluations else None
        worst = [last.worst_region.get(domain) for domain in spec.held_out] if last else []
        return {
            "run": spec.key,
            "dataset": spec.dataset,
            "algorithm": spec.algorithm,
            "held_out": ", ".join(spec.held_out) or None,
            "profile": spec.profile,
            "trial": spec.trial,
            "draw": spec.draw,
            "augmentation": spec.augmentation,
            "transformation": spec.transformation,
            "prior_knowledge": spec.uses_prior_knowledge,
            "generator": spec.generator.key if spec.generator else None,
            "step": self.step,
            "validation_accuracy": self.validation_accuracy,
            "ood_validation_accuracy": last.validation.get(OOD_VALIDATION) if last else None,
            "target_accuracy": self.target_accuracy,
            "target_balanced_accuracy": self.target_balanced_accuracy,
            "test_accuracy": self._mean_over_sources(last.test) if last else None,
            "test_balanced_accuracy": self._mean_over_sources(last.balanced.test) if last else None,
            "worst_region_accuracy": worst[0] if worst else None,
            "skipped": list(self.skipped) or None,
            "identical_images": self.identical or None,
            "images_left_out": sum(sum(part.values()) for part in self.left_out.values()) or None,
            "weights_revision": self.weights_revision,
            "seconds": round(self.seconds, 1),
            "weights_sha256": self.weights_sha256,
        }

    def sealed(self) -> bytes:
        """The record's JSON, whose first key is a checksum of the text that follows."""
        rest = self.model_dump_json().removeprefix("{")
        return f"{_seal_of(rest)}{rest}".encode()

    @classmethod
    def parse(cls, text: str, source: object) -> Self:
        """Raises `LaterFormatError` for a later format, and a plain `ValueError` for damage."""
        fields = from_json(text)
        if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
            raise ValueError("it has no format version")
        require_known_format(fields["format"], source)
        seal, _, rest = text.strip().partition(",")
        if CHECKSUM in fields and f"{seal}," != _seal_of(rest):
            raise ValueError("it was changed after it was written")
        return cls.model_validate(migrate_record(fields))


def is_sealed(text: str) -> bool:
    """A record from before format 3 is not, nor one among a notebook's results."""
    return text.startswith(f'{{"{CHECKSUM}":')


def _seal_of(rest: str) -> str:
    return f'{{"{CHECKSUM}":"{zlib.crc32(rest.encode()):08x}",'
