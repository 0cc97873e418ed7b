"""The one base class of everything that the loop trains."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from mbdg_repro.data import Batch
from mbdg_repro.errors import InputError
from mbdg_repro.networks.backbones import featurizer_for
from mbdg_repro.networks.classifiers import NORM_GROUPS, Classifier, Featurizer
from mbdg_repro.search import Range
from mbdg_repro.spec import RunSpec, Settings
from mbdg_repro.transformations import Transformation

Terms = dict[str, Tensor]
"""Named scalars of one step, which become the run's curves. Causes come before their sums."""
Needs = dict[str, tuple[str, dict[str, Any]]]
"""For each role, such as "generator": the algorithm of a run, and its settings."""

ALGORITHMS: dict[str, type["Algorithm"]] = {}


@dataclass(frozen=True)
class Task:
    """The facts about the data that size an algorithm's networks."""

    channels: int
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    backbone: nn.Module | None = None
    """The user's own module, if the spec names one."""


class Algorithm(nn.Module):
    """A subclass declared with a `name` is registered under it. Most write only `loss`.

    Its complete state is its `state_dict` and its `optimizers`. Random draws use the global
    generators, which the loop seeds at every step.
    """

    class Hyperparameters(Settings):
        learning_rate: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 0.0
        schedule: Literal["constant", "cosine"] = "constant"
        width: int = Field(default=64, gt=0, multiple_of=NORM_GROUPS)
        """Channels of the ConvNet's first layer, and of ARM's context network."""

    name: ClassVar[str]
    title: ClassVar[str]
    classifies: ClassVar[bool] = True
    """Whether it has a classifier, which the loop scores. MUNIT, for one, has none."""
    uses_transformation: ClassVar[bool] = False
    profile_sections: ClassVar[tuple[str, ...]] = ("classifier",)
    """Sections of a profile that apply before the one with this algorithm's name."""
    search: Mapping[str, Range | str] = {}
    """The ranges of its own settings in a random search. A name borrows that setting's range."""
    without_additions: ClassVar[Mapping[str, Any]] = {}
    """If we add to its paper's method: the values that `additions=false` stands for."""
    smallest_batch: ClassVar[int] = 1
    """The fewest images of each domain that its loss is defined for."""
    needs_partners = False
    """Whether its batches must carry `partners`."""
    context_size: int | None = None
    """If a prediction depends on the other images of its batch: how many to score together."""
    joint_passes = False
    """Whether batches share a forward pass. That pays on a GPU, and not on a CPU."""
    transformation: Transformation

    def __init_subclass__(cls, name: str | None = None, title: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.name, cls.title = name, title or name
            ALGORITHMS[name] = cls

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__()
        self.spec, self.task = spec, task
        self.hyperparameters: Any = self.Hyperparameters.model_validate(spec.hyperparameters)
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if self.classifies:
            featurizer = self.make_featurizer()
            self.classifier = Classifier(featurizer, featurizer.size, len(task.classes))
            self.add_optimizer("classifier", self.classifier.parameters())

    # What a subclass may write.

    def loss(self, batch: Batch) -> Terms:
        """The terms of this batch. The one named "loss" is minimised."""
        raise NotImplementedError(f"{self.title} must write `loss` or `update`.")

    def update(self, batch: Batch) -> Terms:
        """Take one training step."""
        terms = self.loss(batch)
        self.descend("classifier", terms["loss"], batch.step)
        return terms

    @property
    def deployed(self) -> nn.Module:
        """The one module that is used after training: scored, kept at checkpoints and exported."""
        return self.classifier

    def predict(self, images: Tensor) -> Tensor:
        """(N, C, H, W) in [0, 1] → (N, classes) logits."""
        return self.deployed(images)

    def make_featurizer(self, extra_channels: int = 0) -> Featurizer:
        return featurizer_for(self.spec, self.task.channels, extra_channels, self.task.backbone)

    @classmethod
    def check(cls, spec: RunSpec) -> None:
        """Raise `InputError` if the settings, each valid alone, do not fit together."""

    @classmethod
    def needs(cls, spec: RunSpec) -> Needs:
        """The runs that are trained, or taken from the store, before this one."""
        return {"generator": ("munit", {})} if spec.transformation == "learned" else {}

    def use(self, role: str, trained: "Algorithm") -> None:
        """Take what is wanted from the finished, frozen run that `needs` named for `role`."""
        self.transformation = trained.as_transformation()

    def as_transformation(self) -> Transformation:
        raise InputError(f"{self.spec.key} learned no G. Only a run of munit does.")

    def worth_compiling(self) -> list[tuple[nn.Module, str]]:
        """The methods that do a step's arithmetic, each after its owner. None draws on the CPU."""
        return [(self.classifier.featurizer, "forward")] if self.classifies else []

    # What a subclass may call.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def through(self, network: nn.Module, *batches: Tensor) -> list[Tensor]:
        """The output of `network` for each of several batches of one size."""
        if self.joint_passes:
            return list(network(torch.cat(batches)).chunk(len(batches)))
        return [network(images) for images in batches]

    def by_domain(self, values: Tensor) -> Tensor:
        """A batch's (K·B, …) → (K, B, …)."""
        return values.unflatten(0, (len(self.task.sources), -1))

    def add_optimizer(
        self,
        name: str,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        decay: float | None = None,
    ) -> None:
        rate = learning_rate or self.hyperparameters.learning_rate
        self.optimizers[name] = torch.optim.Adam(
            [{"params": list(parameters), "initial_lr": rate}],
            lr=rate,
            betas=betas,
            weight_decay=self.hyperparameters.weight_decay if decay is None else decay,
        )

    def rate_factor(self, step: int) -> float:
        """The share of the initial learning rate that `step` uses."""
        if self.hyperparameters.schedule == "cosine":
            return (1 + math.cos(math.pi * step / self.spec.steps)) / 2
        return 1.0

    def descend(self, name: str, loss: Tensor, step: int) -> None:
        """One step of the optimizer `name` on `loss`. No other parameter gets a gradient."""
        self.descend_together({name: loss}, step)

    def descend_together(self, losses: Mapping[str, Tensor], step: int) -> None:
        """`descend` on losses that share a graph. Every gradient is taken before any step."""
        for position, (name, loss) in enumerate(losses.items(), start=1):
            (group,) = self.optimizers[name].param_groups
            group["lr"] = group["initial_lr"] * self.rate_factor(step)
            self.optimizers[name].zero_grad()
            if trainable := [weight for weight in group["params"] if weight.requires_grad]:
                loss.backward(inputs=trainable, retain_graph=position < len(losses))
        for name in losses:
            self.optimizers[name].step()
