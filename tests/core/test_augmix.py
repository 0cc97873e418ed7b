import pytest
import torch
from helpers import after_first_adam_step, assert_weights, cross_entropy, learner_and_batch
from helpers import probabilities as softmax

from mbdg_repro.core.augmentation import augmix


def test_one_step_equals_hand_arithmetic(rotated):
    learner, batch = learner_and_batch(rotated, "augmix")
    views = [batch.images, batch.images.flip(2), batch.images / 2]
    learner.augment = lambda images: torch.cat(views[1:])
    predictions = [softmax(learner.classifier(view)) for view in views]
    mixture = sum(predictions) / 3
    divergence = sum((p * (p / mixture).log()).sum(dim=1).mean() for p in predictions) / 3
    loss = cross_entropy(learner.classifier(batch.images), batch.labels) + 12 * divergence
    expected = after_first_adam_step(loss, learner.classifier, 0.001)
    learner.update(batch)
    assert_weights(learner.classifier, expected)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_each_image_gets_its_own_draw(channels):
    copies = torch.rand(1, channels, 16, 16).expand(6, -1, -1, -1)
    mixed = augmix(copies)
    assert mixed.shape == copies.shape
    assert len(mixed.unique(dim=0)) == 6


def test_images_that_share_a_draw_keep_their_places():
    images = torch.zeros(8, 1, 16, 16)
    images[[1, 6], :, 4:12, 4:12] = 0.4
    assert augmix(images, images_per_draw=3).flatten(1).amax(dim=1).nonzero().tolist() == [[1], [6]]
