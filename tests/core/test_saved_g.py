"""G as a file: saving it, the authors' format, and using it in a run."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import small, train
from safetensors.torch import save_file

import mbdg_repro
from mbdg_repro import InputError, learn_transformation, load_transformation
from mbdg_repro.core.transformations.base import Chain
from mbdg_repro.core.transformations.colour import ColourShift
from mbdg_repro.core.transformations.known import Recolouring, Rotation
from mbdg_repro.core.transformations.registry import fixed_transformations
from mbdg_repro.experiments.tables.labels import label


def learned(channels=3, **options):
    return learn_transformation([torch.rand(4, channels, 20, 20)], steps=2, width=4, **options)


def colour():
    return ColourShift(torch.rand(6), torch.rand(6), ("day",))


KINDS = {
    **{name: lambda name=name: load_transformation(name) for name in fixed_transformations()},
    "a stronger chain": lambda: load_transformation("b+c+blur", strength=2),
    "learned": learned,
    "learned, in a chain": lambda: Chain([learned(seen="day"), colour().at_strength(0.5)]),
    "rotation": lambda: Rotation([0, 15]),
    "recolouring": Recolouring,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_g_gives_the_same_images_after_saving(kind, tmp_path):
    G = KINDS[kind]()
    G.save(tmp_path / "G.safetensors")
    images = torch.rand(3, 3, 24, 36)
    codes = G.draw_codes(3)
    state = torch.get_rng_state()
    again = load_transformation(tmp_path / "G.safetensors")
    assert torch.get_rng_state().equal(state)
    assert again(images, codes).equal(G(images, codes))
    assert again.seen == G.seen
    assert not any(weight.requires_grad for weight in again.parameters())


@pytest.mark.parametrize(
    "make", [learned, colour, Rotation, lambda: load_transformation("hue+blur+zoom")]
)
def test_gradients_reach_the_codes(make):
    G = make().double()
    images = 0.4 + 0.2 * torch.rand(2, 3, 16, 16).double()
    codes = G.draw_codes(2).double().requires_grad_()
    weights = torch.randn_like(images)
    (slope,) = torch.autograd.grad((weights * G(images, codes)).sum(), codes)
    step = 1e-4 * slope / slope.norm()
    rise = (weights * (G(images, codes + step) - G(images, codes - step))).sum()
    assert rise.item() == pytest.approx(2e-4 * slope.norm().item(), rel=0.05)


def test_a_wrong_file_is_refused(tmp_path):
    file = tmp_path / "G.safetensors"
    with pytest.raises(InputError, match="There is no file"):
        load_transformation(file)
    learned().save(file)
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_transformation(file)
    save_file({"weight": torch.ones(1)}, file)
    with pytest.raises(InputError, match="is not a saved G"):
        load_transformation(file)
    save_file({}, file, {"transformation": json.dumps({"format": 2})})
    with pytest.raises(InputError, match="later format"):
        load_transformation(file)
    with pytest.raises(InputError, match="depends on the data"):
        load_transformation("learned")


def test_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"a": Payload()}, tmp_path / "gen.pt")
    with pytest.raises(InputError, match="MBDG authors"):
        load_transformation(tmp_path / "gen.pt")
    assert not (tmp_path / "ran").exists()


def authors_checkpoint(path):
    """Random weights under their names: width 4, one halving, one block, and styles of 2."""
    layers = {
        "enc_content.model.0.conv": (4, 3, 7, 7),
        "enc_content.model.1.conv": (8, 4, 4, 4),
        **{f"enc_content.model.2.model.0.model.{n}.conv": (8, 8, 3, 3) for n in (0, 1)},
        **{f"dec.model.0.model.0.model.{n}.conv": (8, 8, 3, 3) for n in (0, 1)},
        "dec.model.2.conv": (4, 8, 5, 5),
        "dec.model.3.conv": (3, 4, 7, 7),
        "mlp.model.0.fc": (6, 2),
        "mlp.model.1.fc": (6, 6),
        "mlp.model.2.fc": (32, 6),
    }
    sides = {"a": {}, "b": {}}
    for side in sides.values():
        for name, shape in layers.items():
            side[f"{name}.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
            side[f"{name}.bias"] = 0.3 * torch.rand(shape[0])
        side |= {f"dec.model.2.norm.{name}": torch.rand(4) for name in ("gamma", "beta")}
    torch.save(sides, path)
    return sides


def test_the_authors_format_by_munits_description(tmp_path):
    a, b = authors_checkpoint(tmp_path / "gen.pt").values()

    def convolved(side, name, maps, stride=1):
        weight = side[f"{name}.conv.weight"]
        padded = F.pad(maps, [(weight.shape[-1] - 1) // 2] * 4, mode="reflect")
        return F.conv2d(padded, weight, side[f"{name}.conv.bias"], stride)

    images = torch.rand(2, 2, 8, 8)
    statistics = codes = torch.randn(2, 2)
    for n in range(3):
        layer = (b[f"mlp.model.{n}.fc.{part}"] for part in ("weight", "bias"))
        statistics = F.linear(statistics.relu() if n else statistics, *layer)
    shift_1, scale_1, shift_2, scale_2 = statistics[:, :, None, None].chunk(4, dim=1)
    norm = F.instance_norm
    maps = torch.cat([images, torch.zeros(2, 1, 8, 8)], dim=1)
    maps = norm(convolved(a, "enc_content.model.0", maps)).relu()
    maps = norm(convolved(a, "enc_content.model.1", maps, 2)).relu()
    hidden = norm(convolved(a, "enc_content.model.2.model.0.model.0", maps)).relu()
    maps = maps + norm(convolved(a, "enc_content.model.2.model.0.model.1", hidden))
    hidden = (norm(convolved(b, "dec.model.0.model.0.model.0", maps)) * scale_1 + shift_1).relu()
    maps = maps + norm(convolved(b, "dec.model.0.model.0.model.1", hidden)) * scale_2 + shift_2
    maps = convolved(b, "dec.model.2", F.interpolate(maps, scale_factor=2))
    maps = torch.stack([(each - each.mean()) / (each.std() + 1e-5) for each in maps])
    gain, offset = (b[f"dec.model.2.norm.{name}"][:, None, None] for name in ("gamma", "beta"))
    expected = convolved(b, "dec.model.3", (maps * gain + offset).relu()).tanh()[:, :2].relu()

    G = load_transformation(tmp_path / "gen.pt")
    assert expected.std() > 0.05 and G.seen is None
    torch.testing.assert_close(G(images, codes), expected, atol=1e-5, rtol=0)
    G.save(tmp_path / "G.safetensors")
    assert load_transformation(tmp_path / "G.safetensors")(images, codes).equal(G(images, codes))


def test_a_table_says_that_nobody_knows_what_such_a_g_saw(few, tmp_path, home):
    authors_checkpoint(tmp_path / "gen.pt")
    data = few["colored"]
    run = train(small(data, "mbdg", transformation=tmp_path / "gen.pt"), data)
    assert "may have seen the held-out domain" in mbdg_repro.table(home)[0].to_markdown()
    assert any("flattered" in text for text in run.warnings)


def test_an_exported_g_trains_as_its_run_did_and_outlives_its_file(colored, cli, tmp_path):
    first = train(small(colored, "mbdg"), colored)
    file = tmp_path / "G.safetensors"
    assert cli("export", first.record.spec.key, file)[0] == 0
    options = ["--algorithm", "mbdg", "--hold-out=-90%", "--profile", "smoke", "--json"]
    sizes = ["--set", "steps=6", "--set", "batch_size=4", "--set", f"transformation={file}"]
    found = json.loads(cli("train", "colored-mnist-5k", *options, *sizes)[1])
    assert found["weights_sha256"] == first.record.weights_sha256
    assert found["method"] == "MBDG (file G)"

    for same in (shutil.move(file, tmp_path / "moved.safetensors"), first.transformation()):
        assert small(colored, "mbdg", transformation=same).key == found["run"]
    mbdg_repro.clear_caches()
    assert mbdg_repro.open_run(found["run"]).transformation().seen == ("+90%", "+80%")


def test_a_g_that_saw_held_out_images_is_refused(few):
    data = few["colored"]
    G = train(small(data, "munit"), data).transformation()
    for changes, cause in [
        ({"hold_out": "+90%"}, r"held-out domain \+90%"),
        ({"trial": 1}, "trial"),
    ]:
        with pytest.raises(InputError, match=cause):
            small(data, "mbdg", transformation=G, **changes)
    with pytest.raises(InputError, match="held-out domain -90%"):
        small(data, "erm", validate_under=learned(2, seen=["-90%"]))
    with pytest.raises(InputError, match="3 channels"):
        small(data, "mbdg", transformation=learned(3))


def test_only_a_g_that_shows_its_data_is_cleared(few, colored):
    def name(G):
        return label(small(colored, "mbdg", transformation=G))

    of_other_data = train(small(few["colored"], "munit"), few["colored"]).transformation()
    assert name(learned(2, seen="+90%")) == name(load_transformation("blur")) == "MBDG (file G)"
    for G in (learned(2), learned(2, seen="red"), of_other_data):
        assert "may have seen" in name(G)


def test_a_file_that_changed_since_planning_is_refused(few, tmp_path):
    file = tmp_path / "G.safetensors"
    load_transformation("blur").save(file)
    spec = small(few["colored"], "mbdg", transformation=file)
    load_transformation("zoom").save(file)
    with pytest.raises(InputError, match="has changed or moved"):
        train(spec, few["colored"])


def test_a_plug_ins_g_may_be_a_dataclass_with_its_own_call(few, plugins, tmp_path):
    @mbdg_repro.register_transformation("dim")
    @dataclass(frozen=True)
    class Dim(mbdg_repro.Transformation):
        most: float = 0.5

        def draw_codes(self, count):
            return self.most * torch.rand(count)

        def __call__(self, images, codes):
            return images * (1 - codes[:, None, None, None])

    run = train(small(few["colored"], "mbdg", transformation="dim+blur"), few["colored"])
    assert run.record.curves["distance"][0] > 0
    with pytest.raises(InputError, match="code of your own"):
        run.export(tmp_path / "G.safetensors")


@pytest.mark.parametrize("damage", [lambda content: content[:50], lambda content: b""])
def test_a_damaged_copy_of_a_saved_g_is_rebuilt(folder, tmp_path, damage):
    mbdg_repro.load_transformation("hue+blur").save(tmp_path / "G.safetensors")
    options = {"profile": "smoke", "transformation": tmp_path / "G.safetensors"}
    copy = mbdg_repro.fit(folder, "mbdg", **options).path / "G.safetensors"
    whole = copy.read_bytes()
    copy.write_bytes(damage(whole))
    mbdg_repro.fit(folder, "mbdg", **options)
    assert copy.read_bytes() == whole


def test_no_score_calls_a_domain_new_that_a_saved_g_has_or_may_have_seen(folder, tmp_path):
    G = mbdg_repro.fit(folder, "mbdg", profile="smoke", transformation="colour").transformation()
    for domain in ("day", "dusk"):
        shutil.copytree(folder / domain, tmp_path / "two" / domain)
    run = mbdg_repro.fit(tmp_path / "two", "mbdg", profile="smoke", transformation=G)
    assert run.evaluate(folder).set_index("domain").at["night", "part"] == "G has seen it"

    G.seen = None
    result = mbdg_repro.compare(folder, profiles="smoke", settings={"transformation": G}, workers=1)
    assert len(result.candidates) == 1 and ["MBDG" in title for title in result.left_out] == [True]


@pytest.mark.parametrize("size", [{"pixels": 5000}, {"width": 10**6}, {"batch_size": 10**6}])
def test_learning_a_g_keeps_the_stated_limits(size):
    with pytest.raises(InputError, match=next(iter(size))):
        mbdg_repro.learn_transformation([torch.rand(2, 3, 8, 8)], steps=1, **size)
