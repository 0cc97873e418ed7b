"""Each baseline's defining quantity, against a calculation that shares no code with it."""

import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import (
    after_first_adam_step,
    assert_weights,
    cross_entropy,
    learner_and_batch,
    probabilities,
    small,
    train,
)
from scipy.spatial.distance import cdist

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.datasets import Split
from mbdg_repro.experiments.runs.scoring import predicted_labels

RATE = 1e-3
CLASSIFIERS = [name for name, learner in ALGORITHMS.items() if learner.classifies]


def parts(batch):
    return [batch[batch.domains == domain] for domain in batch.domains.unique()]


def risks(classifier, batch):
    return torch.stack([cross_entropy(classifier(p.images), p.labels) for p in parts(batch)])


def features_by_domain(model, batch):
    return [model.classifier.featurizer(p.images).detach().numpy() for p in parts(batch)]


def close(actual, expected):
    assert torch.as_tensor(actual).item() == pytest.approx(torch.as_tensor(expected).item(), 1e-6)


def test_irm_penalises_the_slope_of_the_risk_in_the_logits_scale(rotated):
    model, batch = learner_and_batch(rotated, "irm", batch_size=5)

    def slope(part):
        logits, h = model.classifier(part.images), 1e-5
        up, down = (cross_entropy(scale * logits, part.labels) for scale in (1 + h, 1 - h))
        return (up - down) / (2 * h)

    products = [slope(part[0::2]) * slope(part[1::2]) for part in parts(batch)]
    close(model.loss(batch)["penalty"], sum(products) / 5)


def test_vrex_penalises_the_variance_of_the_risks(rotated):
    model, batch = learner_and_batch(rotated, "vrex")
    close(model.loss(batch)["penalty"], np.var(risks(model.classifier, batch).tolist()))


@pytest.mark.parametrize("algorithm", ["irm", "vrex"])
def test_the_weight_jumps_and_adam_restarts_at_the_anneal_step(rotated, algorithm):
    model, before = learner_and_batch(rotated, algorithm, step=2, anneal_steps=3, weight=70)
    terms = model.update(before)
    close(terms["loss"], terms["risk"] + terms["penalty"])

    _, batch = learner_and_batch(rotated, algorithm, step=3)
    terms = model.loss(batch)
    expected = after_first_adam_step(terms["risk"] + 70 * terms["penalty"], model.classifier, RATE)
    model.update(batch)
    assert_weights(model.classifier, expected)


def test_groupdro_weights_domains_by_the_exponent_of_their_summed_risks(rotated):
    model, batch = learner_and_batch(rotated, "groupdro", group_step=3)
    total = 0
    for _ in range(3):
        now = risks(model.classifier, batch).detach().numpy()
        total = total + now
        close(model.update(batch)["loss"], np.average(now, weights=np.exp(3 * total)))


def test_mixup_mixes_images_and_losses_in_one_proportion(rotated):
    model, batch = learner_and_batch(rotated, "mixup", alpha=2)
    with seeded("test"):
        ring, shares = torch.randperm(5), np.random.beta(2, 2, 5)
    expected, domains = 0, parts(batch)
    for position, share in enumerate(shares):
        a, b = domains[ring[position]], domains[ring[(position + 1) % 5]]
        logits = model.classifier(share * a.images + (1 - share) * b.images)
        expected += share * cross_entropy(logits, a.labels)
        expected += (1 - share) * cross_entropy(logits, b.labels)
    with seeded("test"):
        close(model.loss(batch)["loss"], expected / 5)


def test_mldg_adds_the_gradient_of_a_clone_that_took_a_real_adam_step(colored):
    model, batch = learner_and_batch(colored, "mldg", weight=0.3, weight_decay=0.1)
    expected = [torch.zeros_like(weight) for weight in model.classifier.parameters()]
    for first, second in itertools.permutations(parts(batch)):
        clone = copy.deepcopy(model.classifier)
        adam = torch.optim.Adam(clone.parameters(), RATE, weight_decay=0.1)
        for part, share in [(first, 1 / 2), (second, 0.3 / 2)]:
            adam.zero_grad()
            cross_entropy(clone(part.images), part.labels).backward()
            for total, weight in zip(expected, clone.parameters(), strict=True):
                total += share * weight.grad
            adam.step()
    model.update(batch)
    torch.testing.assert_close([w.grad for w in model.classifier.parameters()], expected)


