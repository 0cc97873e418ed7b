"""What a GPU needs of a run, checked without one."""

import gc
import weakref

import pytest
import torch
from helpers import outcome, small, train
from one_device import META, OneDevice, moving_in_place, rehearse
from torch import nn

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.augmentation import domainbed_augmentation
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.tensors import CPU
from mbdg_repro.core.transformations.registry import fixed_transformations, make_transformation
from mbdg_repro.experiments.datasets import Sources
from mbdg_repro.experiments.devices import choose_device, in_precision
from mbdg_repro.experiments.runs import loop
from mbdg_repro.experiments.runs.acceleration import Acceleration
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.sweeps.local import slots


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((name, {}) for name in ALGORITHMS),
        ("mbdg-da", {"constraint": "per-domain", "transformation": "known"}),
        ("ddg-aug", {"keep_detail": True, "augmentation": "domainbed"}),
        ("ddg", {"decoder": "adain", "warp": False}),
        ("mbdg", {"transformation": "colour", "dual_step": "auto", "augmentation": "turns"}),
    ],
)
def test_a_step_stays_on_its_device_and_never_waits_for_it(colored, algorithm, settings):
    rehearsed = rehearse(small(colored, algorithm, **settings), colored)
    for optimizer in rehearsed.optimizers.values():
        assert optimizer.state
        assert all(state["exp_avg"].is_meta for state in optimizer.state.values())


@pytest.mark.parametrize("name", fixed_transformations())
def test_a_fixed_g_never_waits_for_the_device(name):
    with OneDevice():
        assert make_transformation(name)(
            torch.empty(60, 3, 8, 8, device=META), torch.arange(60)
        ).is_meta


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x @ torch.ones(2, 2), "two devices"),
        (lambda x: x[torch.tensor([0])], "two devices"),
        (lambda x: torch.ones(2).to(META), "host wait"),
        (torch.randn_like, "draws on the device"),
        (lambda x: x.sum().item(), "meta tensors"),
    ],
)
def test_the_stand_in_for_a_gpu_refuses_each_fault(fault, message):
    with OneDevice(), pytest.raises(RuntimeError, match=message):
        fault(torch.empty(2, 2, device=META))


def test_a_g_that_is_a_module_goes_to_the_device_and_the_users_own_stays(colored):
    module = nn.Conv2d(2, 2, 1)
    spec = small(colored, "mbdg", transformation="ra").model_copy(update={"transformation": "own:"})
    trainer = Trainer(colored, META, function=module)
    with moving_in_place():
        inputs = inputs_of(spec)
        G = trainer.loop(inputs, trainer.untrained(inputs), None).algorithm.transformation
    assert G.function.weight.is_meta and module.weight.is_cpu


def test_a_g_that_refuses_the_cpu_is_probed_on_the_device(folder, monkeypatch):
    """Here the device is "cpu:0", which equals no plain "cpu"."""
    gpu, moves = torch.device("cpu", 0), []

    class OnlyOnTheCard(nn.Module):
        def to(self, device):
            moves.append(device)
            return self

        def forward(self, images):
            if moves[-1] != gpu:
                raise RuntimeError("Expected all tensors to be on the same device")
            return images

    monkeypatch.setattr("mbdg_repro.experiments.runs.fit.choose_device", lambda name: gpu)
    monkeypatch.setattr(Trainer, "_after_training", lambda *_, **__: None)
    options = {"profile": "smoke", "settings": {"steps": 1}, "progress": False}
    run = mbdg_repro.fit(mbdg_repro.load(folder), "mbda", transformation=OnlyOnTheCard(), **options)
    assert moves == [CPU, gpu, gpu] and "OnlyOnTheCard" in run.record.spec.transformation


