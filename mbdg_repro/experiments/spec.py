"""What a run is: everything that decides its result, and nothing else."""

import hashlib
import json
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mbdg_repro.core.settings import GENERATOR, Setup, Value

OOD_VALIDATION = "ood-validation"
"""WILDS' domain for choosing a model. It is scored, and never trained on."""
VALIDATION_SHARE = 0.2
FOLDER = "folder:"
"""How the name of a backbone from a local folder begins."""
BACKBONE = "backbone"
"""The run that holds a frozen backbone's weights, and its role. It learns nothing."""
VALIDATION_GENERATOR = "validation_generator"
"""The role of the run that learns a G to validate under."""
MEMBER = "member"
"""How the roles of the runs that an ensemble is made of begin."""


class Mark(Enum):
    """What a field of `RunSpec` is. Without any of the first five, it is a classifier's setting."""

    PLANNED = "no setting: planning fills it in"
    EVERY_RUN = "a setting of every run"
    FEATURIZER = "a setting of every run that has a featurizer"
    WHICH_G = "the name of a G"
    OF_G = "a setting of a run that has a G"
    SAME_ROW = "it does not keep runs apart in a table"
    NAMELESS = "it is no part of a run's name"


def marked(mark: Mark) -> list[str]:
    return [name for name, field in RunSpec.model_fields.items() if mark in field.metadata]


