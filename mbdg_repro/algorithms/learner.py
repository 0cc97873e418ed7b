"""What the training loop needs of anything that it trains."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from mbdg_repro.data import Batch
from mbdg_repro.errors import InputError
from mbdg_repro.search import Range
from mbdg_repro.spec import RunSpec
from mbdg_repro.transformations import Transformation
from mbdg_repro.validation import Settings

Terms = dict[str, Tensor]
"""Named scalars of one step, which become the run's curves. Causes come before their sums."""

ALGORITHMS: dict[str, type["Learner"]] = {}


@dataclass(frozen=True)
class Task:
    """What a learner is told about its data."""

    channels: int
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    backbone: nn.Module | None = None
    """The user's own module, if the spec names one."""


class Learner(nn.Module, ABC):
    """Anything that the loop trains. A subclass declared with a `name` is registered under it.

    Its complete state is its `state_dict` and its `optimizers`. Random draws use the global
    generators, which the loop seeds at every step.
    """

    class Hyperparameters(Settings):
        learning_rate: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 0.0
        schedule: Literal["constant", "cosine"] = "constant"

    name: ClassVar[str]
    title: ClassVar[str]
    profile_sections: ClassVar[tuple[str, ...]] = ()
    """Sections of a profile that apply before the one with this learner's name."""
    uses_transformation: ClassVar[bool] = False
    accepts_generator: ClassVar[bool] = False
    """Whether some of its settings make it need a run that is trained first."""
    search: Mapping[str, Range | str] = {}
    """The ranges of its own settings in a random search. A name borrows that setting's range."""
    smallest_batch: ClassVar[int] = 1
    """The fewest images of each domain that its loss is defined for."""
    needs_partners: bool = False
    """Whether its batches must carry `partners`."""

    def __init_subclass__(cls, name: str | None = None, title: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.name, cls.title = name, title or name
            ALGORITHMS[name] = cls

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__()
        self.spec = spec
        self.task = task
        self.hyperparameters: Any = self.Hyperparameters.model_validate(spec.hyperparameters)
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.transformation: Transformation

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @classmethod
    def generator_for(cls, spec: RunSpec) -> str | None:
        """The name of the learner that must be trained before this run, if there is one."""
        return "munit" if spec.transformation == "learned" else None

    @classmethod
    def settings_for_generator(cls, spec: RunSpec) -> dict[str, Any]:
        """The settings that this run hands down to its generator."""
        return {}

    def load_pretrained(self) -> None:
        """Load the weights that training starts from. A finished run never needs them."""

    def use_generator(self, trained: "Learner") -> None:
        """Take what is needed from the finished run of `generator_for`."""
        self.transformation = trained.as_transformation()

    def as_transformation(self) -> Transformation:
        raise InputError(f"{self.spec.key} learned no G. Only a run of munit does.")

    @classmethod
    def check(cls, spec: RunSpec) -> None:
        """Raise `InputError` if the settings, each valid alone, do not fit together."""

    def worth_compiling(self) -> list[tuple[object, str]]:
        """The methods that do a step's arithmetic, each after its owner. None draws on the CPU."""
        return []

    @abstractmethod
    def update(self, batch: Batch) -> Terms:
        """Take one training step."""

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

    def complete_state(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {"weights": self.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state["weights"])
        for name, optimizer in self.optimizers.items():
            # The checkpoint may come from a device with another memory layout and kind of Adam.
            optimizer.load_state_dict(
                optimizer.state_dict() | {"state": state["optimizers"][name]["state"]}
            )
            for weight, moments in optimizer.state.items():
                for moment in ("exp_avg", "exp_avg_sq"):
                    moments[moment] = torch.empty_like(weight).copy_(moments[moment])
