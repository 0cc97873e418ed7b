"""A learned G: its checks, the detail that it restores, and MUNIT as the MBDG authors train it."""

import copy
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, small, train
from image_sets import write_folder

import mbdg_repro
from mbdg_repro import InputError, check_transformation
from mbdg_repro.core import learning
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.detail import with_detail
from mbdg_repro.core.generator_checks import GeneratorChecks
from mbdg_repro.core.loop import take_step
from mbdg_repro.core.methods.base import Task, build_algorithm
from mbdg_repro.core.networks.munit import Autoencoder, Discriminator
from mbdg_repro.core.tensors import resize
from mbdg_repro.core.transformations.function import BatchFunction
from mbdg_repro.experiments.datasets.digits import installed_digits
from mbdg_repro.experiments.runs.convolutions import use_faster_convolutions
from mbdg_repro.experiments.tables.selection import outcome_of
from mbdg_repro.notebook import LAST_STEP, Layout, compare

RED_AND_GREEN = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
ORANGE_AND_BLUE = torch.tensor([[1.0, 0.5, 0.0], [0.1, 0.4, 1.0]])
PASSED = GeneratorChecks(content=1, variety=1)
FAILED = GeneratorChecks(content=1, variety=0)


def painted(ink, colours):
    return ink * colours[torch.randint(len(colours), (len(ink),))][:, :, None, None]


def digits(colours):
    torch.manual_seed(0)
    ink = torch.tensor(installed_digits().images[::20]).view(-1, 1, 28, 28) / 255
    return painted(ink, colours)


def ink_of(images):
    return images.amax(dim=1, keepdim=True)


def small_and_leaky(images, colours):
    """Recolours at half the size, and adds the lost detail back as it was."""
    shrunk = resize(images, 14)
    detail = images - resize(shrunk, 28)
    return (resize(painted(ink_of(shrunk), colours), 28) + detail).clamp(0, 1)


def any_brightness(images):
    return 0.3 + 0.7 * torch.rand(len(images), 1, 1, 1)


@pytest.mark.parametrize("colours", [RED_AND_GREEN, ORANGE_AND_BLUE])
@pytest.mark.parametrize(
    ("planted", "named"),
    [
        (lambda x, c: painted(ink_of(x), c), []),
        (lambda x, c: 0 * x, ["keep the content", "not vary"]),
        (lambda x, c: 0.01 * painted(ink_of(x), c), ["keep the content"]),
        (lambda x, c: painted(ink_of(x[torch.randperm(len(x))]), c), ["keep the content"]),
        (lambda x, c: any_brightness(x) * painted(ink_of(x), c[:1]), ["not vary"]),
        (lambda x, c: any_brightness(x) * x, ["not vary", "source's colour"]),
        (small_and_leaky, ["source's colour"]),
    ],
    ids=["right", "black", "faint", "other digits", "one colour", "own colour", "in the detail"],
)
def test_a_planted_failure_is_named(planted, named, colours):
    G = BatchFunction(lambda images: planted(images, colours))
    failures = check_transformation(G, digits(colours)).failures
    assert len(failures) == len(named), failures
    assert all(words in failure for words, failure in zip(named, failures, strict=True))


def test_grey_images_have_no_colour_to_forget():
    images = digits(torch.ones(1, 1))
    dimming = check_transformation(BatchFunction(lambda x: any_brightness(x) * x), images)
    assert dimming.colour_after is None and not dimming.failures
    (failure,) = check_transformation(BatchFunction(lambda x: x), images).failures
    assert "not vary" in failure


def test_copies_of_an_image_count_once_and_no_draw_is_disturbed():
    images = digits(RED_AND_GREEN)[:100]
    G = BatchFunction(lambda x: painted(ink_of(x), RED_AND_GREEN))
    state = torch.get_rng_state()
    assert check_transformation(G, images.repeat(3, 1, 1, 1)) == check_transformation(G, images)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("size", [(32, 32), (50, 37)])
