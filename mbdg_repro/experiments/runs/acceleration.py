"""Faster ways to take the same step. benchmarks/README.md says where each pays."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.methods import ALGORITHMS, Algorithm
from mbdg_repro.core.networks.classifiers import Backbone, ConvNet, Featurizer
from mbdg_repro.core.settings import Settings
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.devices import has_bfloat16
from mbdg_repro.experiments.failures import is_out_of_memory
from mbdg_repro.experiments.runs.convolutions import use_faster_convolutions, use_winograd
from mbdg_repro.experiments.runs.passes import mixes_images, replacing
from mbdg_repro.experiments.spec import RunSpec

SPLITS = (32, 8, 2)
"""The numbers of images in a pass that are tried, after a whole step ran out of memory."""
WIDE_MUNIT = 64
WIDE_FOR_WINOGRAD = 64
PIXELS_FOR_WINOGRAD = (64, 112, 144, 224, 448)
STEPS_THAT_REPAY_COMPILING = 1000
RESIDENT_SHARE = 0.1
"""Of a GPU's free memory: the most that a run's training images may take."""
WIDE = 32
"""Below this width, channels-last slows a ConvNet on a CPU."""
log = logging.getLogger(__name__)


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
    munit_convolutions: bool = False
    bfloat16_generators: bool = False
    """Of those that are frozen."""
    split: int = 0
    """The most images in one pass through a network, if a whole step does not fit the GPU."""

    @property
    def names(self) -> list[str]:
        return [name for name, on in self if on]


def choose_acceleration(spec: RunSpec, device: torch.device) -> Acceleration:
    cuda = device.type == "cuda"
    if spec.stored_features:  # An adapter's step is too small for any of the others to pay.
        return Acceleration(compiled=bool(spec.compile), resident=cuda)
    ours = kind_of(spec.backbone) != "own"
    classifies = ALGORITHMS[spec.algorithm].classifies
    graphs = cuda and spec.cuda_graphs
    compiled = spec.compile
    if compiled is None:
        compiled = graphs or (cuda and ours and spec.steps >= STEPS_THAT_REPAY_COMPILING)
    wide_munit = device.type == "cpu" and not compiled and _has_wide_munit(spec)
    lowers_generators = (cuda or wide_munit) and spec.precision != "float32"
    return Acceleration(
        bfloat16=classifies and takes_bfloat16(spec, device),
        channels_last=takes_channels_last(spec, device),
        fused=takes_channels_last(spec, device),
        joint_passes=cuda and ours,
        compiled=compiled,
        cuda_graphs=compiled and graphs,
        resident=cuda,
        prefetch=device.type != "cpu",
        winograd=classifies and _takes_winograd(spec, device),
        munit_convolutions=wide_munit,
        bfloat16_generators=lowers_generators and has_bfloat16(device),
    )


def _has_wide_munit(spec: RunSpec) -> bool:
    """Whether the run trains one, or has one as its G."""
    munit = spec.generator or spec
    return munit.algorithm == "munit" and int(munit.hyperparameters["width"] or 0) >= WIDE_MUNIT


def _takes_winograd(spec: RunSpec, device: torch.device) -> bool:
    if device.type != "cpu" or spec.compile or spec.precision == "bfloat16" or has_bfloat16(device):
        return False
    if spec.backbone == "convnet":
        return int(spec.hyperparameters.get("width") or 0) >= WIDE_FOR_WINOGRAD
    return spec.backbone.startswith("resnet") and spec.cropped_pixels in PIXELS_FOR_WINOGRAD


def accelerate(algorithm: Algorithm, how: Acceleration) -> None:
    """Change `algorithm` in place, but for `compiling`. Its state keeps its names and types."""
    for optimizer in algorithm.optimizers.values():
        for group in optimizer.param_groups:
            group["fused"] = how.fused or None
    if how.munit_convolutions:
        use_faster_convolutions(getattr(algorithm, "transformation", algorithm))
    if algorithm.classifies:
        for module in algorithm.classifier.modules():
            if isinstance(module, ConvNet | Backbone):
                speed_up(module, how.channels_last, how.bfloat16)
                if how.winograd:
                    use_winograd(module)
        algorithm.joint_passes = how.joint_passes and not mixes_images(algorithm.classifier.train())


@contextmanager
def as_shipped(algorithm: Algorithm) -> Iterator[None]:
    """Turn bfloat16 off, so that a score is that of the model which users open and export."""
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
    with ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        for owner, name in algorithm.worth_compiling():
            method = _compiled(owner, getattr(owner, name), how.cuda_graphs)
            stack.enter_context(replacing(owner, name, method))
        # DDG and SagNet go backward through one graph twice, so it may not give its buffers away.
        stack.enter_context(config.patch(donated_buffer=False))
        stack.enter_context(torch._dynamo.config.patch(fail_on_recompile_limit_hit=True))
        yield


def _compiled(owner: nn.Module, plain: Callable[..., Any], graphs: bool) -> Callable[..., Any]:
    fast = torch.compile(plain, dynamic=False, mode="reduce-overhead" if graphs else None)
    return lambda *arguments, **options: (fast if owner.training else plain)(*arguments, **options)


def takes_channels_last(spec: RunSpec, device: torch.device) -> bool:
    kind = kind_of(spec.backbone)
    if kind == "own":  # The user's module may call view on its maps.
        return False
    large = kind != "small" or int(spec.hyperparameters.get("width") or 0) >= WIDE
    return device.type == "cuda" or (device.type == "cpu" and large)


def takes_bfloat16(spec: RunSpec, device: torch.device) -> bool:
    if spec.precision != "auto":
        return spec.precision == "bfloat16"
    return takes_channels_last(spec, device) and has_bfloat16(device)


def speed_up(featurizer: Featurizer, channels_last: bool, bfloat16: bool) -> None:
    featurizer.channels_last = channels_last
    featurizer.in_bfloat16 = bfloat16
    if channels_last:
        featurizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def after_failure(how: Acceleration, error: Exception, device: torch.device) -> Acceleration | None:
    """Other paths on which the same run may succeed, if there are any."""
    if isinstance(error, InputError | RunError):
        return None
    if is_out_of_memory(error):
        smaller = [size for size in SPLITS if size < (how.split or math.inf)]
        if device == CPU or not smaller:
            return None
        log.warning("The GPU ran out of memory. Going on with %d images a pass.", smaller[0])
        # Compiled passes keep their activations, so a split run has none.
        off = dict.fromkeys(["compiled", "cuda_graphs", "resident"], False)
        return how.model_copy(update=off | {"split": smaller[0], "prefetch": True})
    if not how.compiled:
        return None
    # Compiling can fail in any pass, with any kind of error.
    log.warning("Training without torch.compile: %s", str(error).strip().split("\n")[0])
    return how.model_copy(update={"compiled": False, "cuda_graphs": False})
