"""The base of every algorithm that trains a classifier."""

import copy
from abc import abstractmethod
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from mbdg_repro.algorithms.learner import Learner, Task, Terms
from mbdg_repro.data import Batch
from mbdg_repro.errors import InputError
from mbdg_repro.networks.backbones import Backbone, TimmNetwork
from mbdg_repro.networks.classifiers import NORM_GROUPS, Classifier, ConvNet, Featurizer
from mbdg_repro.spec import OWN, RunSpec


class Algorithm(Learner):
    """A learner that trains a classifier. Most subclasses write only `loss`."""

    class Hyperparameters(Learner.Hyperparameters):
        width: int = Field(default=64, gt=0, multiple_of=NORM_GROUPS)
        """Channels of the ConvNet's first layer, and of ARM's context network."""

    profile_sections: ClassVar[tuple[str, ...]] = ("classifier",)
    context_size: int | None = None
    """If a prediction depends on the other images of its batch: how many to score together."""
    joint_passes = False
    """Whether batches share a forward pass. That pays on a GPU, and not on a CPU."""

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__(spec, task)
        featurizer = self.make_featurizer()
        self.classifier = Classifier(featurizer, featurizer.size, len(task.classes))
        self.add_optimizer("classifier", self.classifier.parameters())

    def make_featurizer(self, extra_channels: int = 0) -> Featurizer:
        spec, task = self.spec, self.task
        channels = task.channels + extra_channels
        if spec.backbone == "convnet":
            return ConvNet(channels, self.hyperparameters.width, spec.dropout)
        if not spec.backbone.startswith(OWN):
            network: nn.Module = TimmNetwork(spec.backbone, extra_channels, spec.frozen_stages)
        elif task.backbone is not None:
            network = copy.deepcopy(task.backbone)
        else:
            raise InputError(
                f"{spec.key} has your own backbone ({spec.backbone}), whose code is not stored. "
                "In Python, hand the module to fit(..., backbone=) or open_run(..., backbone=)."
            )
        return Backbone(network, (channels, spec.pixels), spec.freeze_batch_norm, spec.dropout)

    def load_pretrained(self) -> None:
        if self.spec.backbone_weights == "pretrained":
            (network,) = (m for m in self.classifier.modules() if isinstance(m, TimmNetwork))
            network.load_pretrained()

    def worth_compiling(self) -> list[tuple[object, str]]:
        return [(self.classifier.featurizer, "forward")]

    def through(self, network: nn.Module, *batches: Tensor) -> list[Tensor]:
        """The output of `network` for each of several batches of one size."""
        if self.joint_passes:
            return list(network(torch.cat(batches)).chunk(len(batches)))
        return [network(images) for images in batches]

    def by_domain(self, values: Tensor) -> Tensor:
        """A batch's (K·B, …) → (K, B, …)."""
        return values.unflatten(0, (len(self.task.sources), -1))

    @abstractmethod
    def loss(self, batch: Batch) -> Terms:
        """The terms of this batch. The one named "loss" is minimised."""

    def update(self, batch: Batch) -> Terms:
        terms = self.loss(batch)
        self.descend("classifier", terms["loss"], batch.step)
        return terms

    def predict(self, images: Tensor) -> Tensor:
        """(N, C, H, W) in [0, 1] → (N, classes) logits."""
        return self.classifier(images)