def test_detail_changes_colour_as_the_image_did(size):
    torch.manual_seed(0)
    images = 0.5 * resize(torch.rand(4, 3, 8, 8), size) + 0.5 * torch.rand(4, 3, *size)
    mixing = torch.rand(4, 3, 3).softmax(dim=2)

    def recoloured(x):
        return torch.einsum("nij,njhw->nihw", mixing, 0.8 * x) + 0.1

    shrunk = resize(images, 16)
    redrawn = recoloured(shrunk)
    restored = with_detail(images, shrunk, redrawn)
    torch.testing.assert_close(restored, recoloured(images), rtol=0, atol=0.01)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = with_detail(images, shrunk, redrawn.bfloat16())
    torch.testing.assert_close(lowered, restored, rtol=0, atol=0.01)


def test_a_recoloured_digit_has_nothing_of_its_old_colour():
    images = digits(RED_AND_GREEN[:1])
    shrunk = resize(images, 16)
    assert with_detail(images, shrunk, shrunk.flip(1))[:, 0].max() == 0


def test_only_runs_that_restore_detail_have_a_new_revision(colored, tmp_path):
    photos = mbdg_repro.load(write_folder(tmp_path / "photos"))
    assert small(colored, "mbdg").revision == small(photos, "ddg-released").revision == 1
    assert small(photos, "mbdg", generator__pixels=24).revision == 1
    assert small(photos, "mbdg").revision == small(photos, "ddg-aug-released").revision == 2
    assert small(photos, "erm", validate_under="learned").revision == 2
    G = train(small(photos, "munit"), photos).transformation()
    assert small(photos, "mbdg", transformation=G).revision == 2
    assert small(photos, "mbdg", transformation=G, pixels=16).revision == 1


def test_a_g_that_was_saved_at_eb39138_still_paints_the_same():
    folder = ROOT / "tests/released/format-3"
    G = mbdg_repro.load_transformation(folder / "G.safetensors")
    kept = {k: torch.tensor(v) for k, v in json.loads((folder / "G.json").read_text()).items()}
    assert G.seen == ("north",)
    torch.testing.assert_close(G(kept["images"], kept["codes"]), kept["outputs"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"as_released": True, "headroom": 0}])
def test_a_saved_g_keeps_its_range_of_images(settings, tmp_path):
    images = digits(RED_AND_GREEN)[:8]
    G = mbdg_repro.learn_transformation([images], 2, attempts=1, progress=False, **settings)
    G.save(tmp_path / "G.safetensors")
    codes = G.draw_codes(8)
    restyled = mbdg_repro.load_transformation(tmp_path / "G.safetensors")(images, codes)
    assert restyled.shape == images.shape and torch.equal(restyled, G(images, codes))


def learn_with_checks(monkeypatch, loader, *planted):
    """The G, and those that were checked."""
    checked = []

    def check(G, images):
        checked.append(G)
        return planted[len(checked) - 1]

    monkeypatch.setattr(learning, "check_transformation", check)
    return mbdg_repro.learn_transformation(loader, 2, attempts=3, width=4), checked


def test_learning_starts_again_until_g_passes(monkeypatch, caplog, capsys):
    G, checked = learn_with_checks(monkeypatch, [digits(RED_AND_GREEN)], FAILED, PASSED)
    assert len(checked) == 2 and G is checked[1] and G.checks == PASSED and not caplog.records
    first, second = (next(each.parameters()) for each in checked)
    assert (first - second).abs().mean() > 0.01
    assert "attempt 2" in capsys.readouterr().err


def test_the_best_of_failed_attempts_comes_with_a_warning(monkeypatch, caplog):
    worse = GeneratorChecks(content=0, variety=0)
    G, checked = learn_with_checks(monkeypatch, [digits(RED_AND_GREEN)], worse, FAILED, worse)
    (record,) = caplog.records
    assert len(checked) == 3 and G is checked[1] and record.levelno == logging.WARNING
    assert "not vary" in record.message and "content" not in record.message


