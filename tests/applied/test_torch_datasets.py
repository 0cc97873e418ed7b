"""torch Datasets as data."""

import numpy as np
import pytest
import torch
from image_sets import DOMAINS
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import mbdg_repro


@pytest.mark.parametrize("transform", [None, to_tensor, pil_to_tensor, np.array])
def test_they_are_the_same_data_as_their_folder(folder, home, transform):
    datasets = {name: Subset(ImageFolder(folder / name, transform), range(10)) for name in DOMAINS}
    for _ in range(2):
        data = mbdg_repro.load(datasets)
        assert (data.fingerprint, data.classes) == (
            mbdg_repro.load(folder).fingerprint,
            ("cat", "dog"),
        )
    assert len(list((home / "datasets").iterdir())) == 1
    assert mbdg_repro.load(data.origin.data).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (TensorDataset(-torch.ones(2, 3, 4, 4), torch.arange(2)), "Item 0.*Leave out Normalize"),
        (TensorDataset(torch.ones(2, 3, 4, 4)), "not an image and a label"),
        ([], "has no images"),
        ("a/path", "must be a Dataset"),
    ],
)
def test_a_faulty_one_is_named(dataset, cause):
    with pytest.raises(mbdg_repro.InputError, match=cause):
        mbdg_repro.load({"site": dataset})
