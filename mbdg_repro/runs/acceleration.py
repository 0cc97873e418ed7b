"""Faster ways to take the same step. docs/speed.md says where each pays."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm
from mbdg_repro.networks.backbones import Backbone
from mbdg_repro.networks.classifiers import ConvNet, Featurizer
from mbdg_repro.networks.winograd import use_winograd
from mbdg_repro.spec import OWN, RunSpec, Settings

log = logging.getLogger(__name__)


WIDE = 32
"""Below this width, channels-last slows a ConvNet on a CPU."""
WIDE_FOR_WINOGRAD = 64
STEPS_THAT_REPAY_COMPILING = 1000


class Acceleration(Settings):
    bfloat16: bool = False
    channels_last: bool = False
    fused: bool = False
    joint_passes: bool = False
    compiled: bool = False
    prefetch: bool = False
    winograd: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, on in self if on]


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies in bfloat16 itself. Emulating that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Older torch has only a private name for this.
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def choose_acceleration(spec: RunSpec, device: torch.device) -> Acceleration:
    cuda, own = device.type == "cuda", spec.backbone.startswith(OWN)
    convnet, width = spec.backbone == "convnet", float(spec.hyperparameters.get("width") or 0)
    large = not convnet or width >= WIDE
    fast = cuda or (device.type == "cpu" and large)
    native = fast and has_bfloat16(device)
    repays = cuda and spec.steps >= STEPS_THAT_REPAY_COMPILING
    plain_cpu = device.type == "cpu" and not (
        native or spec.compile or spec.precision == "bfloat16"
    )
    classifies = ALGORITHMS[spec.algorithm].classifies
    return Acceleration(
        bfloat16=native and not own if spec.precision == "auto" else spec.precision == "bfloat16",
        channels_last=fast and not own,  # The user's module may call view on its maps.
        fused=fast and not own,
        joint_passes=cuda and not own,
        compiled=repays and not own if spec.compile is None else spec.compile,
        prefetch=device.type != "cpu",
        winograd=plain_cpu and classifies and convnet and width >= WIDE_FOR_WINOGRAD,
    )


def accelerate(algorithm: Algorithm, how: Acceleration) -> None:
    """Change `algorithm` in place. Its state keeps its names and types."""
    for optimizer in algorithm.optimizers.values():
        optimizer.param_groups[0]["fused"] = how.fused or None
    if algorithm.classifies:
        for module in algorithm.classifier.modules():
            if isinstance(module, ConvNet | Backbone):
                _speed_up(module, how)
        algorithm.joint_passes = how.joint_passes and not _mixes_images(
            algorithm.classifier.train()
        )
    if how.compiled:
        for owner, name in algorithm.worth_compiling():
            setattr(owner, name, Compiled(getattr(owner, name)))


def _mixes_images(network: nn.Module) -> bool:
    norms = (m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return any(norm.training for norm in norms)


def _speed_up(featurizer: Featurizer, how: Acceleration) -> None:
    featurizer.channels_last, featurizer.in_bfloat16 = how.channels_last, how.bfloat16
    if how.channels_last:
        featurizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if how.winograd:
        use_winograd(featurizer)


class Compiled:
    """`function`, compiled for training. Evaluation, whose batches vary in size, is left alone."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from torch._functorch import config

        config.donated_buffer = False  # DDG and SagNet go backward through one graph twice.
        self.plain = function
        self.fast: Callable[..., Any] = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.plain(*arguments, **options)
        try:
            return self.fast(*arguments, **options)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("Training without torch.compile: %s", str(error).strip().split("\n")[0])
            self.fast = self.plain
            return self.plain(*arguments, **options)
