"""A frozen backbone as a stem: its features take the place of the images, and are cached.

An algorithm then gets "images" of (1 + draws, F, 1): an image's own features, and then those of
each draw of G. Neither it, nor the loop, nor scoring can tell.

The cache knows an image by its pixels, the backbone and what G did to it, so algorithms, trials and
datasets share it. A fixed G's copies serve all held-out domains, and a learned one's never do.
"""

import hashlib
import json
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from mbdg_repro.applied.foundation.adapter import as_stored
from mbdg_repro.core.errors import DivergedError
from mbdg_repro.core.loop import progress_bar
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.seeding import seed_of, seeded
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.experiments.datasets import Benchmark, Domain, Split
from mbdg_repro.experiments.devices import in_precision
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.runs.acceleration import speed_up, takes_bfloat16, takes_channels_last
from mbdg_repro.experiments.runs.transformations import roles_of_g
from mbdg_repro.experiments.spec import BACKBONE, RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import CACHE, store_folder
from mbdg_repro.experiments.system import home_folder

CHUNK = 16
log = logging.getLogger(__name__)


class FeatureCache:
    """Rows of features by a number for each image, in files that are only ever added.

    Args:
        identity: all else that decides a row, such as the digest of the backbone's weights.
    """

    def __init__(self, *identity: object) -> None:
        name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        self.folder = home_folder() / CACHE / "features" / name
        self.rows: dict[int, Tensor] = {}
        self._unsaved: list[int] = []
        self._files_read: set[Path] = set()

    def read(self) -> None:
        """What has been saved since the last call, by this process or another."""
        for file in sorted(set(self.folder.glob("*.pt")) - self._files_read):
            content = checkpoints.load(file)
            self._files_read.add(file)
            if content is None:
                log.warning("%s is damaged. Its features are computed again.", file)
                file.unlink(missing_ok=True)
            else:
                self.rows.update(zip(content["keys"].tolist(), content["rows"], strict=True))

    def add(self, keys: Sequence[int], rows: Tensor) -> None:
        self.rows.update(zip(keys, rows, strict=True))
        self._unsaved += keys

    def save(self) -> None:
        if not self._unsaved:
            return
        file = self.folder / f"{uuid.uuid4().hex}.pt"
        rows = torch.stack([self.rows[key] for key in self._unsaved])
        checkpoints.save(file, {"keys": torch.tensor(self._unsaved), "rows": rows})
        self._files_read.add(file)
        self._unsaved = []

    def lock(self, keys: Sequence[int]) -> BaseFileLock:
        """A lock for the process that computes these rows, so that workers share the work."""
        store_folder(CACHE, "features")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable_home(self.folder, error) from error
        return FileLock(self.folder / f"{seed_of(*keys):x}.lock")


@dataclass
class StoredDraws(Transformation):
    """G on features: its draws were made beforehand, and are only looked up."""

    draws: int

    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        return images.take_along_dim(codes[:, None, None, None], dim=1).expand_as(images)

    def draw_codes(self, count: int) -> Tensor:
        return 1 + torch.randint(self.draws, (count,))


@dataclass(frozen=True)
class Piece:
    """The features of some images, as they are or under one draw of G."""

    title: str
    cache: FeatureCache
    chunks: list[Split]
    keys: list[list[int]]
    """Of each chunk's images, in the cache."""
    G: Transformation | None = None
    codes: list[Tensor] = field(default_factory=list)

    @property
    def all_keys(self) -> list[int]:
        return [key for keys in self.keys for key in keys]

    @property
    def missing(self) -> int:
        return len(set(self.all_keys).difference(self.cache.rows))

    def rows(self) -> Tensor:
        return torch.stack([self.cache.rows[key] for key in self.all_keys])


