"""Algorithms, Gs and backbones from outside the package: loading them, and knowing their code."""

import ast
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches, util
from pathlib import Path
from typing import Any

from mbdg_repro.core import BUILT_IN
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import Settings
from mbdg_repro.experiments.spec import RunSpec

PACKAGE = __name__.partition(".")[0]
INSTALLED = {Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")}
NO_PART_OF_THE_RESULT = re.compile(r"name|title|search|_abc_impl|__\w+__")
"""Of a class's members. What a search draws is in the spec."""
WRAPPED = ("__wrapped__", "func", "fget", "fset")


@dataclass(frozen=True)
class Code:
    digest: str
    plugin: str | None
    """What another process can load it from. A notebook or a script has no such thing."""
    earlier: str | None = None
    """Its digest before format 3, which covered only plain methods. Such runs still open."""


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
    """Its neighbours are imported afresh too, and not taken from an earlier plug-in's folder."""
    for source in _with_imports(file, file.parent, set()):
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
    module = definition.__module__ or "__main__"
    location = getattr(sys.modules.get(module), "__file__", None)
    if not location or module == "__main__":
        methods = _methods_of(definition)
        source = methods + _other_members_of(definition)
        CODE[kind, name] = Code(_digest([source.encode()]), None, _digest([methods.encode()]))
        return
    file = Path(location).resolve()
    levels = module.count(".") + (file.name == "__init__.py")
    sources = sorted(
        source.read_bytes() for source in _with_imports(file, file.parents[levels], set())
    )
    CODE[kind, name] = Code(_digest(sources), module if levels else str(file))


def _digest(sources: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


def _methods_of(definition: Any) -> str:
    """Python keeps the source of a notebook's functions, and not of its classes."""
    if inspect.isclass(definition):
        members = (member for _, member in _members_of(definition))
        return "".join(_methods_of(member) for member in members if inspect.isfunction(member))
    with suppress(OSError, TypeError):
        return inspect.getsource(definition)
    return ""


def _other_members_of(definition: Any) -> str:
    """Its static and class methods, properties, constants and inner classes."""
    texts = []
    for name, member in _members_of(definition) if inspect.isclass(definition) else ():
        if inspect.isfunction(member) or NO_PART_OF_THE_RESULT.fullmatch(name):
            continue
        text = _text_of(member, definition)
        if text:
            texts.append(f"{name}={text}\n")
    return "".join(texts)


def _text_of(member: Any, owner: type) -> str:
    if inspect.isclass(member) and issubclass(member, Settings):  # The spec has their values.
        own = (each for _, each in _members_of(member) if member.__module__ == owner.__module__)
        return "".join(_methods_of(function) for each in own for function in _functions_in(each))
    if inspect.isclass(member) and member.__module__ == owner.__module__:
        return _methods_of(member) + _other_members_of(member)
    sources = "".join(map(_methods_of, _functions_in(member)))
    if sources:
        return sources + repr([getattr(member, part, None) for part in ("args", "keywords")])
    value = sorted(member, key=repr) if isinstance(member, set | frozenset) else member
    return re.sub(r" at 0x\w+", "", repr(value))


def _functions_in(member: Any) -> list[Any]:
    """The member, or what a decorator such as `property` or `staticmethod` holds."""
    parts = (getattr(member, part, None) for part in WRAPPED)
    inner = [found for part in parts if part is not None for found in _functions_in(part)]
    return [member] if inspect.isfunction(member) else inner


def _members_of(definition: type) -> list[tuple[str, Any]]:
    bases = [base for base in definition.__mro__ if base.__module__ == definition.__module__]
    return [pair for base in bases for pair in vars(base).items()]


def _with_imports(file: Path, root: Path, found: set[Path]) -> set[Path]:
    """`file`, and what it imports from under `root`, but for other installed packages."""
    found.add(file)
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        module = getattr(node, "module", None)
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
            earlier = "+".join(
                code.earlier or code.digest for code in _code_of(kind, name).values()
            )
            if earlier == spec.code[kind] and not to_train:
                continue
            raise InputError(
                f"The code of the {kind} {name} was edited after {spec.key} was planned, so it "
                "would not be that run. Restore the code, or train a new run with it."
            )


def load_as_planned(spec: RunSpec) -> None:
    """Before training: the very code that the run's name stands for."""
    if code_fields(spec)["code"] != spec.code:
        for plugin in spec.plugins:
            load_plugin(plugin)
    require_loaded(spec, to_train=True)
