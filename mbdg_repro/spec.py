"""What a run is: everything that decides its result, and nothing else."""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from mbdg_repro.validation import Settings

REVISION = 1
"""Raised whenever the same spec would train to another result, so no stale run is reused."""

Value = bool | int | float | str | None
OOD_VALIDATION = "ood-validation"
"""WILDS' domain for choosing a model. It is scored, and never trained on."""
NETWORK_SETTINGS = (
    "backbone",
    "backbone_weights",
    "freeze_batch_norm",
    "frozen_stages",
    "dropout",
    "augmentation",
)
"""The fields that only a classifier's run has."""
OWN = "own:"
"""How the name of a user's own backbone or transformation begins."""


class RunSpec(Settings):
    """One fully resolved run. `mbdg_repro.plan` makes these.

    A field added later must have a default that keeps the earlier behaviour. Defaults are left
    out of the key, so stored runs keep their keys.
    """

    revision: int
    dataset: str
    fingerprint: str
    held_out: tuple[str, ...]
    trial: NonNegativeInt
    profile: str
    algorithm: str
    pixels: PositiveInt
    steps: PositiveInt
    batch_size: PositiveInt
    """Images drawn from each training domain in a step."""
    hyperparameters: dict[str, Value]
    evaluate_every: NonNegativeInt = 0
    """Steps between evaluations. The last step is always evaluated; 0 evaluates only that."""
    score_target: Literal["always", "selected"] = "always"
    """At every evaluation, or only at the last and those that a rule selects without the target."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the classifier's featurizer."""
    compile: bool | None = None
    """Whether to use torch.compile. By default, where it pays."""
    backbone: str = "convnet"
    """DomainBed's digit network, or a timm name."""
    backbone_weights: Literal["pretrained", "random"] = "random"
    freeze_batch_norm: bool = False
    frozen_stages: NonNegativeInt = 0
    """How many of a timm backbone's first stages are not trained. The stem counts as one."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the features."""
    augmentation: Literal["none", "domainbed"] = "none"
    transformation: str | None = None
    generator: "RunSpec | None" = None
    """The run that learns G."""
    validate_under: str | None = None
    """For an algorithm with no G of its own: a G to score its validation images under."""
    validation_generator: "RunSpec | None" = None
    """The run that learns that G."""
    draw: NonNegativeInt = 0
    """Which draw of the random search gave the hyperparameters. 0 is the defaults."""
    changed: dict[str, Value] = Field(default_factory=dict)
    """The settings that were given in place of the profile's, or of a drawn value. Tables keep
    runs apart by them. They only repeat other fields, so they are no part of the key."""

    @property
    def prerequisites(self) -> tuple["RunSpec", ...]:
        """The runs that must finish before this one starts."""
        return tuple(run for run in (self.generator, self.validation_generator) if run is not None)

    @property
    def key(self) -> str:
        """The run's name in the store: its algorithm and a hash of its canonical JSON."""
        own: dict[str, Any] = {"changed": True}
        left_out = own | {"generator": own, "validation_generator": own}
        fields = self.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        return f"{self.algorithm}-{hashlib.sha256(canonical.encode()).hexdigest()[:16]}"

    @property
    def uses_prior_knowledge(self) -> bool:
        """Whether G was written by someone who knows how the domains differ."""
        return self.transformation == "known"

    @model_validator(mode="after")
    def _refuse_a_generator_that_saw_the_target(self) -> Self:
        for generator in self.prerequisites:
            self._require_unseen(generator)
        return self

    def _require_unseen(self, generator: "RunSpec") -> None:
        remedy = "Leave out the generator setting, and a fitting one is trained."
        if (generator.dataset, generator.fingerprint) != (self.dataset, self.fingerprint):
            raise ValueError(
                f"G was learned on other data ({generator.dataset}, {generator.fingerprint}), "
                f"which may hold the held-out images. {remedy}"
            )
        if seen := [domain for domain in self.held_out if domain not in generator.held_out]:
            raise ValueError(f"G has seen the held-out domain {', '.join(seen)}. {remedy}")
        if generator.trial != self.trial:
            raise ValueError(
                f"G was learned in trial {generator.trial}, which deals and splits the images "
                f"differently, so it has seen images that trial {self.trial} holds out. {remedy}"
            )
