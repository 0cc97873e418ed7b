"""The source of the user's own code as text, so that an edit gives its runs new names."""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from mbdg_repro.core.settings import Settings

PACKAGE = __name__.partition(".")[0]
INSTALLED = {Path(sysconfig.get_path(name)).resolve() for name in ("purelib", "platlib")}
NO_PART_OF_THE_RESULT = re.compile(r"name|title|search|_abc_impl|__\w+__")
"""Of a class's members. What a search draws is in the spec."""
WRAPPED = ("__wrapped__", "func", "fget", "fset")
NOT_THE_USERS = [
    *INSTALLED,
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(__file__).resolve().parents[1],
]
SOURCES: dict[tuple[str, CodeType], str] = {}
"""As first read. A file may be edited while the process still runs its earlier code."""


@dataclass
class Dependencies:
    """What a definition refers to outside itself, in the user's own script, notebook or files."""

    code: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    visited: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, *definitions: Any) -> "Dependencies":
        found = cls(visited=set(map(id, definitions)))
        for definition in definitions:
            found._follow(definition)
        return found

    def _follow(self, definition: Any) -> None:
        if not inspect.isclass(definition):
            for function in _functions_in(definition):
                for name, value in _references_of(function):
                    self._add(name, value)
            return
        for base in definition.__mro__:
            if base.__module__ != definition.__module__:
                self._add(base.__name__, base)
        for _, member in _members_of(definition):
            if not inspect.isclass(member) or member.__module__ == definition.__module__:
                self._follow(member)

    def _add(self, name: str, value: Any) -> None:
        text = literal(value)
        if text is not None:
            self.values.append(f"{name}={text}")
            return
        is_a_definition = inspect.ismodule(value) or inspect.isclass(value) or _functions_in(value)
        definition = value if is_a_definition else type(value)
        if id(definition) in self.visited:
            return
        self.visited.add(id(definition))
        for part in _functions_in(definition) or [definition]:
            if not is_the_users(part):
                continue
            file = file_of(part)
            if file is not None:
                sources = with_imports(file, file.parent, set())
                self.code += sorted(source.read_text("utf-8", "replace") for source in sources)
            else:
                self.code.append(methods_of(part) + other_members_of(part) or _bytecode_of(part))
                self._follow(part)


def file_of(definition: Any) -> Path | None:
    """The file of its module. A script's or a notebook's definitions have none."""
    name = definition.__name__ if inspect.ismodule(definition) else definition.__module__
    location = getattr(sys.modules.get(name), "__file__", None)
    return Path(location).resolve() if location and name != "__main__" else None


def is_the_users(definition: Any) -> bool:
    """Whether a module, a class or a function is not from Python or an installed package."""
    file = file_of(definition)
    if file is not None:
        return file.suffix == ".py" and not any(map(file.is_relative_to, NOT_THE_USERS))
    module = None if inspect.ismodule(definition) else definition.__module__
    return module == "__main__" or (module is not None and module not in sys.modules)


def literal(value: Any) -> str | None:
    """The text of a number, a string, an array, or a collection of those."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        parts = [literal(part) for part in (value.items() if isinstance(value, dict) else value)]
        return None if None in parts else repr(parts)
    if hasattr(type(value), "tolist"):
        return repr(value.tolist())
    return None


def _references_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A function's globals, and the values that it closes over or takes by default."""
    names = {name for code in _with_inner(function.__code__) for name in _globals_read_by(code)}
    yield from (
        (name, function.__globals__[name]) for name in sorted(names) if name in function.__globals__
    )
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            yield name, cell.cell_contents
    yield from (("default", value) for value in function.__defaults__ or ())


def _globals_read_by(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def _with_inner(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(found for each in inner for found in _with_inner(each))]


def _bytecode_of(function: Any) -> str:
    """The text of a function whose source Python does not keep, as at its prompt."""
    codes = _with_inner(function.__code__) if inspect.isfunction(function) else []
    return repr(
        [(code.co_code, code.co_names, list(map(literal, code.co_consts))) for code in codes]
    )


def _source_of(code: CodeType) -> str:
    key = (code.co_filename, code)
    if key not in SOURCES:
        SOURCES[key] = inspect.getsource(code)
    return SOURCES[key]


def methods_of(definition: Any) -> str:
    """Python keeps the source of a notebook's functions, and not of its classes."""
    if inspect.isclass(definition):
        members = (member for _, member in _members_of(definition))
        return "".join(methods_of(member) for member in members if inspect.isfunction(member))
    with suppress(OSError, TypeError):
        return (
            _source_of(inspect.unwrap(definition).__code__)
            if inspect.isfunction(definition)
            else inspect.getsource(definition)
        )
    return ""


def other_members_of(definition: Any) -> str:
    """A class's static and class methods, properties, constants and inner classes."""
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
        return "".join(methods_of(function) for each in own for function in _functions_in(each))
    if inspect.isclass(member) and member.__module__ == owner.__module__:
        return methods_of(member) + other_members_of(member)
    sources = "".join(map(methods_of, _functions_in(member)))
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


def with_imports(file: Path, root: Path, found: set[Path]) -> set[Path]:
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
                        with_imports(other, root, found)
    return found
