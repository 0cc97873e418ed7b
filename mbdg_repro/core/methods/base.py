"""The one base class of everything that the loop trains."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn

from .. import announce
from ..batch import Batch, Partners
from ..errors import InputError, require_choice
from ..networks.classifiers import NORM_GROUPS, Classifier, ConvNet, Featurizer, device_of
from ..networks.ddg import Generator
from ..primal_dual import Constraint
from ..seeding import seeded
from ..settings import Range, Settings, Setup
from ..transformations import Transformation

Terms = dict[str, Tensor]
"""Named scalars of one step, which become the run's curves. Causes come before their sums."""
Needs = dict[str, tuple[str, dict[str, Any]]]
"""For each role, such as "generator": the algorithm that has it, and its settings."""

ALGORITHMS: dict[str, type["Algorithm"]] = {}
WIDTH = 64
WARM_SHARE = 0.1
"""Of the steps: those over which the learning rate rises, under "warm-cosine"."""


def convnet(setup: Setup, channels: int) -> Featurizer:
    return ConvNet(channels, int(setup.hyperparameters.get("width") or WIDTH), setup.dropout)


@dataclass(frozen=True)
class Task:
    """The facts about the data that size an algorithm's networks, and what builds those."""

    channels: int
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    make_featurizer: Callable[[Any, int], Featurizer] = convnet
    """From an algorithm's setup, and the channels of its input."""
    make_generator: Callable[[int, int], Generator] | None = None
    """If the inputs are no images: DDG's v and D, from the sizes of s and of v."""


class Algorithm(nn.Module):
    """A subclass declared with a `name` is registered under it. Most write only `loss`.

    Its complete state is its `state_dict` and its `optimizers`. Random draws use the global
    generators, which the loop seeds at every step.
    """

    class Hyperparameters(Settings):
        learning_rate: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 0.0
        schedule: Literal["constant", "cosine", "warm-cosine"] = "constant"
        width: int = Field(default=WIDTH, gt=0, multiple_of=NORM_GROUPS)
        """Channels of a small network's first layer, of the adapter, and of ARM's context."""

    name: ClassVar[str]
    title: ClassVar[str]
    classifies: ClassVar[bool] = True
    """Whether it has a classifier, which the loop scores. MUNIT, for one, has none."""
    uses_transformation: ClassVar[bool] = False
    search: Mapping[str, Range | str] = {}
    """The ranges of its own settings in a random search. A name borrows that setting's range."""
    without_additions: ClassVar[Mapping[str, Any]] = {}
    """If we add to its paper's method: the values that `additions=false` stands for."""
    smallest_batch: ClassVar[int] = 1
    """The fewest images of each domain that its loss is defined for."""
    needs_pixels: ClassVar[bool] = False
    """Whether it works on the images themselves, so that features cannot serve it."""
    shares_the_featurizer: ClassVar[bool] = False
    """Whether it is trained for another algorithm, whose kind of featurizer it must have."""
    extra_channels: ClassVar[int] = 0
    """How many its featurizer reads after the colours."""
    needs_partners: Partners = False
    """Whether its batches must carry `partners`, and which."""
    probed: Terms | None = None
    """At the few steps where the loop makes it a dictionary, `probe` measures into it."""
    context_size: int | None = None
    """If a prediction depends on the other images of its batch: how many to score together."""
    joint_passes = False
    """Whether batches share a forward pass. That pays on a GPU, and not on a CPU."""
    transformation: Transformation

    def __init_subclass__(cls, name: str | None = None, title: str | None = None) -> None:
        super().__init_subclass__()
        for method in ("loss", "terms"):
            if method in vars(cls) and _is_bypassed(cls, method):
                raise InputError(
                    f"{cls.__name__} writes `{method}`, which the step that it inherits never "
                    "calls. Write `update`, or subclass Algorithm or ModelBased."
                )
        if name is not None:
            cls.name = name
            cls.title = title or name
            ALGORITHMS[name] = cls
            announce("algorithm", name, cls)

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__()
        self.spec = spec
        self.task = task
        self.hyperparameters: Any = self.Hyperparameters.model_validate(spec.hyperparameters)
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if self.classifies:
            featurizer = self.make_featurizer()
            self.classifier = Classifier(featurizer, featurizer.size, len(task.classes))
            for weights in self.classifier.head.parameters():
                weights.data *= spec.head_scale
            self.add_optimizer("classifier", self.classifier.parameters())

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Transformation):  # It is frozen, so it is no part of the state.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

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
        return self.averaged if self.spec.weight_averaging else self.classifier

    def predict(self, images: Tensor) -> Tensor:
        """(N, C, H, W) in [0, 1] → (N, classes) logits."""
        return self.deployed(images)

    def make_featurizer(self) -> Featurizer:
        return self.task.make_featurizer(self.spec, self.task.channels + self.extra_channels)

    @classmethod
    def check(cls, spec: Setup) -> None:
        """Raise `InputError` if the settings, each valid alone, do not fit together."""

    @classmethod
    def needs(cls, spec: Setup) -> Needs:
        """The algorithms that are trained before this one. Those that learn G come unasked."""
        return {}

    def use(self, role: str, trained: "Algorithm") -> None:
        """Take what is wanted from the trained, frozen algorithm that `needs` named for `role`."""

    def as_transformation(self) -> Transformation:
        raise InputError(
            f"{self.title} has no G. Choose a run that learns one, or trains with one."
        )

    def worth_compiling(self) -> list[tuple[nn.Module, str]]:
        """The methods that do a step's arithmetic, each after its owner. None draws on the CPU."""
        return [(self.classifier.featurizer, "forward")] if self.classifies else []

    # What the loop calls for `weight_averaging`.

    def start_average(self) -> None:
        self.averaged = copy.deepcopy(self.classifier).requires_grad_(False)

    @torch.no_grad()
    def add_to_average(self, step: int) -> None:
        """Until the averaged steps begin, the average is the latest weights."""
        first = self.spec.steps - round(self.spec.weight_averaging * self.spec.steps)
        share = 1 / max(1, step - first + 1)
        states = (network.state_dict().values() for network in (self.averaged, self.classifier))
        for mean, latest in zip(*states, strict=True):
            mean.copy_(mean.lerp(latest, share) if mean.is_floating_point() else latest)

    # What a subclass may call.

    @property
    def device(self) -> torch.device:
        return device_of(self)

    def make_constraint(self, count: int | None = None) -> Constraint:
        """A constraint with the hyperparameters of `Constrained`, for one process."""
        settings = self.hyperparameters
        values = (settings.margin, settings.dual_step, settings.multiplier)
        return Constraint(*values, count, self.spec.steps, synchronise=False)

    def probe(self, risk: Tensor, penalty: Tensor, **others: Tensor) -> None:
        """Note the penalty's share of the classifier's gradient, by norm. No weight changes."""
        if self.probed is None:
            return
        weights = [weight for weight in self.classifier.parameters() if weight.requires_grad]
        of_risk = _gradient_norm(risk, weights)
        of_penalty = _gradient_norm(penalty, weights)
        share = (of_penalty / (of_risk + of_penalty)).nan_to_num()
        self.probed |= {"gradient_share": share, **others}

    def forward_each(self, network: nn.Module, *batches: Tensor) -> list[Tensor]:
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
            self._groups_by_rate(parameters, rate),
            lr=rate,
            betas=betas,
            weight_decay=self.hyperparameters.weight_decay if decay is None else decay,
        )

    def _groups_by_rate(
        self, parameters: Iterable[nn.Parameter], rate: float
    ) -> list[dict[str, Any]]:
        head = set(self.classifier.head.parameters()) if self.classifies else set()
        groups: dict[float, list[nn.Parameter]] = {}
        for weight in parameters:
            factor = self.spec.head_rate if weight in head else 1
            groups.setdefault(factor * rate, []).append(weight)
        return [{"params": weights, "initial_lr": lr} for lr, weights in groups.items()]

    def rate_factor(self, step: int) -> float:
        """The share of the initial learning rate that `step` uses."""
        schedule = self.hyperparameters.schedule
        if schedule == "constant":
            return 1.0
        factor = (1 + math.cos(math.pi * step / self.spec.steps)) / 2
        if schedule == "warm-cosine":
            factor *= min(1, (step + 1) / (WARM_SHARE * self.spec.steps))
        return factor

    def descend(self, name: str, loss: Tensor, step: int) -> None:
        """One step of the optimizer `name` on `loss`. No other parameter gets a gradient."""
        self.descend_together({name: loss}, step)

    def descend_together(self, losses: Mapping[str, Tensor], step: int) -> None:
        """`descend` on losses that share a graph. Every gradient is taken before any step."""
        for position, (name, loss) in enumerate(losses.items(), start=1):
            trainable = []
            for group in self.optimizers[name].param_groups:
                group["lr"] = group["initial_lr"] * self.rate_factor(step)
                trainable += [weight for weight in group["params"] if weight.requires_grad]
            self.optimizers[name].zero_grad()
            if trainable:
                loss.backward(inputs=trainable, retain_graph=position < len(losses))
        for name in losses:
            self.optimizers[name].step()


