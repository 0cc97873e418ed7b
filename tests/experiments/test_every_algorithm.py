"""What holds for every algorithm. A new one joins these tests by being registered."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import first_steps, interrupt, outcome, small, train

from mbdg_repro.core.methods import ALGORITHMS

CASES = [
    *(("colored", name, {}) for name in ALGORITHMS),
    # The interruption falls before, on and after the optimizer's reset.
    *(("colored", name, {"anneal_steps": step}) for name in ("irm", "vrex") for step in (3, 4, 5)),
    ("colored", "erm", {"schedule": "cosine", "dropout": 0.5, "validate_under": "learned"}),
    ("colored", "erm", {"width": 32, "pixels": 8, "precision": "bfloat16"}),
    ("colored", "erm", {"score_target": "selected", "learning_rate": 0.05}),
    ("colored", "mbdg", {"transformation": "colour", "strength": 2, "dual_step": "auto"}),
    ("colored", "mbdg", {"transformation": "colour", "constraint": "per-domain"}),
    ("colored", "erm", {"weight_averaging": 0.7, "balance_classes": True, "augmentation": "turns"}),
    ("colored", "sagnet", {"head_rate": 10, "schedule": "warm-cosine"}),
    ("colored", "dann", {"head_rate": 10}),
    ("colored", "cdann", {"gradient_penalty": 1, "discriminator_dropout": 0.5}),
    ("colored", "mbdg-da", {"dual_step": 5.0, "constraint": "per-domain"}),
    ("rotated", "mbdg-da", {"transformation": "known", "constraint": "per-domain"}),
    ("rotated", "ddg-aug", {"keep_detail": True, "tint": True}),
    ("rotated", "ddg-aug", {"pretrained": True}),
    ("rotated", "ddg", {"decoder": "adain", "warp": False, "reading": "printed"}),
    ("rotated", "ddg", {"decoder": "adain", "warp": False, "pretrained": True}),
]


def with_noise_in(data, where):
    """`data`, with random images and labels in the splits that `where(domain, split)` picks."""

    def noise(split):
        draws = np.random.default_rng(0)
        labels = torch.from_numpy(draws.integers(len(data.classes), size=len(split)))
        array = draws.integers(256, size=split.array.shape, dtype=np.uint8)
        return replace(split, array=array, labels=labels)

    def domain(name, *split):
        real = data.domain(name, *split)
        parts = [part for part in ("train", "validation") if where(name, part)]
        return replace(real, **{part: noise(getattr(real, part)) for part in parts})

    noisy = copy.copy(data)
    noisy.domain = domain
    return noisy


def digests(spec, data):
    return [train(s, data).record.weights_sha256 for s in (spec, *spec.prerequisites)]


@pytest.mark.parametrize(("dataset", "algorithm", "settings"), CASES)
def test_resume_is_exact_and_only_training_images_reach_the_weights(
    few, new_home, dataset, algorithm, settings
):
    data = few[dataset]
    spec = small(data, algorithm, evaluate_every=3, **settings)
    if spec.prerequisites:
        spec = small(data, algorithm, evaluate_every=3, generator__steps=3, **settings)
    unbroken, clean = train(spec, data), digests(spec, data)

    new_home()
    interrupt(spec, data, at=4)
    resumed = train(spec, data)
    assert first_steps(resumed) == [0, 4]
    assert outcome(resumed) == outcome(unbroken)

    new_home()
    noisy = with_noise_in(data, lambda name, part: name in spec.held_out or part == "validation")
    assert digests(spec, noisy) == clean
    if ALGORITHMS[algorithm].classifies:
        assert train(spec, noisy).record.evaluations != unbroken.record.evaluations

    new_home()
    control = with_noise_in(data, lambda name, part: name == data.domains[0])
    assert not set(digests(spec, control)) & set(clean)
