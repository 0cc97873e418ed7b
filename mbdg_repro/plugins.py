"""Algorithms, Gs and backbones from outside the package: loading them, and knowing their code."""

import ast
import hashlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches, util
from pathlib import Path
from typing import Any

from mbdg_repro.errors import InputError
from mbdg_repro.spec import RunSpec

PACKAGE = __name__.partition(".")[0]
INSTALLED = {Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")}


@dataclass(frozen=True)
class Code:
    digest: str
    plugin: str | None
    """What another process can load it from. A notebook or a script has no such thing."""


CODE: dict[tuple[str, str], Code] = {}
"""By kind and name, as it was when it was defined."""
BUILT_IN: dict[str, set[str]] = defaultdict(set)
"""The names that the package itself registers, by kind."""
FOLDERS: set[Path] = set()
"""Of the files that were loaded."""


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, that defines algorithms, Gs or backbones.

    A file is read afresh each time, and may import the files beside it.
    """
    given = os.fspath(plugin)
    file = Path(given).expanduser().resolve()
    is_file = given.endswith(".py") or os.sep in given
    if is_file and not (file.is_file() and file.suffix == ".py"):
        raise InputError(f"There is no plug-in {given}. Give a .py file, or the name of a module.")
    # Python would trust its bytecode after an edit of the same length within the same second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        invalidate_caches()
        if is_file:
            _run_file(file)
        else:
            import_module(given)
    except Exception as error:  # The user's code may raise anything.
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        line = f", line {own[-1].lineno}" if own else ""
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot load the plug-in {given}{line}. {cause}") from error
    finally:
        sys.dont_write_bytecode = before


def _run_file(file: Path) -> None:
    """Its neighbours are imported afresh too, and not taken from an earlier plug-in's folder."""
    for source in _with_imports(file, file.parent, set()):
        name = ".".join(source.relative_to(file.parent).with_suffix("").parts)
        loaded = getattr(sys.modules.get(name := name.removesuffix(".__init__")), "__file__", None)
        if loaded and any(map(Path(loaded).is_relative_to, [file.parent, *FOLDERS])):
            del sys.modules[name]
    FOLDERS.add(file.parent)
    earlier = [place for place, each in enumerate(sys.path) if Path(each) in FOLDERS]
    sys.path.insert(min(earlier, default=len(sys.path)), str(file.parent))
    found = util.spec_from_file_location(f"_plugin_{file.stem.replace('.', '_')}", file)
    assert found is not None and found.loader is not None
    sys.modules[found.name] = module = util.module_from_spec(found)
    found.loader.exec_module(module)


def note_code(kind: str, name: str, definition: Any) -> None:
    """Call it where a class or a function is registered."""
    definition = definition if hasattr(definition, "__qualname__") else type(definition)
    module = definition.__module__ or "__main__"
    if module.partition(".")[0] == PACKAGE:
        BUILT_IN[kind].add(name)
        return
    if not (given := getattr(sys.modules.get(module), "__file__", None)) or module == "__main__":
        CODE[kind, name] = Code(_digest([_source_of(definition).encode()]), None)
        return
    file = Path(given).resolve()
    levels = module.count(".") + (file.name == "__init__.py")
    sources = sorted(each.read_bytes() for each in _with_imports(file, file.parents[levels], set()))
    CODE[kind, name] = Code(_digest(sources), module if levels else str(file))


def _digest(sources: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


def _source_of(definition: Any) -> str:
    """Python keeps the source of a notebook's functions, and not of its classes."""
    if inspect.isclass(definition):
        own = [base for base in definition.__mro__ if base.__module__ == definition.__module__]
        members = [member for base in own for member in vars(base).values()]
        return "".join(_source_of(member) for member in members if inspect.isfunction(member))
    with suppress(OSError, TypeError):
        return inspect.getsource(definition)
    return ""


def _with_imports(file: Path, root: Path, found: set[Path]) -> set[Path]:
    """`file`, and what it imports from under `root`, but for other installed packages."""
    found.add(file)
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None)
        for alias in node.names:
            parts = [*(module.split(".") if module else []), *alias.name.split(".")]
            foreign = root in INSTALLED and not file.is_relative_to(root / parts[0])
            if not level and (parts[0] == PACKAGE or foreign):
                continue
            place = file.parents[level - 1] if level else root
            for part in parts:
                place /= part
                for other in (place.with_suffix(".py"), place / "__init__.py"):
                    if other.is_file() and other not in found:
                        _with_imports(other, root, found)
    return found


def _names(spec: RunSpec) -> dict[str, str]:
    names = {"algorithm": spec.algorithm, "G": spec.name_of_g, "backbone": spec.backbone}
    return {kind: name for kind, name in names.items() if name is not None}


def code_fields(spec: RunSpec) -> dict[str, Any]:
    """The `code` and `plugins` of `spec`, by what is loaded now."""
    used = {kind: CODE[kind, name] for kind, name in _names(spec).items() if (kind, name) in CODE}
    plugins = dict.fromkeys(code.plugin for code in used.values() if code.plugin)
    return {"code": {kind: code.digest for kind, code in used.items()}, "plugins": tuple(plugins)}


def require_loaded(spec: RunSpec) -> None:
    """Opening a run never runs the code that its record names: it may be someone else's."""
    for kind, name in _names(spec).items():
        if kind in spec.code and (kind, name) not in CODE:
            where = " or ".join(spec.plugins) or "a notebook or a script"
            raise InputError(
                f"The {kind} {name} of {spec.key} is defined in {where}. Load it first, with "
                "--plugin, or load_plugin in Python."
            )
        if kind not in spec.code and (kind, name) in CODE and name in BUILT_IN[kind]:
            raise InputError(
                f"A plug-in replaces the {kind} {name}, but {spec.key} has the package's own. "
                "Leave the plug-in out."
            )
        if kind in spec.code and CODE[kind, name].digest != spec.code[kind]:
            raise InputError(
                f"The code of the {kind} {name} was edited after {spec.key} was planned, so it "
                "would not be that run. Restore the code, or train a new run with it."
            )


def load_as_planned(spec: RunSpec) -> None:
    """Before training: the very code that the run's name stands for."""
    if code_fields(spec)["code"] != spec.code:
        for plugin in spec.plugins:
            load_plugin(plugin)
    require_loaded(spec)
