"""A stand-in for a GPU on a machine without one: the meta device, made as strict as CUDA."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mbdg_repro.applied.foundation.stem import Piece, Stem
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.backbones.by_name import featurizer_for
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.acceleration import Acceleration, accelerate
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.loop import Loop
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.spec import BACKBONE, RunSpec
from mbdg_repro.experiments.store.folder import RunFolder

META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Refuses mixed devices, copies that make the host wait, and draws that a CPU cannot repeat.

    A meta tensor has no values, so it refuses to be read by itself.
    """

    def __torch_dispatch__(
        self, operation: Callable, types: object, arguments: tuple = (), options: dict | None = None
    ) -> object:
        options = options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        there = options.get("device") == META or any(tensor.is_meta for tensor in tensors)
        here = [tensor for tensor in tensors if not tensor.is_meta]
        if there and operation is torch.ops.aten._to_copy.default:
            if here and not options.get("non_blocking"):
                raise RuntimeError("A copy to the device makes the host wait.")
        elif there and any(tensor.ndim for tensor in here):  # CUDA accepts a CPU's scalars too.
            raise RuntimeError(f"{operation} was given tensors on two devices.")
        elif there and torch.Tag.nondeterministic_seeded in operation.tags:
            raise RuntimeError(f"{operation} draws on the device.")
        return operation(*arguments, **options)


@contextmanager
def moving_in_place() -> Iterator[None]:
    """Or `to("meta")` would make new parameters, and leave the optimizers with the old ones."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


class NoiseStem(Stem):
    """Gives noise in place of features. It has no weights, and writes nothing."""

    def __init__(self, spec: RunSpec, data: Benchmark, device: torch.device) -> None:
        records = {role: RunFolder.of(run.key).read_record() for role, run in spec.needs.items()}
        digests = {role: run.key for role, run in spec.needs.items()}
        digests |= {role: record.weights_sha256 for role, record in records.items() if record}
        with seeded("probe"):
            backbone = featurizer_for(spec.needs[BACKBONE], data.channels)
        super().__init__(spec, backbone, digests, device)

    def compute(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            keys = piece.all_keys
            piece.cache.add(keys, torch.randn(len(keys), 1, self.backbone.size, 1))


def untrained_loop(spec: RunSpec, data: Benchmark, device: torch.device) -> Loop:
    trainer = Trainer(data, device)
    inputs = inputs_of(spec)
    if spec.stored_features:
        inputs.stem = NoiseStem(spec, data, device)
        inputs.backbone = inputs.stem.backbone

    def frozen(run: RunSpec) -> Algorithm:
        return trainer.untrained(inputs_of(run)).eval().requires_grad_(False)

    return trainer.loop(inputs, trainer.untrained(inputs), frozen)


def rehearse(spec: RunSpec, data: Benchmark) -> Algorithm:
    """Take steps of `spec` on the meta device, from its stored bytes to each optimizer's update."""
    with moving_in_place():
        loop = untrained_loop(spec, data, META)
        accelerate(algorithm := loop.algorithm, Acceleration(joint_passes=True))
    for step in range(2):  # DANN's two optimizers take turns.
        with OneDevice():
            terms = algorithm.train().update(loop.sources.batch(step, spec.batch_size, META))
        if stray := [name for name, term in terms.items() if not term.is_meta]:
            raise RuntimeError(f"The term {stray[0]!r} is not on the device.")
        if not (idle := [name for name, each in algorithm.optimizers.items() if not each.state]):
            return algorithm
    raise RuntimeError(f"The optimizer {idle[0]!r} took no step.")
