"""Planning and training in one call, with the user's own backbone and G if they bring them."""

import copy
import hashlib
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.networks.classifiers import probe, probe_images
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.function import ImageFunction, OwnTransformation, on_device
from mbdg_repro.core.transformations.registry import OWN
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.loop import Callback
from mbdg_repro.experiments.runs.plan import complete, supported
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.runs.trainer import Trainer, require_a_gpu_for
from mbdg_repro.experiments.source_code import (
    Dependencies,
    file_of,
    is_the_users,
    literal,
    methods_of,
)
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.warnings import warn_of

PROBE_DRAWS = 32


def fit(
    data: Benchmark | PathLike,
    algorithm: str,
    hold_out: str | Sequence[str] | None = (),
    *,
    backbone: str | os.PathLike[str] | nn.Module | None = None,
    transformation: PathLike | Transformation | ImageFunction | None = None,
    profile: str = "laptop",
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    progress: bool = True,
    callback: Callback | None = None,
) -> Run:
    """`plan`, then `train`. See those for the other arguments.

    Your module's BatchNorm is live unless you set freeze_batch_norm. Your function gets images on
    the training device, and resumes exactly if it draws from the global generators of torch, NumPy
    or Python. Both enter the run's name through their source, weights and output on fixed images.

    Args:
        backbone: a name, a model's folder, or a module from (N, C, H, W) in [0, 1] to features.
            A copy of the module is trained, starting from its present weights.
        transformation: G, as a name, a file, a `Transformation`, or a function from images
            to images in [0, 1].
    """
    data = opened(data)
    arguments = {"backbone": backbone, "transformation": transformation}
    settings = dict(settings or {}) | {name: v for name, v in arguments.items() if v is not None}
    named = (str, os.PathLike, Transformation)
    objects = {n: settings[n] for n in arguments if not isinstance(settings.get(n, ""), named)}
    settings |= dict.fromkeys(objects, OWN)
    spec = supported(data, algorithm, hold_out, profile, trial, settings)

    place = choose_device(device)
    names = {}
    module = None
    function = objects.get("transformation")
    if "backbone" in objects:
        module, names["backbone"] = _named_backbone(objects["backbone"], data.channels, spec.pixels)
    if "transformation" in objects:
        names["transformation"] = _name_transformation(function, data.channels, spec.pixels, place)
    spec = complete(spec, data, names)
    require_a_gpu_for([spec], device)
    run = Trainer(data, place, progress, module, function).train(spec, callback)
    warn_of([run.record])
    return run


def _named_backbone(backbone: object, channels: int, pixels: int) -> tuple[nn.Module, str]:
    if not isinstance(backbone, nn.Module):
        raise InputError(f"backbone must be a name or an nn.Module instance, not {backbone!r}.")
    module = copy.deepcopy(backbone).cpu()
    with seeded("probe"):
        features = probe(module, channels, pixels)
    trainable = [name for name, weights in module.named_parameters() if weights.requires_grad]
    return module, _name(module, features, f"{module} {trainable}")


def _name_transformation(function: Any, channels: int, pixels: int, device: torch.device) -> str:
    """Name a G by what it does on the CPU, if it runs there, so that the name holds anywhere."""
    if not callable(function):
        raise InputError(f"transformation must be a name or a function, not {function!r}.")
    images = probe_images(channels, pixels).repeat(PROBE_DRAWS // 2, 1, 1, 1)

    def behaviour(place: torch.device) -> Tensor:
        G = OwnTransformation(on_device(function, place))
        return G(images.to(place), torch.arange(len(images)))

    try:
        return _name(function, behaviour(CPU))
    except RuntimeError:  # It may hold tensors on the GPU.
        return _name(function, behaviour(device))


def _name(thing: object, behaviour: Tensor, description: str = "") -> str:
    """A name that changes with the source, the weights, or what `thing` does to fixed images.

    It goes into the run's key, so an edited function never meets the old function's run.
    """
    definition: Any = thing if inspect.isroutine(thing) else type(thing)
    with suppress(OSError, TypeError):
        description += inspect.getsource(definition)
    description += _further_code(thing)
    weights = thing.state_dict() if isinstance(thing, nn.Module) else {}
    description += checkpoints.digest({**weights, "": behaviour})
    return f"{OWN}{definition.__name__}:{hashlib.sha256(description.encode()).hexdigest()[:12]}"


def _further_code(thing: Any) -> str:
    """What only shows in training: a notebook's classes, inner modules, helpers and attributes."""
    parts = list(thing.modules()) if isinstance(thing, nn.Module) else [thing]
    kinds = (part if inspect.isroutine(part) else type(part) for part in parts)
    definitions = [kind for kind in dict.fromkeys(kinds) if is_the_users(kind)]
    unread = [
        kind
        for kind in definitions
        if inspect.isclass(kind) and (kind is not type(thing) or not file_of(kind))
    ]
    attributes = [
        f"{name}={literal(value)}"
        for part in parts
        if type(part) in definitions
        for name, value in vars(part).items()
        if not name.startswith("_") and name != "training"
    ]
    found = Dependencies.of(*definitions)
    return "".join([*map(methods_of, unread), *attributes, *found.code, *found.values])