def test_coral_compares_means_and_covariances(rotated):
    model, batch = learner_and_batch(rotated, "coral", weight=7)
    each = [
        np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2)
        for a, b in itertools.combinations(features_by_domain(model, batch), 2)
    ]
    terms = model.loss(batch)
    close(terms["loss"] - risks(model.classifier, batch).mean(), 7 * np.mean(each))


def test_mmd_sums_seven_gaussian_kernels(rotated):
    model, batch = learner_and_batch(rotated, "mmd")

    def kernel(a, b):
        return sum(np.exp(-(10.0**e) * cdist(a, b, "sqeuclidean")) for e in range(-3, 4)).mean()

    pairs = itertools.combinations(features_by_domain(model, batch), 2)
    each = [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs]
    close(model.loss(batch)["penalty"], np.mean(each))


def test_dann_penalises_the_slope_of_the_domain_loss(colored):
    model, batch = learner_and_batch(colored, "dann", gradient_penalty=5, weight=2)
    features = model.classifier.featurizer(batch.images).detach()

    def summed(z):
        return len(z) * cross_entropy(model.discriminator.layers(z), batch.domains).item()

    nudges = 1e-6 * torch.eye(features.numel()).double().view(-1, *features.shape)
    slopes = np.array([(summed(features + h) - summed(features - h)) / 2e-6 for h in nudges])
    expected = (summed(features) + 5 * slopes @ slopes) / len(features)
    assert slopes @ slopes > 1e-3
    close(model.loss(batch)["loss"], risks(model.classifier, batch).mean() - 2 * expected)


def test_dann_trains_one_side_a_step(colored):
    model, _ = learner_and_batch(colored, "dann", discriminator_steps=2)
    moved = []
    for step in range(6):
        before = copy.deepcopy(model.state_dict())
        model.update(learner_and_batch(colored, "erm", step)[1])
        after = model.state_dict()
        moved.append("".join({name[0] for name in after if not after[name].equal(before[name])}))
    assert moved == list("dcddcd")


def test_cdann_is_told_the_class_and_counts_each_class_the_same(colored):
    model, batch = learner_and_batch(colored, "cdann", batch_size=5)
    batch.labels.copy_(torch.arange(10) < 3)
    per_class = []
    for label in (0, 1):
        own = batch[batch.labels == label]
        told = model.classifier.featurizer(own.images) + model.discriminator.embedding.weight[label]
        per_class.append(cross_entropy(model.discriminator.layers(told), own.domains))
    close(model.loss(batch)["discriminator"], sum(per_class) / 2)


def test_mtl_gives_the_head_a_running_mean_of_the_domains_features(colored):
    model, batch = learner_and_batch(colored, "mtl", embedding_rate=0.6)
    inner, head = model.classifier.featurizer.inner, model.classifier.head

    def logits(images, share):
        z = inner(images)
        return head(torch.hstack([z, share * z.mean(dim=0).repeat(len(z), 1)]))

    for share in (0.6, 0.6 + 0.4 * 0.6):
        expected = sum(cross_entropy(logits(p.images, share), p.labels) for p in parts(batch))
        close(model.loss(batch)["loss"], expected)
    torch.testing.assert_close(model.eval().predict(batch.images), logits(batch.images, 1))


def test_arm_adds_each_domains_mean_context_and_trains_the_context_network(colored):
    model, batch = learner_and_batch(colored, "arm")
    featurizer = model.classifier.featurizer
    maps = featurizer.context(batch.images)
    context = torch.stack([maps[batch.domains == d].mean(dim=0) for d in batch.domains])
    logits = model.classifier.head(featurizer.inner(torch.cat([batch.images, context], dim=1)))
    expected = after_first_adam_step(cross_entropy(logits, batch.labels), featurizer.context, RATE)
    before = featurizer.context[0].weight.clone()
    model.update(batch)
    assert_weights(featurizer.context, expected)
    assert not featurizer.context[0].weight.equal(before)


def test_a_split_sorted_by_class_gives_no_context_of_classmates(colored, monkeypatch):
    model = train(small(colored, "arm", batch_size=20), colored).model()
    labels = torch.arange(100) // 50
    array = np.broadcast_to(
        255 * labels.numpy().astype(np.uint8)[:, None, None, None], (100, 2, 4, 4)
    )
    shares = []

    def predict(self, images):
        shares.append(images.mean().item())
        return torch.stack([1 - images[:, 0, 0, 0], images[:, 0, 0, 0]], dim=1)

    monkeypatch.setattr(type(model), "predict", predict)
    assert predicted_labels(model, Split(array, torch.arange(100), labels)).equal(labels)
    assert len(shares) == 5 and all(0 < share < 1 for share in shares)


