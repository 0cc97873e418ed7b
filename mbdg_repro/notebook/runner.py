"""Loading and training as a notebook's parameters ask."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from IPython.display import display

from mbdg_repro.algorithms import ALGORITHMS
from mbdg_repro.data import Benchmark, load
from mbdg_repro.data.catalog import DIGITS, INSTALLED, PUBLISHED
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import RunError, parse_pairs
from mbdg_repro.notebook.example import EXAMPLE, example_folder, example_with_official_split
from mbdg_repro.notebook.grids import Rows, cost_table, plan_rows
from mbdg_repro.notebook.parameters import COST, Parameters
from mbdg_repro.profiles import profile_settings
from mbdg_repro.runs.plan import plan
from mbdg_repro.runs.record import Record
from mbdg_repro.runs.run import Run
from mbdg_repro.runs.store import RunFolder
from mbdg_repro.runs.train import Trainer
from mbdg_repro.spec import RunSpec
from mbdg_repro.sweeps.launch import Execution


class Runner:
    """The smoke profile trains on an installed stand-in. A dry run prints its cost and stops."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        # With Slurm, the device is the jobs'. This process may be on a login node without a card.
        here = "auto" if parameters.executor == "slurm" else parameters.device
        self.device = str(choose_device(here))
        self.is_smoke = parameters.profile == "smoke"

    @property
    def trials(self) -> range:
        """The trials to run. A smoke check needs only one."""
        usual = profile_settings(self.parameters.profile, ["all"], ["sweep"])["trials"]
        return range(1 if self.is_smoke else self.parameters.trials or usual)

    def load(self, dataset: str | None = None) -> Benchmark:
        """The notebook's dataset. The smoke profile uses an installed stand-in, and says so."""
        name = dataset or self.parameters.dataset
        if name == EXAMPLE:
            return load(example_folder())
        if not self.is_smoke:
            return load(name)
        if name not in (*DIGITS, *PUBLISHED):
            load(name)
        if name in DIGITS:
            data = load(name.removesuffix(INSTALLED) + INSTALLED)
        elif name in PUBLISHED and name.endswith("-wilds"):
            data = example_with_official_split()
        else:
            data = load(example_folder())
        print(f"Smoke check on {data.name}. Any results shown are from recorded runs.")
        return data

    def domain(self, data: Benchmark, name: str) -> str:
        """`name`, or the last domain of the folder that stands in for the dataset that has it."""
        stands_in = data.name.startswith(EXAMPLE) and self.parameters.dataset != EXAMPLE
        return data.domains[-1] if stands_in and self.is_smoke else str(name)

    def plan(
        self,
        data: Benchmark,
        algorithm: str,
        hold_out: str | Sequence[str],
        trial: int = 0,
        **settings: Any,
    ) -> RunSpec:
        """`mbdg_repro.plan` at the notebook's profile. Notebooks draw the target's curve."""
        if algorithm in ALGORITHMS and ALGORITHMS[algorithm].classifies:
            settings.setdefault("score_target", "always")
        profile = self.parameters.profile
        hold_out = self.domain(data, hold_out) if isinstance(hold_out, str | int) else hold_out
        return plan(data, algorithm, hold_out, profile=profile, trial=trial, settings=settings)

    def train(self, specs: Sequence[RunSpec], data: Benchmark) -> list[Run]:
        """One after another, in this process. Finished runs are only opened."""
        if self.parameters.dry_run:
            self._show_cost(specs, data)
            raise SystemExit(0)
        trainer = Trainer(data, choose_device(self.device), progress=not self.is_smoke)
        return [trainer.train(spec) for spec in specs]

    def make(self, specs: Sequence[RunSpec], data: Benchmark, *, more: bool = False) -> None:
        """With the notebook's executor. A dry run stops here, unless `more` runs follow."""
        if self.parameters.dry_run:
            self._show_cost(specs, data)
            if not more:
                raise SystemExit(0)
        elif self.is_smoke:
            self.train(specs, data)
        else:
            # A random draw may diverge for good. Its cell says that it is missing.
            needed = {run.key for s in specs if s.draw == 0 for run in (s, *s.prerequisites)}
            failures = self._execution().make(specs, data, progress=True)
            if fatal := [failure for failure in failures if failure.run in needed]:
                raise RunError("\n".join(map(str, fatal)))

    def sweep(
        self,
        data: Benchmark,
        laptop: Sequence[Rows],
        paper: Sequence[Rows] | None = None,
        *,
        more: bool = False,
    ) -> list[Record]:
        """`make` the profile's rows, and return their records. `paper` defaults to `laptop`.

        A smoke check takes the laptop's rows, for one domain and one trial.
        """
        given = self.parameters
        grid = paper if paper is not None and given.profile == "paper" else laptop
        specs = plan_rows(data, [self._sized(rows, data) for rows in grid], given.profile)
        self.make(specs, data, more=more)
        # A key leaves out `changed`, which labels a row, and a record may lack its domains.
        return [
            record.model_copy(update={"spec": spec, "domains": data.domains})
            for spec in specs
            if (record := RunFolder.of(spec.key).read_record()) is not None
        ]

    def _sized(self, rows: Rows, data: Benchmark) -> Rows:
        """`rows`, after the notebook's parameters."""
        given = self.parameters
        hold_out = [self.domain(data, given.held_out)] if given.held_out else rows.hold_out
        if self.is_smoke:
            last = hold_out[-1:] or data.official_held_out or data.domains[-1:]
            return replace(rows, hold_out=last, draws=1, trials=1, profile=None)
        draws, trials = given.draws or rows.draws, given.trials or rows.trials
        return replace(rows, hold_out=hold_out, draws=draws, trials=trials)

    def _execution(self) -> Execution:
        given = self.parameters
        options = parse_pairs("slurm", shlex.split(given.slurm))
        return Execution.of(given.executor, None, options, given.device)

    def _show_cost(self, specs: Sequence[RunSpec], data: Benchmark) -> None:
        seconds = self._execution().estimate(specs, data)
        display(cost_table(specs, seconds), metadata={COST: seconds})
