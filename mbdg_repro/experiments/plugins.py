"""Algorithms, Gs and backbones from outside the package: loading them, and knowing their code."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module, invalidate_caches, util
from pathlib import Path
from typing import Any

from mbdg_repro.core import BUILT_IN
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.source_code import (
    Dependencies,
    file_of,
    methods_of,
    other_members_of,
    with_imports,
)
from mbdg_repro.experiments.spec import RunSpec


@dataclass(frozen=True)
class Code:
    """A registered class or function."""

    sources: list[bytes]
    plugin: str | None = None
    """What another process can load it from. A notebook or a script has no such thing."""
    definition: Any = None
    """If it is from a notebook or a script, whose functions and values may change at any time."""

    @property
    def digest(self) -> str:
        """A hash of its source and the code that it calls, and after a dot of the values read."""
        if self.definition is None:
            return _digest(self.sources)
        found = Dependencies.of(self.definition)
        of_code = _digest([*self.sources, *map(str.encode, found.code)])
        return f"{of_code}.{_digest(map(str.encode, found.values))}" if found.values else of_code

    def can_open(self, stored: str) -> bool:
        """Values may have moved on since training. Earlier releases covered less of the code."""
        earlier = [] if self.definition is None else [[methods_of(self.definition).encode()]]
        known = [self.digest.partition(".")[0], *map(_digest, [self.sources, *earlier])]
        return stored.partition(".")[0] in known


CODE: dict[tuple[str, str], Code] = {}
"""By kind and name, as it was when it was defined."""
FOLDERS: set[Path] = set()
"""Of the files that were loaded."""


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, that defines algorithms, Gs or backbones.

    A file is read afresh each time, and may import the files beside it.
    """
    location = os.fspath(plugin)
    file = Path(location).expanduser().resolve()
    is_file = location.endswith(".py") or os.sep in location
    if is_file and not (file.is_file() and file.suffix == ".py"):
        raise InputError(
            f"There is no plug-in {location}. Give a .py file, or the name of a module."
        )
    # Python would trust its bytecode after an edit of the same length within the same second.
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        invalidate_caches()
        if is_file:
            _run_file(file)
        else:
            import_module(location)
    except Exception as error:  # The user's code may raise anything.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        line = f", line {frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot load the plug-in {location}{line}. {cause}") from error
    finally:
        sys.dont_write_bytecode = before


def _run_file(file: Path) -> None:
    """Run a plug-in. Its neighbours are imported afresh, and not from an earlier one's folder."""
    for source in with_imports(file, file.parent, set()):
        name = ".".join(source.relative_to(file.parent).with_suffix("").parts)
        name = name.removesuffix(".__init__")
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and any(map(Path(loaded).is_relative_to, [file.parent, *FOLDERS])):
            del sys.modules[name]
    FOLDERS.add(file.parent)
    earlier = [place for place, entry in enumerate(sys.path) if Path(entry) in FOLDERS]
    sys.path.insert(min(earlier, default=len(sys.path)), str(file.parent))
    found = util.spec_from_file_location(f"_plugin_{file.stem.replace('.', '_')}", file)
    assert found is not None and found.loader is not None
    sys.modules[found.name] = module = util.module_from_spec(found)
    found.loader.exec_module(module)


def note_code(kind: str, name: str, definition: Any) -> None:
    """Call it as soon as a class or a function is registered, before its file can be edited."""
    definition = definition if hasattr(definition, "__qualname__") else type(definition)
    file = file_of(definition)
    if file is None:
        source = methods_of(definition) + other_members_of(definition)
        CODE[kind, name] = Code([source.encode()], definition=definition)
        Dependencies.of(definition)  # This reads their source while it is still what runs.
        return
    levels = definition.__module__.count(".") + (file.name == "__init__.py")
    sources = sorted(each.read_bytes() for each in with_imports(file, file.parents[levels], set()))
    CODE[kind, name] = Code(sources, definition.__module__ if levels else str(file))


def _digest(sources: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


def _names(spec: RunSpec) -> dict[str, str]:
    names = {"algorithm": spec.algorithm, "G": spec.name_of_g, "backbone": spec.backbone}
    return {kind: name for kind, name in names.items() if name is not None}


def _code_of(kind: str, name: str) -> dict[str, Code]:
    """A chain of G may have several links from outside the package."""
    if (kind, name) in CODE:
        return {name: CODE[kind, name]}
    if name in BUILT_IN[kind]:
        return {}
    links = sorted(link for of, link in CODE if of == kind and f"+{link}+" in f"+{name}+")
    return {link: CODE[kind, link] for link in links}


def code_fields(spec: RunSpec) -> dict[str, Any]:
    """The `code` and `plugins` of `spec`, by what is loaded now."""
    digests = {}
    plugins = []
    for kind, name in _names(spec).items():
        codes = _code_of(kind, name).values()
        plugins += [code.plugin for code in codes if code.plugin]
        if codes:
            digests[kind] = "+".join(code.digest for code in codes)
    return {"code": digests, "plugins": tuple(dict.fromkeys(plugins))}


def require_loaded(spec: RunSpec, to_train: bool = False) -> None:
    """Opening a run never runs the code that its record names: it may be someone else's."""
    loaded = code_fields(spec)["code"]
    for kind, name in _names(spec).items():
        if kind not in spec.code:
            if kind in loaded and name in BUILT_IN[kind]:
                raise InputError(
                    f"A plug-in replaces the {kind} {name}, but {spec.key} has the package's own. "
                    "Leave the plug-in out."
                )
        elif kind not in loaded:
            where = " or ".join(spec.plugins) or "a notebook or a script"
            raise InputError(
                f"The {kind} {name} of {spec.key} is defined in {where}. Load it first, with "
                "--plugin, or load_plugin in Python."
            )
        elif loaded[kind] != spec.code[kind]:
            pairs = zip(_code_of(kind, name).values(), spec.code[kind].split("+"), strict=False)
            if not to_train and all(code.can_open(stored) for code, stored in pairs):
                continue
            raise InputError(
                f"The code of the {kind} {name} was edited after {spec.key} was planned, so it "
                "would not be that run. Restore the code, or train a new run with it."
            )


def load_as_planned(spec: RunSpec) -> None:
    """Load the very code that the run's name stands for, before training."""
    if code_fields(spec)["code"] != spec.code:
        for plugin in spec.plugins:
            load_plugin(plugin)
    require_loaded(spec, to_train=True)