def _is_bypassed(algorithm: type[Algorithm], method: str) -> bool:
    """Whether a built-in step never reaches `method`. The class would then train as its base."""
    owners = [base for base in algorithm.__mro__ if "update" in vars(base)]
    if not owners[0].__module__.startswith(f"{__package__}."):
        return False
    named = [vars(owner)["update"].__code__.co_names for owner in owners]
    of_step = next(names for names in named if "update" not in names)  # Others call super().
    if "loss" not in of_step:
        return True
    return "loss" not in vars(algorithm) and method not in algorithm.loss.__code__.co_names


def _gradient_norm(loss: Tensor, weights: list[nn.Parameter]) -> Tensor:
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return nn.utils.get_total_norm(gradients)


def build_algorithm(name: str, spec: Setup, task: Task) -> Algorithm:
    """Untrained, with the first weights of its trial."""
    require_choice("algorithm", name, ALGORITHMS)
    with seeded(spec.trial, "initial weights"):
        algorithm = ALGORITHMS[name](spec, task)
    if spec.weight_averaging:
        algorithm.start_average()
    return algorithm


class Constrained(Algorithm.Hyperparameters):
    """The settings of an algorithm with a `Constraint`. The defaults are MBDG's."""

    margin: NonNegativeFloat = 0.025
    dual_step: NonNegativeFloat | Literal["auto"] = 0.05
    multiplier: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _require_a_margin_to_aim_at(self) -> Self:
        if self.dual_step == "auto" and self.margin == 0:
            raise ValueError("dual_step=auto aims at the margin. Set a margin above 0")
        return self
