"""Settings that are each valid, and do not fit together or do not fit the data."""

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.settings import require_within_limits
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.backbones.sources import timm_name
from mbdg_repro.experiments.backbones.timm_models import require_stages, require_timm_model
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.transformations import can_aim, require_fitting
from mbdg_repro.experiments.spec import VALIDATION_SHARE, RunSpec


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
    inputs_of(spec).check(data)
    smallest = ALGORITHMS[spec.algorithm].smallest_batch
    if spec.batch_size < smallest:
        raise InputError(
            f"{spec.algorithm} needs {smallest} or more images of each domain in a step, and "
            f"would get {spec.batch_size}. Raise batch_size."
        )


def check_algorithm(spec: RunSpec) -> None:
    """Check the algorithm's settings, once the runs that it needs are known."""
    inputs_of(spec).check_algorithm()
    if spec.hyperparameters.get("constraint") == "per-domain" and not can_aim(spec):
        raise InputError(
            "constraint=per-domain needs a G that can send an image to a given domain: learned, "
            "colour or known, alone and without stored features. Use constraint=pooled."
        )
    if spec.generator is not None and ALGORITHMS[spec.generator.algorithm].shares_the_featurizer:
        _check_same_featurizer(spec, spec.generator)


def _check_same_featurizer(spec: RunSpec, generator: RunSpec) -> None:
    """A generator that trained its featurizer brings those weights, for one size of image."""
    ours, theirs = (run.hyperparameters | dict(run) for run in (spec, generator))
    also = "pixels" if ALGORITHMS[generator.algorithm].classifies else "backbone_weights"
    for name in ("backbone", "dropped_stages", "width", also):
        if ours[name] != theirs[name]:
            raise InputError(
                f"The generator has {name}={theirs[name]}, so it cannot decode the features of a "
                f"classifier with {name}={ours[name]}. Give both the same."
            )


def _check_backbone(spec: RunSpec) -> None:
    kind = kind_of(spec.backbone)
    if ALGORITHMS[spec.algorithm].extra_channels and kind in ("own", "hub"):
        raise InputError(
            f"{spec.algorithm} adds an input channel, which your own backbone, or one from the Hub "
            "or a folder, cannot take. Give convnet, or a name from timm."
        )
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