class Stem:
    """The frozen backbone of `spec`. `digests` has the weights' digest of each run it needs."""

    def __init__(
        self,
        spec: RunSpec,
        backbone: Featurizer,
        digests: Mapping[str, str],
        device: torch.device,
        progress: bool = False,
    ) -> None:
        self.spec = spec
        self.backbone = backbone.to(device).eval()
        self.device = device
        self.progress = progress
        frozen = spec.needs[BACKBONE].model_copy(update={"precision": spec.precision})
        speed_up(backbone, takes_channels_last(frozen, device), takes_bfloat16(frozen, device))
        network = [digests[BACKBONE], frozen.backbone, frozen.code, frozen.revision, spec.pixels]
        network += [spec.precision, backbone.in_bfloat16]
        network += [spec.crop] if spec.crop < 1 else []
        self.plain = FeatureCache(network)
        learned = [digests.get(role) for role in roles_of_g(spec).values()]
        G = [spec.name_of_g, spec.strength, spec.code.get("G"), spec.revision, learned]
        self.under_g = FeatureCache(network, G)

    def in_place_of(
        self, data: Benchmark, G: Transformation | None
    ) -> tuple[list[Domain], Transformation | None]:
        """The run's domains and its G, on features."""
        pieces = self.pieces(data, G)
        self.compute([piece for of_domain in pieces.values() for piece in of_domain])
        domains = [
            self._featurized(domain, pieces[domain.name]) for domain in data.domains_for(self.spec)
        ]
        return domains, None if G is None else StoredDraws(self.spec.stored_draws)

    def features_of(self, data: Benchmark, images: Split) -> Split:
        if not len(images):
            return images
        piece = self._plain_piece("Features", data, list(images.chunks(CHUNK)))
        self.compute([piece])
        rows = torch.arange(len(images))
        return replace(images, array=piece.rows().numpy(), rows=rows, pixels=None)

    def pieces(self, data: Benchmark, G: Transformation | None) -> dict[str, list[Piece]]:
        """The images to compute, by domain. Only the run's own domains pass through G."""
        pieces = {}
        for name in data.domains:
            # Trial 0's order depends on the pixels alone, so every trial has the same draws.
            splits = data.domain(name, 0, self.spec.pixels).parts.values()
            chunks = [chunk for split in splits for chunk in split.chunks(CHUNK)]
            plain = self._plain_piece(f"Features of {name}", data, chunks)
            pieces[name] = [plain]
            if G is not None and name in data.sources(self.spec.held_out):
                draws = range(1, self.spec.stored_draws + 1)
                pieces[name] += [self._drawn_piece(plain, G, name, draw) for draw in draws]
        return pieces

    def compute(self, pieces: Sequence[Piece]) -> None:
        """First the pieces that no other process is at, and then wait for the rest."""
        for waits in (False, True):
            for piece in pieces:
                piece.cache.read()
                if not piece.missing:
                    continue
                with suppress(Timeout), piece.cache.lock(piece.all_keys).acquire(blocking=waits):
                    piece.cache.read()
                    self._compute(piece)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        with in_precision(self.spec.precision):
            features = as_stored(self.backbone(images)).cpu()
        if not features.isfinite().all():
            raise DivergedError("The backbone's features are not finite.")
        return features

    def _plain_piece(self, title: str, data: Benchmark, chunks: list[Split]) -> Piece:
        return Piece(title, self.plain, chunks, [data.numbers(chunk) for chunk in chunks])

    def _drawn_piece(self, plain: Piece, G: Transformation, domain: str, draw: int) -> Piece:
        keys = []
        codes = []
        for position, numbers in enumerate(plain.keys):
            with seeded("features", domain, str(draw), position):
                codes.append(G.draw_codes(len(numbers)))
            pairs = zip(numbers, codes[-1].tolist(), strict=True)
            keys.append([seed_of(number, str(code)) for number, code in pairs])
        return Piece(f"{plain.title}, draw {draw}", self.under_g, plain.chunks, keys, G, codes)

    @torch.no_grad()
    def _compute(self, piece: Piece) -> None:
        cache = piece.cache
        saved_at = time.monotonic()
        try:
            with progress_bar(piece.title, piece.missing, 0, "image", self.progress) as bar:
                for position, keys in enumerate(piece.keys):
                    missing = torch.tensor([key not in cache.rows for key in keys])
                    if not missing.any():
                        continue
                    images = piece.chunks[position][missing].images(self.device)
                    if piece.G is not None:
                        with seeded(*keys, device=self.device), in_precision(self.spec.precision):
                            images = piece.G.with_drawn(images, piece.codes[position][missing])
                    cache.add(torch.tensor(keys)[missing].tolist(), self.encode(images))
                    bar.update(len(images))
                    if time.monotonic() - saved_at >= checkpoints.CHECKPOINT_SECONDS:
                        cache.save()
                        saved_at = time.monotonic()
        finally:
            cache.save()

    def _featurized(self, domain: Domain, pieces: Sequence[Piece]) -> Domain:
        array = torch.cat([piece.rows() for piece in pieces], dim=1)
        rows, places = Split.joined(pieces[0].chunks).rows.sort()
        parts: dict[str, Any] = {}
        for part, split in domain.parts.items():
            features = array[:, :1] if part == "train" and not self.spec.transformation else array
            positions = places[torch.searchsorted(rows, split.rows)]
            parts[part] = replace(split, array=features.numpy(), rows=positions, pixels=None)
        return replace(domain, **parts)
