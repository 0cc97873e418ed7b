import pytest
from helpers import small, train

import mbdg_repro
from mbdg_repro import InputError, RunSpec
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.profiles import PROFILES
from mbdg_repro.notebook import AS_RELEASED


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"algorithm": "mbdgg"}, "Did you mean 'mbdg'.*Choose from: .*erm"),
        ({"hold_out": "90"}, r"Choose from: \+90%, \+80%, -90%"),
        ({"hold_out": ["+90%", "+80%", "-90%"]}, "Leave one to train on"),
        ({"profile": "huge"}, "smoke, laptop, foundation, finetune, scratch, paper, gpu"),
        ({"trial": -1}, "trial=-1 is not valid"),
        ({"settings": {"margn": 1}}, "Did you mean 'margin'"),
        ({"settings": {"margin": -1}}, "margin=-1 .* greater than or equal to 0"),
        ({"settings": {"margin": "nan"}}, "finite"),
        ({"settings": {"steps": 0}}, "steps=0 .* greater than 0"),
        ({"settings": {"width": 12}}, "multiple of 8"),
        ({"settings": {"constraint": "each"}}, "'pooled' or 'per-domain'"),
        ({"settings": {"transformation": "nown"}}, "Did you mean 'known'"),
        ({"settings": {"generator.stps": 1}}, "Did you mean 'generator.steps'"),
        ({"settings": {"generator.pixels": 15}}, "multiple of 2"),
        ({"settings": {"transformation": "known", "generator.steps": 1}}, "learns no generator"),
        ({"algorithm": "erm", "settings": {"margin": 1}}, "Unknown setting of erm"),
        ({"algorithm": "ddg", "settings": {"decoder": "adain", "warp": True}}, "Set warp=false"),
        ({"algorithm": "ddg", "settings": {"downsamplings": 5}}, "at least 33 pixels"),
        ({"algorithm": "ddg", "settings": {"pretrained": 1, "generator.width": 8}}, "width=8"),
    ],
)
def test_bad_requests_are_refused_before_training(colored, home, request_, message):
    with pytest.raises(InputError, match=message):
        mbdg_repro.plan(colored, **({"algorithm": "mbdg", "hold_out": "-90%"} | request_))
    assert not home.exists()


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_gives_every_classifier_one_network_and_budget(colored, rotated, folder, profile):
    digits = "digits" in PROFILES[profile]
    names = [
        name
        for name, each in ALGORITHMS.items()
        if each.classifies and not (each.needs_pixels and profile == "foundation")
    ]
    for data in (colored, rotated) if digits else (mbdg_repro.load(folder),):
        specs = [mbdg_repro.plan(data, name, profile=profile) for name in names]
        # DDG as released has its authors' budget, which its control shares.
        released = [spec for spec in specs if spec.algorithm in AS_RELEASED]
        budgets = {(s.steps, s.batch_size, s.hyperparameters["learning_rate"]) for s in released}
        assert len(budgets) == (profile != "foundation")
        specs = [spec for spec in specs if spec not in released]
        # On images, ARM has DomainBed's smaller batch, or a narrower network for its context.
        specs = [spec for spec in specs if digits or spec.algorithm != "arm"]
        sizes = {
            (spec.pixels, spec.steps, spec.batch_size, spec.hyperparameters["width"])
            for spec in specs
        }
        assert len(sizes) == 1


def test_key_follows_the_result_and_not_the_spelling(colored):
    spec = small(colored, "mbdg", margin=0.5)
    assert small(colored, "mbdg", margin="5e-1").key == spec.key
    assert RunSpec.model_validate_json(spec.model_dump_json()).key == spec.key
    others = [
        small(colored, "mbdg", margin=0.4),
        small(colored, "mbdg", margin=0.5, trial=1),
        small(colored, "mbdg", margin=0.5, generator__steps=3),
    ]
    assert len({spec.key, *(other.key for other in others)}) == 4


def test_variants_share_one_generator(colored):
    assert small(colored, "mbdg").generator == small(colored, "mbda", steps=9).generator


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        ({"hold_out": "+90%"}, "G has seen the held-out domain -90%"),
        ({"hold_out": ()}, "G has seen the held-out domain -90%"),
        ({"trial": 1}, "learned in trial 1"),
    ],
)
def test_a_generator_that_saw_held_out_images_is_refused(colored, generator, message):
    with pytest.raises(InputError, match=message):
        small(colored, "mbdg", generator=small(colored, "munit", **generator))


def test_a_finished_generator_is_taken_by_name(colored):
    generator = train(small(colored, "munit", ["+80%", "-90%"]), colored).record.spec
    assert small(colored, "mbdg", generator=generator.key).generator == generator


def test_an_absent_device_is_refused(colored):
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        mbdg_repro.train(small(colored, "erm"), colored, device="cuda:99")


@pytest.mark.parametrize(
    "setting",
    [
        "pixels=100000",
        "batch_size=10000000",
        "width=100000",
        "learning_rate=1e40",
        "dual_step=1e40",
        "generator.width=100000",
    ],
)
def test_a_setting_over_its_limit_is_refused_at_once(folder, home, cli, setting):
    code, _, error = cli("train", folder, "--algorithm=mbdg", "--profile=smoke", "--set", setting)
    assert code == 2 and f"{setting.split('=')[0]}=" in error and "over the limit" in error
    assert not home.exists()
