"""Loading and training as a notebook's parameters ask."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from mbdg_repro.core.errors import InputError, MissingDataError, RunError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.assignments import parse_flags
from mbdg_repro.experiments.datasets import Benchmark, load
from mbdg_repro.experiments.datasets.catalog import BLOOD_CELLS, DIGITS, INSTALLED, PUBLISHED
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.profiles import is_full_size, profile_settings
from mbdg_repro.experiments.runs.plan import learns_a_generator, plan
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.runs.settings import share_of
from mbdg_repro.experiments.runs.trainer import Trainer, require_a_gpu_for
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.sweeps.grid import fully_scored
from mbdg_repro.experiments.sweeps.launch import Execution
from mbdg_repro.experiments.system import bundled
from mbdg_repro.notebook.example import EXAMPLE, example_folder, example_with_official_split
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.grids import Request, Rows, cost_table, plan_rows
from mbdg_repro.notebook.parameters import FAILED, Parameters, require_unchanged
from mbdg_repro.notebook.results import FailedRun, failure_table


class Runner:
    """A smoke check trains on an installed stand-in, unless the reader names the data.

    A dry run prints its cost and stops.
    """

    def __init__(
        self, parameters: Parameters, values: Mapping[str, Any], changed: Mapping[str, Any]
    ) -> None:
        self.parameters = parameters
        self._values = values
        self.changed = changed
        """The parameters that differ from the notebook's own, and that change the experiment."""
        self.requests: list[Request] = []
        self.failures: dict[str, FailedRun] = {}
        self._known: dict[str, Record] = {}
        self._measured: Collection[str] = ()
        self._data: Benchmark | None = None
        self._unused_settings = set(parameters.run_settings)

    def reuse(self, folders: Sequence[ResultsFolder]) -> None:
        """Take these folders' runs as made, unless weights are wanted. The last is our own."""
        for folder in folders:
            for record in folder.all_runs():
                self._known[record.spec.key] = record
                self._known[record.spec.todays_key] = record
        self._measured = folders[-1].measured_runs()

    @property
    def is_smoke(self) -> bool:
        return self.parameters.profile == "smoke"

    @property
    def is_full_size(self) -> bool:
        """Whether the profile has the papers' networks and steps."""
        return is_full_size(self.parameters.profile)

    @property
    def shows_progress(self) -> bool:
        return not self.is_smoke or bool(self.changed)

    @property
    def device(self) -> str:
        return str(choose_device(self._execution().device_here))

    @property
    def trials(self) -> range:
        """The trials to run. A smoke check needs only one."""
        require_unchanged(self._values)
        usual = profile_settings(self.parameters.profile, ["all"], ["sweep"])["trials"]
        asked = self.changed.get("trials") if self.is_smoke else self.parameters.trials or usual
        return range(asked or 1)

    def load(self, dataset: str | None = None) -> Benchmark:
        """The notebook's dataset, or for a smoke check of its usual one, a stand-in."""
        require_unchanged(self._values)
        self._data = self._or_stand_in(dataset or self.parameters.dataset)
        return self._data

    def _or_stand_in(self, name: str) -> Benchmark:
        is_installed = name == EXAMPLE or name.endswith(INSTALLED)
        if not self.is_smoke or "dataset" in self.changed or is_installed:
            return self._load(name)
        if "held_out" in self.changed and name not in DIGITS:
            with suppress(MissingDataError):
                return load(name)
        if name in DIGITS:
            data = load(name + INSTALLED)
        else:
            data = (
                example_with_official_split() if name.endswith("-wilds") else load(example_folder())
            )
        print(f"At the smoke profile, {data.name} stands in for {name}.")
        return data

    def locate(self, dataset: str) -> str:
        """A name as it is. A relative path may start from the working folder, or from the clone."""
        dataset = dataset or self.parameters.dataset
        if dataset == EXAMPLE:
            return str(example_folder())
        if dataset in (*DIGITS, *PUBLISHED, BLOOD_CELLS):
            return dataset
        path = Path(dataset).expanduser()
        places = dict.fromkeys([Path.cwd() / path, bundled("notebooks").parent / path])
        found = [place for place in places if place.exists()]
        if not found:
            names = ", ".join([*DIGITS, *PUBLISHED, BLOOD_CELLS])
            raise InputError(
                f"There is no {' and no '.join(map(str, places))}. Give the full path of your "
                f"folder or manifest, or one of these names: {names}."
            )
        return str(found[0])

    def domain(self, data: Benchmark, name: str) -> str:
        """`name`, or the last domain of other data than that name was written for."""
        name = self.parameters.held_out if name == "" else name
        stands_in = data.name.startswith(EXAMPLE) and self.parameters.dataset != EXAMPLE
        left_behind = "dataset" in self.changed and "held_out" not in self.changed
        if name != "" and (str(name) in data.domains or not (stands_in or left_behind)):
            return str(name)
        return (data.official_held_out or data.domains)[-1]

    def settings(self, *algorithms: str, **fixed: Any) -> dict[str, Any]:
        """The notebook's `fixed` settings, under those of the reader that the algorithms have."""
        require_unchanged(self._values)
        wanted = fixed | self.parameters.run_settings
        taken = set(fixed)
        for name in set(algorithms) & set(ALGORITHMS):
            taken.update(share_of(name, wanted, partial(self._learns_a_generator, name)))
        self._unused_settings -= taken
        return {name: value for name, value in wanted.items() if name in taken}

    def _learns_a_generator(self, algorithm: str, settings: Mapping[str, Any]) -> bool:
        return learns_a_generator(self._data or self.load(), algorithm, "smoke", settings)

    def require_every_setting_used(self) -> None:
        """Call it once all of the notebook's runs are planned."""
        if self._unused_settings:
            names = ", ".join(sorted(self._unused_settings))
            raise InputError(f"No run of this notebook has the setting {names}. Leave it out.")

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
        settings = self.settings(algorithm, **settings)
        profile = self.parameters.profile
        hold_out = self.domain(data, hold_out) if isinstance(hold_out, str | int) else hold_out
        return plan(data, algorithm, hold_out, profile=profile, trial=trial, settings=settings)

    def stop_if_dry(self, specs: Sequence[RunSpec], data: Benchmark, more: bool = False) -> None:
        require_unchanged(self._values)
        if not more:
            self.require_every_setting_used()
        if self.parameters.dry_run:
            self._request(specs, data)
            if not more:
                raise SystemExit(0)

    def train(self, specs: Sequence[RunSpec], data: Benchmark) -> list[Run]:
        """Train the runs one after another, in this process. Finished runs are only opened."""
        self.stop_if_dry(specs, data)
        return self._train(specs, data)

    def _train(self, specs: Sequence[RunSpec], data: Benchmark) -> list[Run]:
        require_a_gpu_for(specs, self._execution().device)
        trainer = Trainer(data, choose_device(self.device), self.shows_progress)
        return [trainer.train(spec) for spec in specs]

    def make(self, specs: Sequence[RunSpec], data: Benchmark, *, more: bool = False) -> None:
        """Train with the notebook's executor. A dry run stops here, unless `more` runs follow.

        A run that fails is noted in `failures`, and spares the others.
        """
        self.stop_if_dry(specs, data, more)
        if self.parameters.dry_run:
            return
        causes = {}
        if self.is_smoke:
            for spec in specs:
                try:
                    self._train([spec], data)
                except RunError as error:
                    causes[spec.key] = str(error)
        else:
            causes = {f.run: f.cause for f in self._execution().make(specs, data, progress=True)}
        failed = {}
        for spec in (spec for spec in specs if spec.key in causes):
            cause = next(
                causes[run.key] for run in (*spec.prerequisites, spec) if run.key in causes
            )
            failed[spec.key] = FailedRun(spec, cause)
        self.failures |= failed
        if failed:
            table = failure_table(failed.values())
            forms = {"text/html": table._repr_html_(), "text/plain": repr(table)}
            display(forms, raw=True, metadata={FAILED: True})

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
        require_unchanged(self._values)
        parameters = self.parameters
        grid = paper if paper is not None and self.is_full_size else laptop
        specs = plan_rows(data, [self._sized(rows, data) for rows in grid], parameters.profile)
        specs = [self._as_known(spec) for spec in specs]
        missing = [spec for spec in specs if spec.key not in self._known]
        self.make(specs if parameters.dry_run else missing, data, more=more)
        records = []
        for spec in specs:
            record = self._known.get(spec.key) or RunFolder.of(spec.key).read_record()
            if record is not None:
                # A key leaves out `changed`, which labels a row, and a record may lack its domains.
                records.append(record.model_copy(update={"spec": spec, "domains": data.domains}))
        if self.failures and not records:
            raise RunError(f"Every run failed. {next(iter(self.failures.values())).cause}")
        return records

    def _as_known(self, spec: RunSpec) -> RunSpec:
        """The spec with the name of a record that serves for it, if there is one."""
        for candidate in (fully_scored(spec), spec):
            if candidate.key in self._known:
                name = self._known[candidate.key].spec.stored_as
                return candidate.model_copy(update={"stored_as": name})
        return spec

    def _sized(self, rows: Rows, data: Benchmark) -> Rows:
        """`rows`, after the notebook's parameters."""
        parameters = self.parameters
        hold_out = (
            [self.domain(data, parameters.held_out)] if parameters.held_out else rows.hold_out
        )
        rows = replace(rows, settings=self.settings(*rows.algorithms, **rows.settings))
        if self.is_smoke:
            last = hold_out[-1:] or data.official_held_out or data.domains[-1:]
            size: dict[str, Any] = {
                name: self.changed.get(name) or 1 for name in ("draws", "trials")
            }
            return replace(rows, hold_out=last, profile=None, **size)
        draws = parameters.draws or rows.draws
        trials = parameters.trials or rows.trials
        return replace(rows, hold_out=hold_out, draws=draws, trials=trials)

    def _execution(self) -> Execution:
        parameters = self.parameters
        options = parse_flags(shlex.split(parameters.slurm))
        device = parameters.device
        if device == "auto" and parameters.executor == "local" and not self.is_full_size:
            # The laptop profile has a few runs at the papers' size, and wants no GPU for them.
            device = choose_device(device).type
        return Execution.of(parameters.executor, None, options, device)

    def _request(self, specs: Sequence[RunSpec], data: Benchmark) -> None:
        unrecorded = [spec for spec in specs if spec.key not in self._measured]
        unknown = [spec for spec in unrecorded if spec.key not in self._known]
        self.requests.append(Request(data, specs, unknown, unrecorded))
        if get_ipython() is not None:  # A batch sums up all its notebooks' requests itself.
            seconds, pace = self._execution().estimate(unknown, data, self.parameters.profile)
            display(cost_table(specs, seconds, pace))

    def _load(self, name: str) -> Benchmark:
        """A dry run can do without the images."""
        try:
            return load(self.locate(name))
        except MissingDataError:
            if not self.parameters.dry_run or name not in OUTLINES:
                raise
            return OUTLINES[name]