@pytest.mark.parametrize("usable", [False, True])
def test_a_gpu_is_chosen_only_if_it_is_usable(monkeypatch, usable):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: [])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert str(choose_device()) == ("cuda:0" if usable else "cpu")
    if not usable:
        with pytest.raises(InputError, match="finds no device 'cuda'"):
            choose_device("cuda")


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [*((name, {}) for name in ALGORITHMS), ("erm", {"width": 64, "precision": "float32"})],
)
def test_a_finished_model_is_freed_without_the_garbage_collector(
    few, monkeypatch, algorithm, settings
):
    colored = few["colored"]
    spec, untrained, alive = small(colored, algorithm, steps=1, **settings), Trainer.untrained, []

    def watched(*arguments):
        model = untrained(*arguments)
        alive.extend(map(weakref.ref, (model, *model.modules(), *model.optimizers.values())))
        return model

    torch.optim.Adam([torch.ones(1)])  # A process's first optimizer is caught in torch's imports.
    monkeypatch.setattr(Trainer, "untrained", watched)
    gc.disable()
    try:
        train(spec, colored)
        assert alive and not [type(each()).__name__ for each in alive if each() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_scoring_forbids_tf32_and_so_does_training_in_float32(folder, tmp_path, precision, switch):
    switches, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), set()
    data = mbdg_repro.load(folder)

    def note(module, *_):
        if not isinstance(module, mbdg_repro.Transformation):
            seen.update((module.training, each.fp32_precision) for each in switches)

    with in_precision("float32"):  # Which puts the switches back for the other tests.
        torch.backends.cudnn.allow_tf32 = True
        setattr(switches[1], switch, True if switch == "allow_tf32" else "tf32")
        with nn.modules.module.register_module_forward_hook(note):
            run = train(small(data, "erm", precision=precision), data)
            run.predict(folder)
            run.evaluate(data)
            mbdg_repro.audit(run, data, "hue")
        run.export(tmp_path / "model.pt2")
        assert [each.fp32_precision for each in switches] == ["tf32", "tf32"]
    assert seen == {(False, "ieee"), (True, "tf32" if precision == "auto" else "ieee")}


@pytest.mark.parametrize(
    ("built", "gpus", "chosen"),
    [
        (["sm_75", "sm_80", "compute_90"], [(6, 1)], "cpu"),
        (["sm_75", "sm_80"], [(6, 1), (8, 6)], "cuda:1"),
        (["sm_86", "sm_90a"], [(8, 0), (12, 0)], "cpu"),
        (["sm_80", "compute_90"], [(12, 0)], "cuda:0"),
        (["sm_100", "sm_120"], [(12, 1)], "cuda:0"),
        (["gfx90a"], [(9, 0)], "cuda:0"),
    ],
)
def test_auto_takes_only_a_gpu_that_torch_has_kernels_for(monkeypatch, built, gpus, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert str(choose_device()) == chosen
    assert slots([None] * 2, "auto", workers=2) == [chosen] * 2


@pytest.mark.parametrize(("room", "path"), [(2**30, "resident"), (100, "prefetch")])
def test_images_stay_on_the_device_if_they_fit_and_no_bit_changes(
    folder, new_home, monkeypatch, room, path
):
    data = mbdg_repro.load(folder)
    plain = train(spec := small(data, "ddg"), data)
    new_home()
    how = Acceleration(resident=True, prefetch=True)
    monkeypatch.setattr(loop, "choose_acceleration", lambda *_: how)
    monkeypatch.setattr(loop, "room_for_images", lambda device: room)
    fast = train(spec, data)
    assert outcome(fast) == outcome(plain)
    assert fast.record.environments[0].acceleration == [path]


def test_images_reach_the_device_as_bytes(folder):
    data, sent = mbdg_repro.load(folder), []

    class Watching(OneDevice):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation is torch.ops.aten._to_copy.default and arguments[0].is_cpu:
                sent.append(arguments[0].nbytes if options.get("device") == META else 0)
            return super().__torch_dispatch__(operation, types, arguments, options)

    sources = Sources(
        [data.domain(name, 0, 96) for name in data.domains], 0, True, domainbed_augmentation
    )
    with Watching():
        batch = sources.batch(0, 4, META)
    assert 1 <= sum(sent) / (batch.images.numel() + batch.partners.numel()) < 1.05
