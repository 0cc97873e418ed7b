"""torch.compile changes no step, never gives up in silence, and never costs a run."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from helpers import assert_same_steps, first_steps, outcome, ready, small, train
from torch._dynamo.backends.common import aot_autograd

from mbdg_repro.experiments.runs.acceleration import Acceleration, accelerate, compiling
from mbdg_repro.experiments.store import checkpoints

COMPILED = Acceleration(channels_last=True, fused=True, joint_passes=True, compiled=True)


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend, **options):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, **options))

    return use


def paths(run):
    return [environment.acceleration for environment in run.record.environments]


@pytest.mark.parametrize("algorithm", ["erm", "mbdg", "sagnet", "munit"])
def test_the_compiled_step_is_the_plain_one_with_no_graph_break(colored, compile_with, algorithm):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_with(backend, fullgraph=True)
    (plain, batch), (fast, _) = ready(colored, algorithm), ready(colored, algorithm)
    accelerate(fast, COMPILED)
    with compiling(fast, COMPILED):
        assert_same_steps(plain, fast, batch)
    assert graphs


def test_the_tenth_batch_size_of_a_process_is_compiled_like_the_first(colored, compile_with):
    called = set()

    def backend(graph, inputs):
        (size,) = (len(each) for each in inputs if each.shape[1:] == (2, 14, 14))
        return lambda *arguments: called.add(size) or graph(*arguments)

    compile_with(backend)
    for size in range(1, 11):
        run = train(small(colored, "erm", steps=1, batch_size=size, compile=True), colored)
        assert 2 * size in called and paths(run) == [["compiled"]]


def fail(graph, inputs):
    raise RuntimeError("No working C++ compiler")


@pytest.mark.parametrize(
    "backend",
    [fail, aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=fail)],
    ids=["forward", "backward"],
)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_training_goes_on_when_compiling_fails_and_the_record_says_so(
    colored, compile_with, caplog, backend
):
    compile_with(backend)
    runs = [train(small(colored, "erm", compile=wanted), colored) for wanted in (True, False)]
    assert outcome(runs[0]) == outcome(runs[1]) and paths(runs[0]) == [[]]
    assert caplog.text.count("without torch.compile") == 1


def test_a_late_failure_resumes_and_the_record_has_both_parts(colored, compile_with, monkeypatch):
    calls = iter([False, False, False, True])
    compile_with(lambda graph, _: lambda *given: fail(0, 0) if next(calls) else graph(*given))
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    runs = [train(small(colored, "erm", compile=wanted), colored) for wanted in (True, False)]
    assert outcome(runs[0]) == outcome(runs[1])
    assert first_steps(runs[0]) == [0, 3] and paths(runs[0]) == [["compiled"], []]


def test_after_compiling_a_model_is_plain_again_and_can_be_freed(colored, compile_with):
    compile_with("eager")
    model, batch = ready(colored, "erm")
    with compiling(model, COMPILED):
        model.update(batch)
    twin, alive = copy.deepcopy(model), weakref.ref(model.classifier.featurizer)
    del model
    gc.collect()
    assert alive() is None and twin.predict(batch.images).isfinite().all()
