"""Nothing of a held-out domain, or of a validation split, reaches any trained weight."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import small, train


def with_noise_in(data, where):
    """`data`, with random images and labels in the splits that `where(domain, split)` picks."""

    def noise(split):
        draws = np.random.default_rng(0)
        labels = torch.from_numpy(draws.integers(len(data.classes), size=len(split)))
        array = draws.integers(256, size=split.array.shape, dtype=np.uint8)
        return replace(split, array=array, labels=labels)

    def domain(name, trial, pixels):
        real = data.domain(name, trial, pixels)
        parts = [part for part in ("train", "validation") if where(name, part)]
        return replace(real, **{part: noise(getattr(real, part)) for part in parts})

    noisy = copy.copy(data)
    noisy.domain = domain
    return noisy


def digests(spec, data):
    return [train(s, data).record.weights_sha256 for s in (spec, spec.generator) if s is not None]


@pytest.mark.parametrize(
    ("dataset", "algorithm", "settings"),
    [
        ("colored", "erm", {}),
        ("colored", "mbdg", {"generator__steps": 4}),
        ("colored", "mbdg-da", {"generator__steps": 4, "constraint": "per-domain"}),
        ("rotated", "augmix", {}),
        ("rotated", "ddg-aug", {"keep_detail": True}),
        ("rotated", "ddg", {"pretrained": True, "decoder": "adain", "warp": False}),
    ],
)
def test_noise_changes_no_bit_unless_it_is_trained_on(
    request, new_home, dataset, algorithm, settings
):
    data = request.getfixturevalue(dataset)
    spec = small(data, algorithm, evaluate_every=3, **settings)
    clean, clean_scores = digests(spec, data), train(spec, data).record.evaluations

    new_home()
    noisy = with_noise_in(data, lambda name, part: name in spec.held_out or part == "validation")
    assert digests(spec, noisy) == clean
    assert train(spec, noisy).record.evaluations != clean_scores

    new_home()
    control = with_noise_in(data, lambda name, part: name == data.domains[0])
    assert not set(digests(spec, control)) & set(clean)