def test_sagnet_mixes_styles_then_reads_style_alone_then_hides_it(colored):
    model, batch = learner_and_batch(colored, "sagnet")
    start = copy.deepcopy(model)

    def restyled(content, mean, variance):
        scale = (variance + 1e-5) / (content.var(1, ddof=1) + 1e-5)
        centred = content - content.mean(1)[:, None]
        return torch.tensor(centred * np.sqrt(scale)[:, None] + mean[:, None])

    with seeded("test"):
        first, a = torch.randperm(8), torch.rand(8).double().numpy()
        second, third = torch.randperm(8), torch.randperm(8)
    with seeded("test"):
        terms = model.update(batch)

    z = start.classifier.featurizer(batch.images).detach().numpy()
    mixed = restyled(z, *(a * s + (1 - a) * s[first] for s in (z.mean(1), z.var(1, ddof=1))))
    close(terms["risk"], cross_entropy(start.classifier.head(mixed), batch.labels))

    with seeded("test"):
        stepped = after_first_adam_step(start.loss(batch)["loss"], start.classifier, RATE)
    torch.nn.utils.vector_to_parameters(
        torch.cat([weight.flatten() for weight in stepped]), start.classifier.parameters()
    )
    z = start.classifier.featurizer(batch.images).detach().numpy()
    styled = [restyled(z[order], z.mean(1), z.var(1, ddof=1)) for order in (second, third)]
    style_risk = cross_entropy(start.style_head(styled[0]), batch.labels)
    close(terms["style_risk"], style_risk)
    close(terms["adversarial"], -probabilities(model.style_head(styled[1])).log().mean())
    assert_weights(model.style_head, after_first_adam_step(style_risk, start.style_head, RATE))
    assert_weights(model.classifier.head, stepped[-2:])


def test_rsc_silences_the_strongest_features_of_the_most_reliant_images(rotated):
    model, batch = learner_and_batch(rotated, "rsc", feature_drop=0.25, batch_drop=0.3)
    head, rows = model.classifier.head, range(20)
    z = model.classifier.featurizer(batch.images).detach().requires_grad_()
    (slopes,) = torch.autograd.grad(head(z)[rows, batch.labels].sum(), z)
    silenced = z.scatter(1, slopes.topk(4).indices, 0)
    lost = (probabilities(head(z)) - probabilities(head(silenced)))[rows, batch.labels]
    reliant = lost.topk(6).indices
    challenged = z.index_copy(0, reliant, silenced[reliant])
    close(model.loss(batch)["loss"], cross_entropy(head(challenged), batch.labels))


@pytest.mark.parametrize("algorithm", CLASSIFIERS)
def test_every_algorithm_learns_from_one_domain_under_a_drawn_setting(few, algorithm):
    colored = few["colored"]
    settings = {"transformation": "known"} if ALGORITHMS[algorithm].uses_transformation else {}
    spec = small(colored, algorithm, ["+80%", "-90%"], draw=1, steps=16, **settings)
    run = train(spec, colored)
    start = train(spec.model_copy(update={"steps": 1}), colored)
    assert list(run.record.seen) == ["+90%"]
    assert not run.model().classifier.head.weight.equal(start.model().classifier.head.weight)


@pytest.mark.parametrize("algorithm", ["arm", "mtl"])
def test_a_classifier_that_reads_its_batch_exports_with_a_timm_backbone(folder, algorithm):
    settings = {"backbone": "test_resnet", "backbone_weights": "random", "dropout": 0.5}
    data = mbdg_repro.load(folder)
    run, images = train(small(data, algorithm, steps=2, **settings), data), torch.rand(3, 3, 24, 24)
    run.export(file := folder.parent / "classifier.pt2")
    torch.testing.assert_close(
        torch.export.load(file).module()(images), run.model().predict(images)
    )


@pytest.mark.parametrize("algorithm", ["irm", "coral"])
def test_one_image_of_each_domain_is_refused_where_it_defines_no_penalty(colored, algorithm):
    with pytest.raises(InputError, match="Raise batch_size"):
        small(colored, algorithm, batch_size=1)
