"""Settings that are each valid, and do not fit together or do not fit the data."""

from collections.abc import Mapping

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.transformations.registry import require_fitting
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.backbones.sources import timm_name
from mbdg_repro.experiments.backbones.timm_models import require_stages, require_timm_model
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.spec import VALIDATION_SHARE, RunSpec

LIMITS = {"pixels": 4096, "batch_size": 65_536, "stored_draws": 1000}
LARGEST_SIZE, LARGEST_NUMBER = 4096, 1e30
"""Of a hyperparameter: a network's width or size, and any other, which float32 must hold."""


def require_within_limits(values: Mapping[str, object], prefix: str = "") -> None:
    for name, value in values.items():
        sizes = name.endswith(("width", "_size", "_blocks", "_layers", "samplings", "_scales"))
        limit = LIMITS.get(name, LARGEST_SIZE if sizes else LARGEST_NUMBER)
        if isinstance(value, int | float) and abs(value) > limit:
            raise InputError(f"{prefix}{name}={value} is over the limit of {limit:,g}. Lower it.")


def check_settings(data: Benchmark, spec: RunSpec, prefix: str) -> None:
    require_within_limits(dict(spec) | spec.hyperparameters, prefix)
    _check_backbone(spec)
    if data.official_held_out and spec.validation_share != VALIDATION_SHARE:
        raise InputError("This benchmark has an official split. Leave out validation_share.")
    if spec.name_of_g is not None:
        require_fitting(spec.name_of_g, spec.strength, data.families)
    if spec.shared_generator and data.families[0] != "images":
        raise InputError(
            "Each trial deals the digits to other domains, so another trial's G has seen some "
            "that this one holds out. Leave out shared_generator."
        )
    if spec.stored_features:
        _check_stored_features(data, spec)
    elif spec.stored_draws:
        raise InputError("stored_draws needs stored_features=true. Set that, or leave it out.")
    smallest = ALGORITHMS[spec.algorithm].smallest_batch
    if spec.batch_size < smallest:
        raise InputError(
            f"{spec.algorithm} needs {smallest} or more images of each domain in a step, and "
            f"would get {spec.batch_size}. Raise batch_size."
        )


def check_algorithm(spec: RunSpec) -> None:
    algorithm = ALGORITHMS[spec.algorithm]
    check = algorithm.check_without_pixels if spec.stored_features else algorithm.check
    check(spec)


def _check_backbone(spec: RunSpec) -> None:
    kind = kind_of(spec.backbone)
    if kind == "timm":
        require_timm_model(spec.backbone)
        require_stages(spec.backbone, spec.frozen_stages, spec.dropped_stages)
    elif spec.backbone_weights == "pretrained" and kind != "hub":
        raise InputError(
            "Only a backbone from timm, the Hub or a folder has pretrained weights, and not "
            f"{spec.backbone}."
        )
    elif spec.frozen_stages or spec.dropped_stages:
        copy_of = timm_name(spec.backbone, spec.backbone_folder)
        if copy_of is None:
            name = "frozen_stages" if spec.frozen_stages else "dropped_stages"
            raise InputError(f"{name} needs a timm backbone, and not {spec.backbone}.")
        architecture = copy_of.partition(".")[0]
        require_timm_model(architecture)
        require_stages(architecture, spec.frozen_stages, spec.dropped_stages)


def _check_stored_features(data: Benchmark, spec: RunSpec) -> None:
    otherwise = "or set stored_features=false."
    if data.families[0] != "images":
        raise InputError(
            f"Each trial deals the digits to other domains, so they cannot share features. Choose "
            f"a dataset of image files, {otherwise}"
        )
    if ALGORITHMS[spec.algorithm].needs_pixels:
        raise InputError(
            f"{spec.algorithm} works on the images themselves, and this run has only their stored "
            f"features. Choose another algorithm, {otherwise}"
        )
    check_algorithm(spec)
    if spec.augmentation != "none":
        raise InputError(f"Stored features cannot be augmented. Set augmentation=none, {otherwise}")
    if spec.name_of_g is not None and not spec.stored_draws:
        raise InputError("On stored features, G needs stored_draws=1 or more.")
