"""The command that a report advises next, in a form that runs as it is printed."""

import shlex

from mbdg_repro.core.transformations.registry import OWN
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store.folder import RunFolder

PROGRAM = "mbdg-repro"


def on_run(verb: str, run: Run, argument: str, with_paths: bool) -> str:
    """A report that is passed on has placeholders, and no paths."""
    specs = [member.record.spec for member in run.members]
    if any(spec.backbone.startswith(OWN) or (spec.code and not spec.plugins) for spec in specs):
        return f"run.{verb}({argument!r})"  # Its code is in the user's notebook or script.
    name = run.record.spec.key
    if RunFolder.of(name).path.resolve() != run.path.resolve():
        name = str(run.path) if with_paths else "RUN"
    words = [PROGRAM, verb, name, argument]
    for plugin in dict.fromkeys(plugin for spec in specs for plugin in spec.plugins):
        words += ["--plugin", plugin if with_paths else "PLUGIN"]
    return shlex.join(words)


def on_data(verb: str, data: Benchmark, with_paths: bool) -> str:
    """With the options that the data was loaded with."""
    origin = data.origin
    options = [f"--map-class={old}={new}" for old, new in origin.class_map.items()]
    options += [f"--column={role}={name}" for role, name in origin.columns.items()]
    for name in ("layout", "white", "pool_splits", "groups_by_domain"):
        value = getattr(origin, name)
        if value:
            options.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    if origin.skip_unreadable and verb != "inspect":
        options.append("--skip-unreadable")
    return shlex.join([PROGRAM, verb, origin.data if with_paths else "DATA", *options])
