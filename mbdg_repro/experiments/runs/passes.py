"""Other ways through a network: in smaller passes that are recomputed, and in bfloat16.

A split network keeps only its inputs and outputs until the backward pass, and then computes each
pass again. The algorithm sees whole batches as before. So a penalty across the batch is unchanged,
and there is one optimizer step and one dual step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from mbdg_repro.core.methods.base import Algorithm
from mbdg_repro.core.networks import munit
from mbdg_repro.core.networks.classifiers import Backbone, ConvNet
from mbdg_repro.core.networks.ddg import Generator
from mbdg_repro.core.networks.ddg_released import ReleasedDiscriminator

Method = Callable[..., Any]
Pass = tuple[nn.Module, str]
"""A network, and the name of a method of it that takes batches."""
OF_GENERATORS = (
    munit.ContentEncoder,
    munit.StyleEncoder,
    munit.Decoder,
    munit.Discriminator,
    ReleasedDiscriminator,
)


def passes_of(networks: nn.Module) -> list[Pass]:
    found: list[Pass] = []
    for module in networks.modules():
        if isinstance(module, Backbone):
            found.append((module.network, "forward"))
        elif isinstance(module, ConvNet):
            found.append((module, "features"))
        elif isinstance(module, Generator):
            found += [(module, "encode"), (module, "decode")]
        elif isinstance(module, OF_GENERATORS):
            found.append((module, "forward"))
    return found


def all_passes(algorithm: Algorithm) -> list[Pass]:
    G = [algorithm.transformation] if hasattr(algorithm, "transformation") else []
    return passes_of(nn.ModuleList([algorithm, *G]))


def frozen_generators(algorithm: Algorithm) -> list[Pass]:
    """The passes of frozen generators, except those that warp, which need float32."""
    scored = set(algorithm.deployed.modules()) if algorithm.classifies else set()
    return [
        (network, name)
        for network, name in all_passes(algorithm)
        if network not in scored
        and not any(weight.requires_grad for weight in network.parameters())
        and not getattr(network, "pose_size", 0)
    ]


@contextmanager
def in_bfloat16(
    passes: Sequence[Pass], lowering: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Run these passes under the autocast that `lowering` gives, with results in float32."""

    def lowered(method: Method, *inputs: Tensor) -> Any:
        with lowering():
            return tree_map_only(Tensor, Tensor.float, method(*inputs))

    with ExitStack() as stack:
        for network, name in passes:
            stack.enter_context(replacing(network, name, partial(lowered, getattr(network, name))))
        yield


@contextmanager
def splitting(algorithm: Algorithm, size: int, is_ours: bool = True) -> Iterator[None]:
    """Send at most `size` images through a network at once. 0 changes nothing.

    Where that would change the result, the batch stays whole, and each block is recomputed.
    Nothing is known of a backbone that is not `is_ours`, so that holds for it too.
    """
    unknown = [] if is_ours else [m.network for m in algorithm.modules() if isinstance(m, Backbone)]
    whole: dict[nn.Module, None] = {}
    with ExitStack() as stack:
        for network, name in all_passes(algorithm.train()) if size else []:
            if network in unknown or mixes_images(network) or _draws(network):
                whole |= dict.fromkeys(_blocks_of(network))
                continue
            method = partial(_in_passes, network, getattr(network, name), size)
            stack.enter_context(replacing(network, name, method))
        for block in whole:
            method = partial(_recomputed, block, block.forward)
            stack.enter_context(replacing(block, "forward", method))
        yield


@contextmanager
def replacing(network: nn.Module, name: str, method: Method) -> Iterator[None]:
    earlier = vars(network).get(name)
    setattr(network, name, method)
    try:
        yield
    finally:
        delattr(network, name)
        if earlier is not None:
            setattr(network, name, earlier)


def mixes_images(network: nn.Module) -> bool:
    norms = (m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return any(norm.training for norm in norms)


def _draws(network: nn.Module) -> bool:
    """Whether it draws random numbers, as dropout does. Smaller passes would get other ones."""
    layers = network.modules()
    return any(getattr(layer, "p", 0) or getattr(layer, "drop_prob", 0) for layer in layers)


def _blocks_of(network: nn.Module) -> list[nn.Module]:
    """The smallest modules below it that have two layers with weights."""
    blocks = []
    for child in network.children():
        layers = [m for m in child.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        if len(layers) >= 2:
            blocks += _blocks_of(child) or [child]
    return blocks


def _in_passes(network: nn.Module, method: Method, size: int, *batches: Tensor) -> Any:
    parts = zip(*(batch.split(size) for batch in batches), strict=True)
    results = [_recomputed(network, method, *part) for part in parts]
    return tree_map(lambda *outputs: torch.cat(outputs), *results)


class _Call(nn.Module):
    """`functional_call` reaches only a module's `forward`."""

    def __init__(self, network: nn.Module, method: Method) -> None:
        super().__init__()
        self.network = network
        self.forward = method


def _recomputed(network: nn.Module, method: Method, *inputs: Any, **options: Any) -> Any:
    """The second time, it has the weights and modes of the first, and changes no statistic.

    MLDG swaps the weights for one pass, and DDG's first stage freezes a network for one.
    """
    if not torch.is_grad_enabled():
        return method(*inputs, **options)
    call = _Call(network, method)
    weights = {n: w if w.requires_grad else w.detach() for n, w in call.named_parameters()}
    modes = {module: module.training for module in network.modules()}
    is_first = [True]

    def compute(*given: Any) -> Any:
        if is_first and is_first.pop():
            return method(*given, **options)
        statistics = {name: buffer.clone() for name, buffer in call.named_buffers()}
        with ExitStack() as stack:
            for module, mode in modes.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = mode
            return functional_call(call, weights | statistics, given, options)

    copies = tree_map(lambda leaf: leaf, inputs)  # DenseNet goes on adding to a list of maps.
    return checkpoint(compute, *copies, use_reentrant=False)
