"""Small runs, and arithmetic that is independent of the package."""

import ast
import os
import subprocess
import sys
import time
import types
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
import torch

import mbdg_repro
from mbdg_repro.core.methods import ALGORITHMS, Task
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.known import Recolouring
from mbdg_repro.experiments.datasets import Sources
from mbdg_repro.experiments.runs import loop
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.notebook.parameters import find_notebooks

ROOT = Path(__file__).parents[1]


def small(data, algorithm, hold_out=None, trial=0, **settings):
    """A smoke run of a few steps. Write generator__NAME for generator.NAME."""
    settings = {"steps": 6, "batch_size": 4} | settings
    settings = {name.replace("__", "."): value for name, value in settings.items()}
    hold_out = data.domains[-1] if hold_out is None else hold_out
    return mbdg_repro.plan(
        data, algorithm, hold_out, profile="smoke", trial=trial, settings=settings
    )


def train(spec, data):
    return mbdg_repro.train(spec, data, device="cpu", progress=False)


def interrupt(spec, data, at):
    """Train `spec` until step `at` would begin, and return its folder."""
    take_step = loop.Loop._step

    def step(self, batch):
        if self.spec == spec and batch.step == at:
            raise KeyboardInterrupt
        return take_step(self, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop.Loop, "_step", step)
        train(spec, data)
    return RunFolder.of(spec.key)


def outcome(run):
    return run.record.weights_sha256, run.record.curves, run.record.evaluations


def first_steps(run):
    return [environment.first_step for environment in run.record.environments]


def learner_and_batch(data, algorithm, step=0, **settings):
    """An untrained learner and one of its batches, both in float64."""
    spec = small(data, algorithm, **settings)
    names = data.domains[:-1]
    torch.manual_seed(0)
    task = inputs_of(spec).fill_in(Task(data.channels, data.classes, names), None, None)
    learner = ALGORITHMS[algorithm](spec, task).double()
    domains = [data.domain(name, 0, spec.pixels) for name in names]
    batch = Sources(domains, 0, partners=True).batch(step, spec.batch_size)
    return learner, batch._map(lambda t: t.double() if t.is_floating_point() else t)


def ready(data, algorithm, step=0, **settings):
    learner, batch = learner_and_batch(data, algorithm, step, **settings)
    learner.transformation = Recolouring()
    return learner, batch


def assert_same_steps(plain, fast, batch):
    for step in range(2):
        batch = replace(batch, step=step)
        with seeded(step):
            expected = plain.update(batch)
        with seeded(step):
            torch.testing.assert_close(fast.update(batch), expected)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def probabilities(logits):
    return logits.exp() / logits.exp().sum(dim=1, keepdim=True)


def cross_entropy(logits, labels):
    return -probabilities(logits)[range(len(labels)), labels].log().mean()


def kl(logits, other_logits):
    p, q = probabilities(logits), probabilities(other_logits)
    return (p * (p / q).log()).sum(dim=1).mean()


def after_first_adam_step(loss, network, rate):
    """Adam's moments start as g and g², so its first step is rate · g / (|g| + ε)."""
    weights = list(network.parameters())
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    pairs = zip(weights, gradients, strict=True)
    return [(weight - rate * g / (g.abs() + 1e-8)).detach() for weight, g in pairs]


def assert_weights(network, expected):
    torch.testing.assert_close(list(network.parameters()), expected, rtol=0, atol=1e-8)


def wait_for(condition, seconds=180):
    """Return the first true value of `condition`, or fail."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return value


def python(*arguments, **options):
    """Run this interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    options = {"env": os.environ, "timeout": 600} | options
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def defined_in(notebook):
    """What a notebook imports, and what its cells tagged "definitions" define."""
    module = types.ModuleType(f"notebook_{notebook}")
    sys.modules[module.__name__] = module
    for cell in nbformat.read(*find_notebooks([notebook]), 4).cells:
        whole = "definitions" in cell.metadata.get("tags", [])
        body = ast.parse(cell.source if cell.cell_type == "code" else "").body
        kept = [each for each in body if whole or isinstance(each, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(kept, []), notebook, "exec"), vars(module))
    return module
