"""Stored features: a frozen backbone's output for each image, and for each stored draw of G.

One run holds the backbone's weights. One more for each domain, and for each draw, holds features.
Those of the images themselves depend on no trial, algorithm or held-out domain. Those of a draw
depend on G, and so on the domains that a learned G has seen.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.data import Benchmark, Domain, Split
from mbdg_repro.devices import in_precision
from mbdg_repro.errors import DivergedError
from mbdg_repro.networks.adapter import as_stored
from mbdg_repro.networks.backbones import kind_of
from mbdg_repro.networks.classifiers import Featurizer
from mbdg_repro.runs import checkpoints, loop
from mbdg_repro.runs.acceleration import Acceleration, choose_acceleration, speed_up
from mbdg_repro.runs.record import History
from mbdg_repro.runs.revisions import revision_of
from mbdg_repro.runs.store import RunFolder
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import BACKBONE, FEATURES, RunSpec, Value
from mbdg_repro.system import progress_bar
from mbdg_repro.transformations import Transformation

CHUNK = 16


def role_of(domain: str, draw: int) -> str:
    """Draw 0 is the images as they are."""
    return f"draw {draw} of {domain}"


def runs_for(spec: RunSpec, data: Benchmark) -> dict[str, RunSpec]:
    """What a classifier on stored features needs, by role. Only its own domains pass through G."""
    shared: dict[str, Any] = {"held_out": (), "trial": 0, "steps": 1, "batch_size": CHUNK}
    shared |= spec.model_dump(include={"revision", "dataset", "fingerprint", "profile", "pixels"})
    small = kind_of(spec.backbone) == "small"
    backbone = RunSpec(
        **shared | spec.model_dump(include={"backbone", "backbone_folder", "backbone_weights"}),
        algorithm=BACKBONE,
        hyperparameters={"width": spec.hyperparameters["width"]} if small else {},
    )
    backbone = backbone.model_copy(update={"revision": revision_of(backbone, data)})
    shared |= {"algorithm": FEATURES, "precision": spec.precision, "needs": {BACKBONE: backbone}}
    under: dict[str, Any] = {"transformation": spec.name_of_g, "strength": spec.strength}
    if (generator := spec.run_of_g) is not None:
        under |= {"generator": generator, "held_out": generator.held_out}
    runs = {BACKBONE: backbone}
    for domain in data.domains:
        for draw in range(1 + spec.stored_draws * (domain in data.sources(spec.held_out))):
            which: dict[str, Value] = {"domain": domain, "draw": draw}
            fields = shared | (under if draw else {})
            # Unchecked: a G that the user chose can only be compared with a complete spec.
            run = RunSpec.model_construct(**fields, hyperparameters=which)
            runs[role_of(domain, draw)] = run.model_copy(
                update={"revision": revision_of(run, data)}
            )
    return runs


def in_order(data: Benchmark, domain: str, pixels: int) -> list[Split]:
    """The order of stored features is trial 0's, which depends on the images' pixels alone."""
    return list(data.domain(domain, 0, pixels).parts.values())


def featurized(data: Benchmark, spec: RunSpec, read: Callable[[RunSpec], Tensor]) -> list[Domain]:
    """The domains of `spec`, with what `read` gives of its runs in place of images."""
    return [_featurized(domain, data, spec, read) for domain in data.domains_for(spec)]


def _featurized(
    domain: Domain, data: Benchmark, spec: RunSpec, read: Callable[[RunSpec], Tensor]
) -> Domain:
    roles = (role_of(domain.name, draw) for draw in range(1 + spec.stored_draws))
    array = torch.cat([read(spec.needs[role]) for role in roles if role in spec.needs], dim=1)
    rows, places = Split.joined(in_order(data, domain.name, spec.pixels)).rows.sort()
    parts: dict[str, Any] = {}
    for part, split in domain.parts.items():
        features = array[:, :1] if part == "train" and not spec.transformation else array
        positions = places[torch.searchsorted(rows, split.rows)]
        parts[part] = replace(split, array=features.numpy(), rows=positions, pixels=None)
    return replace(domain, **parts)


class Encoder:
    """Computes one run of features, a chunk at a time. It resumes like any other run."""

    def __init__(
        self, spec: RunSpec, backbone: Featurizer, G: Transformation | None, device: torch.device
    ) -> None:
        self.spec, self.backbone, self.G, self.device = spec, backbone.to(device).eval(), G, device
        usual = spec.needs[BACKBONE].model_copy(update={"precision": spec.precision})
        how = choose_acceleration(usual, device)
        self.acceleration = Acceleration(bfloat16=how.bfloat16, channels_last=how.channels_last)
        speed_up(self.backbone, self.acceleration)

    @torch.no_grad()
    def encode(self, chunk: Split, position: int) -> Tensor:
        which, images = self.spec.hyperparameters, chunk.images(self.device)
        name = (FEATURES, str(which["domain"]), str(which["draw"]), position)
        with seeded(*name, device=self.device), in_precision(self.spec.precision):
            stored = as_stored(self.backbone(self.G.sample(images) if self.G else images)).cpu()
        if not stored.isfinite().all():
            raise DivergedError(f"The backbone's features of {which['domain']} are not finite.")
        return stored

    def run(self, splits: Sequence[Split], progress: bool) -> tuple[History, Tensor]:
        """A step of its history is a chunk. The features are (images, 1, F, 1)."""
        folder, history, done = RunFolder.of(self.spec.key), History(), []
        if (checkpoint := checkpoints.newest_checkpoint(folder)) is not None:
            history, done = History.model_validate(checkpoint["history"]), [checkpoint[FEATURES]]
        history.environments.append(loop.environment_of(self.device, history.step))
        history.environments[-1].acceleration = self.acceleration.names
        chunks = [chunk for split in splits for chunk in split.chunks(CHUNK)]
        title = "Features of {domain}, draw {draw}".format(**self.spec.hyperparameters)
        count, before = sum(map(len, splits)), sum(map(len, done))
        with (
            progress_bar(title, count, before, "image", progress) as bar,
            closing(checkpoints.Saver(folder, loop.CHECKPOINT_SECONDS)) as saver,
        ):
            for chunk in chunks[history.step :]:
                started = time.monotonic()
                done.append(self.encode(chunk, history.step))
                history.step += 1
                history.seconds += time.monotonic() - started
                bar.update(len(chunk))
                if saver.is_due():
                    state = {FEATURES: torch.cat(done), "history": history.model_dump(mode="json")}
                    saver.save(history.step, state)
        return history, torch.cat(done)
