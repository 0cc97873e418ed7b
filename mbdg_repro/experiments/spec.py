"""What a run is: everything that decides its result, and nothing else."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from mbdg_repro.core.errors import InputError


class Settings(BaseModel):
    """Named values that are checked once and never change."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(model: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    """Build `model` from `values`, or raise one `InputError` that lists what is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, prefix) for problem in error.errors()]
        raise InputError(" ".join(problems)) from None


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{name} is not set."
    return f"{name}={problem['input']!r} is not valid: {message[0].lower()}{message[1:]}."


Value = bool | int | float | str | None
OOD_VALIDATION = "ood-validation"
"""WILDS' domain for choosing a model. It is scored, and never trained on."""
NETWORK_SETTINGS = (
    "backbone",
    "backbone_weights",
    "freeze_batch_norm",
    "frozen_stages",
    "dropped_stages",
    "crop",
    "head_rate",
    "head_scale",
    "dropout",
    "augmentation",
    "balance_classes",
    "weight_averaging",
    "stored_features",
    "shared_generator",
    "select_by",
    "keep_every_checkpoint",
)
"""The fields that only a classifier's run has."""
VALIDATION_SHARE = 0.2
OWN = "own:"
"""How the name of a user's own backbone or transformation begins."""
FOLDER = "folder:"
"""How the name of a backbone from a local folder begins."""
BACKBONE = "backbone"
"""The run that holds a frozen backbone's weights, and its role. It learns nothing."""
GENERATOR = "generator"
VALIDATION_GENERATOR = "validation_generator"
"""The roles of the runs that learn a G to train with, and a G to validate under."""
MEMBER = "member"
"""How the roles of the runs that an ensemble is made of begin."""
NO_PART_OF_THE_NAME = {"changed", "plugins", "backbone_folder", "stored_as"}
WITHOUT_ADDITIONS: dict[str, Value] = {
    **dict.fromkeys(["variation_noise", "variation_weight", "class_mean_weight"], 0.0),
    **dict.fromkeys(["strain_weight", "blurred_weight", "class_weight"], 0.0),
    **dict.fromkeys(["warp", "tint", "keep_detail"], False),
    "extrapolation": 1.0,
}
"""The values that turn off what we add to DDG. Tables name a run by whether it has them."""


class RunSpec(Settings):
    """One fully resolved run. `mbdg_repro.plan` makes these.

    A field added later must have a default that keeps the earlier behaviour. Defaults are left
    out of the key, so stored runs keep their keys.
    """

    revision: int
    """Rises whenever the same request would train to another result. See revisions.py."""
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
    validation_share: float = Field(default=VALIDATION_SHARE, ge=0, lt=1)
    """Of each domain. 0 trains on every image, and leaves a rule nothing to select by."""
    select_by: Literal["accuracy", "balanced_accuracy"] = "accuracy"
    """The score that selection rules compare."""
    keep_every_checkpoint: bool = False
    """The weights at every evaluation, and not only those that a rule chose from this run alone."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Only a classifier's featurizer runs in bfloat16. float32 also forbids TF32."""
    compile: bool | None = None
    """Whether to use torch.compile. By default, where it pays."""
    cuda_graphs: bool = False
    """On CUDA: compile, and replay each compiled pass as one graph. No card has run this."""
    backbone: str = "convnet"
    """One of our two small networks, a timm name, a Hugging Face id, or a folder's name."""
    backbone_folder: str | None = None
    """Where that folder was. It is no part of the key."""
    backbone_weights: Literal["pretrained", "random"] = "random"
    freeze_batch_norm: bool = False
    frozen_stages: NonNegativeInt = 0
    """How many of a timm backbone's first stages are not trained. The stem counts as one."""
    dropped_stages: NonNegativeInt = 0
    """How many of a timm backbone's last stages are left out."""
    crop: float = Field(default=1.0, gt=0, le=1)
    """The share of each side, about the centre, that the classifier looks at."""
    head_rate: PositiveFloat = 1.0
    """The learning rate of the classifier's last layer, as a multiple of the other layers'."""
    head_scale: PositiveFloat = 1.0
    """Of that layer's first weights. Small ones send no noise back into a pretrained network."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the features."""
    stored_features: bool = False
    """Run the frozen backbone once for each image, and train an adapter on what it gave."""
    stored_draws: NonNegativeInt = 0
    """With stored features: how many draws of G are stored for each image."""
    shared_generator: bool = False
    """Every trial takes the generator that trial 0 learned."""
    augmentation: Literal["none", "domainbed", "turns"] = "none"
    balance_classes: bool = False
    """Within each domain, draw every class equally often."""
    weight_averaging: float = Field(default=0.0, ge=0, le=1)
    """The deployed weights are the mean over this last share of the steps."""
    transformation: str | None = None
    strength: PositiveFloat = 1.0
    """Of each link of G that has one."""
    validate_under: str | None = None
    """For an algorithm with no G of its own: a G to score its validation images under."""
    needs: dict[str, "RunSpec"] = Field(default_factory=dict)
    """The runs that this one builds on, by their role."""
    plugins: tuple[str, ...] = ()
    """The files and modules from which a worker loads `code`. They are no part of the key."""
    code: dict[str, str] = Field(default_factory=dict)
    """For an algorithm, G or backbone from outside the package, by kind: a digest of its source."""
    draw: NonNegativeInt = 0
    """Which draw of the random search gave the hyperparameters. 0 is the defaults."""
    changed: dict[str, Value] = Field(default_factory=dict)
    """The settings that were given in place of the profile's, or of a drawn value. Tables keep
    runs apart by them. They only repeat other fields, so they are no part of the key."""
    stored_as: str | None = None
    """The name of a run from an earlier format, where that differs. See store/migrations.py."""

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
        """Its algorithm, and a hash of its canonical JSON."""
        canonical = json.dumps(self._canonical(), sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(canonical.encode()).hexdigest()[:16]
        return f"{self.algorithm}-{digest}"

    def _canonical(self) -> dict[str, Any]:
        """Stored runs have their names from this, so its form can never change."""
        left_out = {*NO_PART_OF_THE_NAME, "needs"}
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
        if run.algorithm == BACKBONE:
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