def test_a_loader_that_can_be_read_once_gives_one_attempt(monkeypatch):
    G, checked = learn_with_checks(monkeypatch, iter([digits(RED_AND_GREEN)]), FAILED)
    assert checked == [G]
    with pytest.raises(InputError, match="attempts"):
        mbdg_repro.learn_transformation([digits(RED_AND_GREEN)], attempts=0)


def test_an_untrained_g_is_named_by_its_run_its_classifier_and_their_tables(colored, home, caplog):
    spec = small(colored, "mbdg", generator__steps=1)
    run = train(spec, colored)
    assert "failed its checks" in caplog.text
    for each in (run, train(spec.generator, colored)):
        assert mbdg_repro.open_run(each.path).record.g_checks.failures
        assert any("not vary" in warning for warning in each.warnings)
    (table,) = mbdg_repro.table([home / "runs"], "last-step")
    beside_paper = compare([run.record], LAST_STEP, Layout(colored.name, ["-90%"], []))
    assert "not vary" in table.to_markdown() and "not vary" in beside_paper.to_latex()
    known = train(small(colored, "mbdg", transformation="known"), colored).record
    assert known.g_checks is None and outcome_of(known).g_failure is None


OF_THE_AUTHORS = [
    [6.00000, 0.53810, 5.96062, 2.22510, 1.50567, 15.07238],
    [5.98773, 0.53741, 5.95317, 2.23052, 2.73959, 16.29737],
    [5.95952, 0.44624, 5.92495, 2.24941, 2.24906, 14.88579],
]
"""What their trainer gave in its first steps, from our weights and with our style codes."""


def test_munit_at_the_papers_size_has_the_losses_of_the_authors_trainer(colored):
    spec = mbdg_repro.plan(colored, "munit", "-90%", profile="paper", trial=100)
    munit = build_algorithm("munit", spec, Task(2, (), ()))
    names = ["discriminator", "image", "adversarial", "content", "style", "loss"]
    for step, expected in enumerate(OF_THE_AUTHORS):
        stroke = torch.zeros(1, 2, 32, 32)
        stroke[0, step % 2, 6:26, 10 + step : 14 + step] = torch.linspace(0.2, 1, 20)[:, None]
        terms = take_step(munit, Batch(stroke, torch.zeros(1), torch.zeros(1), step))
        found = [terms[name].item() for name in names]
        assert found == pytest.approx(expected, rel=5e-3 if step else 1e-4)


def test_the_authors_munit_takes_one_image_in_all_from_any_domain(colored):
    spec = small(colored, "munit", as_released=True, batch_size=1)
    munit = build_algorithm("munit", spec, Task(2, (), ()))
    torch.manual_seed(0)
    chosen = [munit.chosen(torch.arange(2.0).view(2, 1, 1, 1)).item() for _ in range(20)]
    assert set(chosen) == {0, 1}


def test_a_munit_with_the_usual_range_keeps_the_name_that_it_had(colored):
    assert mbdg_repro.plan(colored, "munit", "-90%").key == "munit-a9818e295ad3728a"
    off = mbdg_repro.plan(colored, "munit", profile="paper", settings={"as_released": False})
    assert off.changed == {"as_released": False} and "as_released" not in off.hyperparameters


@pytest.mark.parametrize("size", [(16, 16), (16, 24)])
def test_the_faster_convolutions_give_the_same_values_and_gradients(size):
    torch.manual_seed(0)
    plain = torch.nn.ModuleList([Autoencoder(3, 32, 2, 1, 2, 3), Discriminator(3, 64, 3, 1)])
    fast = copy.deepcopy(plain.double())
    use_faster_convolutions(fast)
    images = torch.rand(2, 3, *size, dtype=torch.float64)
    results = []
    for networks in (plain, fast):
        autoencoder, discriminator = networks
        outputs = autoencoder.decode(*autoencoder.encode(images))
        loss = F.mse_loss(outputs, images) + discriminator(outputs)[0].sum()
        results.append((outputs, torch.autograd.grad(loss, list(networks.parameters()))))
    torch.testing.assert_close(*results)
    assert plain.state_dict().keys() == fast.state_dict().keys()
