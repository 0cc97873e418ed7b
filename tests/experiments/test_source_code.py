"""An edit of the user's own code gives its runs new names."""

from contextlib import nullcontext

import pytest
from IPython.core.interactiveshell import InteractiveShell

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS

CELL = """
import functools, mbdg_repro
class Mine(mbdg_repro.Algorithm, name="mine"):
    def loss(self, batch): return {"loss": self.classifier(batch.images).square().mean()}
    %s
"""


@pytest.fixture
def shell(plugins):
    """A notebook's kernel."""
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "member",
    [
        "@staticmethod\n    def weight(): return N",
        "@classmethod\n    def weight(cls): return N",
        "@property\n    def weight(self): return N",
        "@functools.cached_property\n    def weight(self): return N",
        "@staticmethod\n    @functools.cache\n    def weight(): return N",
        "weight = N",
        "weight = {'a', 'b', N}",
        "class Inner:\n        def weight(self): return N",
    ],
)
def test_any_edited_member_of_a_notebooks_class_renames_its_run(shell, colored, member):
    names = []
    for value in "121":
        shell.run_cell(CELL % member.replace("N", value), store_history=True).raise_error()
        names.append(mbdg_repro.plan(colored, "mine", "-90%", profile="smoke").key)
    assert names[0] == names[2] != names[1]


def test_a_run_that_was_named_by_its_methods_alone_still_opens(shell, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mbdg_repro.experiments.plugins.other_members_of", lambda _: "")
        shell.run_cell(CELL % "weight = 1", store_history=True)
        earlier = mbdg_repro.fit(folder, "mine", profile="smoke")
    shell.run_cell(CELL % "weight = 1", store_history=True)
    assert len(earlier.predict(folder)) == 30


CALLER = """
import mbdg_repro
class Mine(mbdg_repro.Algorithm, name="mine"):
    def loss(self, batch): return {"loss": penalty(self.classifier(batch.images))}
"""


@pytest.mark.parametrize(
    "cell",
    [
        "def penalty(logits): return (logits ** N).mean()",
        "def power(): return N\ndef penalty(logits): return (logits ** power()).mean()",
        "POWER = N\ndef penalty(logits): return (logits ** POWER).mean()",
        "chosen = {'p': N}\npenalty = lambda logits: sum(x ** chosen['p'] for x in logits)",
        "def make(p): return lambda logits: (logits ** p).mean()\npenalty = make(N)",
        "class P:\n    def __call__(self, logits): return (logits ** N).mean()\npenalty = P()",
    ],
)
def test_an_edit_in_a_later_cell_that_the_class_calls_renames_its_run(shell, colored, cell):
    shell.run_cell(CALLER, store_history=True).raise_error()
    names = []
    for value in "242":
        shell.run_cell(cell.replace("N", value), store_history=True).raise_error()
        names.append(mbdg_repro.plan(colored, "mine", "-90%", profile="smoke").key)
    assert names[0] == names[2] != names[1]


def test_a_run_opens_after_a_value_changed_and_not_after_its_helper_did(shell, folder):
    helper = "POWER = 2\ndef penalty(logits): return (logits ** POWER).%s()"
    shell.run_cell(CALLER + helper % "mean", store_history=True).raise_error()
    run = mbdg_repro.fit(folder, "mine", profile="smoke")
    shell.run_cell("POWER = 4", store_history=True)
    assert len(run.predict(folder)) == 30
    shell.run_cell(helper % "sum", store_history=True)
    with pytest.raises(InputError, match="mine"):
        run.predict(folder)


NETWORK = """
import torch
class Inner(torch.nn.Conv2d):
    def __init__(self, share):
        super().__init__(3, 4, 3)
        self.share = share
    def forward(self, images):
        return torch.nn.functional.dropout(super().forward(images), self.share * %s, self.training)
torch.manual_seed(0)
network = torch.nn.Sequential(Inner(%s))
"""


def test_an_edit_of_a_network_that_only_shows_in_training_renames_its_run(shell, folder):
    names = []
    for values in [(1, 0.1), (2, 0.1), (1, 0.3), (1, 0.1)]:
        shell.run_cell(NETWORK % values, store_history=True).raise_error()
        options = {"backbone": shell.user_ns["network"], "settings": {"steps": 1}}
        names.append(mbdg_repro.fit(folder, "erm", profile="smoke", **options).path.name)
    assert len(set(names)) == 3 and names[0] == names[3]


@pytest.mark.parametrize(
    ("base", "method", "is_called"),
    [
        ("mbdg", "loss", False),
        ("mbdg-da", "terms", False),
        ("erm", "terms", False),
        ("dann", "loss", True),
        ("irm", "loss", True),
        ("mbda", "terms", True),
        ("ddg", "loss", True),
    ],
)
def test_a_method_that_the_inherited_step_never_calls_is_refused(base, method, is_called):
    with nullcontext() if is_called else pytest.raises(InputError, match=method):
        type("Mine", (ALGORITHMS[base],), {method: lambda self, batch: {}})
