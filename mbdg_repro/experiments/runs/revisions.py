"""How often each part of training has changed its results, so that no stale run is reused.

A run's revision is part of its name. Raising one part renames only the runs that use it.
tests/experiments/test_revisions.py fails if a result changes and its revision does not.
"""

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.methods.ddg_released import ReleasedDDGAug
from mbdg_repro.core.methods.munit import MUNIT
from mbdg_repro.core.transformations.registry import links_of
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.saved_g import pixels_of_saved_g
from mbdg_repro.experiments.spec import RunSpec

CHANGES = {
    "backbone/hub": 1,
    "backbone/facebook/dinov2-small": -1,  # That change left this one as it was.
    "restored detail": 1,
    "DDG's GAN": 1,
}
"""By the names of `parts_of`. A part that is not here has never changed."""


def parts_of(spec: RunSpec, data: Benchmark) -> set[str]:
    return {
        "loop",
        f"algorithm/{spec.algorithm}",
        *(f"data/{family}" for family in data.families),
        f"augmentation/{spec.augmentation}",
        f"backbone/{kind_of(spec.backbone)}",
        f"backbone/{spec.backbone}",
        *(f"G/{link}" for link in links_of(spec.name_of_g)),
        *(["stored features"] if spec.stored_features else []),
        *(["DDG's GAN"] if _has_ddgs_gan(spec) else []),
        *(["restored detail"] if _restores_detail(spec) else []),
    }


def _has_ddgs_gan(spec: RunSpec) -> bool:
    """Whether it is a DDG that trains jointly, with the AdaIN decoder or a discriminator."""
    settings = spec.hyperparameters
    has_either = settings.get("decoder") == "adain" or bool(settings.get("adversarial_weight"))
    return "reading" in settings and has_either


def _restores_detail(spec: RunSpec) -> bool:
    """Whether it enlarges the images of a generator that is smaller than they are."""
    sizes = [run.pixels for run in spec.needs.values() if run.algorithm == MUNIT.name]
    if spec.transformation_file is not None:
        sizes += pixels_of_saved_g(spec)
    if spec.generator and issubclass(ALGORITHMS.get(spec.algorithm, object), ReleasedDDGAug):
        sizes.append(spec.generator.pixels)
    return any(size < spec.pixels for size in sizes)


def revision_of(spec: RunSpec, data: Benchmark) -> int:
    return 1 + sum(CHANGES.get(part, 0) for part in parts_of(spec, data))


def require_current(spec: RunSpec, data: Benchmark) -> None:
    """Refuse to train a stale spec, so that a name never holds what other code would give."""
    if spec.revision != revision_of(spec, data):
        raise InputError(
            f"{spec.key} was planned by a release that trains otherwise. Plan it again."
        )