class RunSpec(Setup):
    """One fully resolved run. `mbdg_repro.plan` makes these.

    A field added later must have a default that keeps the earlier behaviour. Defaults are left
    out of the key, so stored runs keep their keys.
    """

    revision: Annotated[int, Mark.PLANNED]
    """Rises whenever the same request would train to another result. See revisions.py."""
    dataset: Annotated[str, Mark.PLANNED]
    fingerprint: Annotated[str, Mark.PLANNED]
    held_out: Annotated[tuple[str, ...], Mark.PLANNED]
    trial: Annotated[NonNegativeInt, Mark.PLANNED]
    profile: Annotated[str, Mark.PLANNED]
    algorithm: Annotated[str, Mark.PLANNED]
    pixels: Annotated[PositiveInt, Mark.EVERY_RUN]
    steps: Annotated[PositiveInt, Mark.EVERY_RUN]
    batch_size: Annotated[PositiveInt, Mark.EVERY_RUN]
    hyperparameters: Annotated[dict[str, Value], Mark.PLANNED]
    evaluate_every: Annotated[NonNegativeInt, Mark.EVERY_RUN] = 0
    """Steps between evaluations. The last step is always evaluated; 0 evaluates only that."""
    score_target: Annotated[Literal["always", "selected"], Mark.SAME_ROW] = "always"
    """At every evaluation, or only at the last and those that a rule selects without the target."""
    validation_share: Annotated[float, Mark.EVERY_RUN] = Field(default=VALIDATION_SHARE, ge=0, lt=1)
    """Of each domain. 0 trains on every image, and leaves a rule nothing to select by."""
    select_by: Literal["accuracy", "balanced_accuracy"] = "accuracy"
    """The score that selection rules compare."""
    keep_every_checkpoint: Annotated[bool, Mark.SAME_ROW] = False
    """The weights at every evaluation, and not only those that a rule chose from this run alone."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Mark.EVERY_RUN] = "auto"
    """Only featurizers and frozen generators run in bfloat16. float32 also forbids TF32."""
    compile: Annotated[bool | None, Mark.EVERY_RUN, Mark.SAME_ROW] = None
    """Whether to use torch.compile. By default, where it pays."""
    cuda_graphs: Annotated[bool, Mark.EVERY_RUN, Mark.SAME_ROW] = False
    """On CUDA: compile, and replay each compiled pass as one graph. No GPU has run this."""
    backbone: Annotated[str, Mark.FEATURIZER] = "convnet"
    """One of our two small networks, a timm name, a Hugging Face id, or a folder's name."""
    backbone_folder: Annotated[str | None, Mark.PLANNED, Mark.NAMELESS] = None
    """Where that folder was."""
    backbone_weights: Annotated[Literal["pretrained", "random"], Mark.FEATURIZER] = "random"
    freeze_batch_norm: Annotated[bool, Mark.FEATURIZER] = False
    frozen_stages: Annotated[NonNegativeInt, Mark.FEATURIZER] = 0
    """How many of a timm backbone's first stages are not trained. The stem counts as one."""
    dropped_stages: Annotated[NonNegativeInt, Mark.FEATURIZER] = 0
    """How many of a timm backbone's last stages are left out."""
    crop: Annotated[float, Mark.FEATURIZER] = Field(default=1.0, gt=0, le=1)
    """The share of each side, about the centre, that the classifier looks at."""
    stored_features: bool = False
    """Run the frozen backbone once for each image, and train an adapter on what it gave."""
    stored_draws: Annotated[NonNegativeInt, Mark.OF_G] = 0
    """With stored features: how many draws of G are stored for each image."""
    shared_generator: bool = False
    """Every trial takes the generator that trial 0 learned."""
    augmentation: Annotated[Literal["none", "domainbed", "turns"], Mark.FEATURIZER] = "none"
    balance_classes: Annotated[bool, Mark.FEATURIZER] = False
    """Within each domain, draw every class equally often."""
    transformation: Annotated[str | None, Mark.WHICH_G] = None
    strength: Annotated[PositiveFloat, Mark.OF_G] = 1.0
    """Of each link of G that has one."""
    validate_under: Annotated[str | None, Mark.WHICH_G] = None
    """For an algorithm with no G of its own: a G to score its validation images under."""
    transformation_file: Annotated[str | None, Mark.PLANNED, Mark.NAMELESS] = None
    """Where the file of that G was, if it is from one."""
    g_may_know_the_target: Annotated[bool, Mark.PLANNED] = False
    """Whether that file cannot show that its G never saw a held-out image."""
    needs: Annotated[dict[str, "RunSpec"], Mark.PLANNED] = Field(default_factory=dict)
    """The runs that this one builds on, by their role."""
    plugins: Annotated[tuple[str, ...], Mark.PLANNED, Mark.NAMELESS] = ()
    """The files and modules from which a worker loads `code`."""
    code: Annotated[dict[str, str], Mark.PLANNED] = Field(default_factory=dict)
    """For an algorithm, G or backbone from outside the package, by kind: a digest of its source."""
    draw: Annotated[NonNegativeInt, Mark.SAME_ROW] = 0
    """Which draw of the random search gave the hyperparameters. 0 is the defaults."""
    changed: Annotated[dict[str, Value], Mark.PLANNED, Mark.NAMELESS] = Field(default_factory=dict)
    """The settings that were given in place of the profile's, or of a drawn value. Tables keep
    runs apart by them."""
    stored_as: Annotated[str | None, Mark.PLANNED, Mark.NAMELESS] = None
    """The name of a run from an earlier format, where that differs. See store/formats.py."""

    @property
    def prerequisites(self) -> tuple["RunSpec", ...]:
        """The runs that must finish before this one starts, each after those that it needs."""
        runs: list[RunSpec] = []
        for run in self.needs.values():
            runs += [*run.prerequisites, run]
        return tuple(runs)

    @property
    def generator(self) -> "RunSpec | None":
        """The run that learns G, or DDG's decoder."""
        return self.needs.get(GENERATOR)

    @property
    def members(self) -> dict[str, "RunSpec"]:
        """By role: the finished classifiers that it combines, if it trains nothing itself."""
        return {role: run for role, run in self.needs.items() if role.startswith(f"{MEMBER} ")}

    @property
    def learns(self) -> bool:
        """Whether it trains. If not, it only keeps a backbone's weights for other runs."""
        return self.algorithm != BACKBONE

    @property
    def shares_generators(self) -> bool:
        """Either setting is for image files alone, whose domains are the same in every trial."""
        return self.shared_generator or self.stored_features

    @property
    def cropped_pixels(self) -> int:
        """The side of what the backbone gets."""
        return max(1, round(self.pixels * self.crop))

    @property
    def key(self) -> str:
        """The run's name in the store."""
        return self.stored_as or self.todays_key

    @property
    def todays_key(self) -> str:
        """The run's algorithm, and a hash of its canonical JSON."""
        canonical = json.dumps(self._canonical(), sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(canonical.encode()).hexdigest()[:16]
        return f"{self.algorithm}-{digest}"

    def _canonical(self) -> dict[str, Any]:
        """Stored runs have their names from this, so its form can never change."""
        left_out = {*marked(Mark.NAMELESS), "needs"}
        fields = self.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        for role, run in self.needs.items():
            if role in (GENERATOR, VALIDATION_GENERATOR):
                fields[role] = run._canonical()
            else:
                fields.setdefault("needs", {})[role] = run.key
        return fields

    @property
    def name_of_g(self) -> str | None:
        """The G that the run trains with, or else the one that it is validated under."""
        return self.validate_under if self.transformation is None else self.transformation

    @property
    def uses_prior_knowledge(self) -> bool:
        """Whether G was written by someone who knows how the domains differ."""
        return "known" in (self.transformation or "").split("+")

    @model_validator(mode="after")
    def _refuse_a_prerequisite_that_saw_the_target(self) -> Self:
        remedy = "Leave out the generator setting, and a fitting one is trained."
        for run in self.prerequisites:
            leak = self._leak_through(run)
            if leak is not None:
                raise ValueError(f"{leak}. {remedy}")
        return self

    def _leak_through(self, run: "RunSpec") -> str | None:
        name = "G" if run == self.generator else run.key
        if (run.dataset, run.fingerprint) != (self.dataset, self.fingerprint):
            return (
                f"{name} was learned on other data ({run.dataset}, {run.fingerprint}), which may "
                "hold the held-out images"
            )
        if not run.learns:
            return None
        seen = [domain for domain in self.held_out if domain not in run.held_out]
        if seen:
            return f"{name} has seen the held-out domain {', '.join(seen)}"
        if run.trial != self.trial and not self.shares_generators:
            return (
                f"{name} was learned in trial {run.trial}, which deals and splits the images "
                f"differently, so it has seen images that trial {self.trial} holds out"
            )
        return None
