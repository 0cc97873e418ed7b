"""Faster ways to take the same step. docs/speed.md says where each pays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm
from mbdg_repro.networks.backbones import Backbone, kind_of
from mbdg_repro.networks.classifiers import ConvNet, Featurizer
from mbdg_repro.networks.winograd import use_winograd
from mbdg_repro.spec import BACKBONE, RunSpec, Settings

WIDE = 32
"""Below this width, channels-last slows a ConvNet on a CPU."""
WIDE_FOR_WINOGRAD = 64
STEPS_THAT_REPAY_COMPILING = 1000
RESIDENT_SHARE = 0.1
"""Of a card's free memory: the most that a run's training images may take."""


class Acceleration(Settings):
    bfloat16: bool = False
    channels_last: bool = False
    fused: bool = False
    joint_passes: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    resident: bool = False
    """Whether the training images stay on the device. If not, a thread may `prefetch` them."""
    prefetch: bool = False
    winograd: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, on in self if on]


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is faster than float32. On Intel's processors that takes AMX."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    able: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(able.get("amx_bf16" if "Intel" in able.get("cpu_name", "") else "avx512_bf16"))


def choose_acceleration(spec: RunSpec, device: torch.device) -> Acceleration:
    cuda, own = device.type == "cuda", kind_of(spec.backbone) == "own"
    width = float(spec.hyperparameters.get("width") or 0)
    wide_convnet = spec.backbone == "convnet" and width >= WIDE_FOR_WINOGRAD
    suits_winograd = wide_convnet or (spec.backbone.startswith("resnet") and spec.pixels % 112 == 0)
    large = kind_of(spec.backbone) != "small" or width >= WIDE
    if spec.stored_features:  # An adapter's step is too small for any of the others to pay.
        return Acceleration(compiled=bool(spec.compile), resident=cuda)
    fast = cuda or (device.type == "cpu" and large)
    native = fast and has_bfloat16(device)
    repays, graphs = cuda and spec.steps >= STEPS_THAT_REPAY_COMPILING, cuda and spec.cuda_graphs
    plain_cpu = device.type == "cpu" and not (
        native or spec.compile or spec.precision == "bfloat16"
    )
    classifies = spec.algorithm == BACKBONE or ALGORITHMS[spec.algorithm].classifies
    wanted = native and not own if spec.precision == "auto" else spec.precision == "bfloat16"
    compiled = (repays and not own) or graphs if spec.compile is None else spec.compile
    return Acceleration(
        bfloat16=classifies and wanted,
        channels_last=fast and not own,  # The user's module may call view on its maps.
        fused=fast and not own,
        joint_passes=cuda and not own,
        compiled=compiled,
        cuda_graphs=compiled and graphs,
        resident=cuda,
        prefetch=device.type != "cpu",
        winograd=plain_cpu and classifies and suits_winograd,
    )


def accelerate(algorithm: Algorithm, how: Acceleration) -> None:
    """Change `algorithm` in place, but for `compiling`. Its state keeps its names and types."""
    for optimizer in algorithm.optimizers.values():
        for group in optimizer.param_groups:
            group["fused"] = how.fused or None
    if algorithm.classifies:
        for module in algorithm.classifier.modules():
            if isinstance(module, ConvNet | Backbone):
                speed_up(module, how)
        algorithm.joint_passes = how.joint_passes and not _mixes_images(
            algorithm.classifier.train()
        )


def _mixes_images(network: nn.Module) -> bool:
    norms = (m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return any(norm.training for norm in norms)


def speed_up(featurizer: Featurizer, how: Acceleration) -> None:
    featurizer.channels_last, featurizer.in_bfloat16 = how.channels_last, how.bfloat16
    if how.channels_last:
        featurizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if how.winograd:
        use_winograd(featurizer)


@contextmanager
def as_shipped(algorithm: Algorithm) -> Iterator[None]:
    """Without bfloat16, so that a score is that of the model which users open and export."""
    fast = [m for m in algorithm.modules() if isinstance(m, Featurizer) and m.in_bfloat16]
    for featurizer in fast:
        featurizer.in_bfloat16 = False
    try:
        yield
    finally:
        for featurizer in fast:
            featurizer.in_bfloat16 = True


def room_for_images(device: torch.device) -> int:
    return int(RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0])


@contextmanager
def compiling(algorithm: Algorithm, how: Acceleration) -> Iterator[None]:
    """Compile its training passes, if `how` says so. Evaluation, whose batches vary, is left alone.

    torch keeps eight versions of a function in a process, and then stops compiling in silence. So
    each run starts afresh, and reaching that limit is an error.
    """
    if not how.compiled:
        yield
        return
    from torch._functorch import config

    torch.compiler.reset()
    methods = algorithm.worth_compiling()
    for owner, name in methods:
        setattr(owner, name, _compiled(owner, getattr(owner, name), how.cuda_graphs))
    try:
        # DDG and SagNet go backward through one graph twice, so it may not give its buffers away.
        with (
            config.patch(donated_buffer=False),
            torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
        ):
            yield
    finally:
        for owner, name in methods:
            delattr(owner, name)
        torch.compiler.reset()


def _compiled(owner: nn.Module, plain: Callable[..., Any], graphs: bool) -> Callable[..., Any]:
    fast = torch.compile(plain, dynamic=False, mode="reduce-overhead" if graphs else None)
    return lambda *arguments, **options: (fast if owner.training else plain)(*arguments, **options)
