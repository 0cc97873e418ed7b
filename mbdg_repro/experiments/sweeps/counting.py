"""Counting what torch would do, on tensors that have shapes and no values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

META = torch.device("meta")
Built = TypeVar("Built")
KNOWN: dict[Any, tuple[Any, float]] = {}
"""By a call and its arguments' shapes: its result and operations. torch is slow to derive these."""


@dataclass
class Work:
    operations: float = 0
    """Of floating point, in convolutions and matrix products."""
    values: float = 0
    """Written to memory. In a narrow network, that takes a processor longer than the arithmetic."""
    calls: float = 0
    """To torch. Each takes a moment, however small its tensors are."""

    def __add__(self, other: "Work") -> "Work":
        operations = self.operations + other.operations
        return Work(operations, self.values + other.values, self.calls + other.calls)

    def for_images(self, count: float) -> "Work":
        """The same calls, on `count` times as many images."""
        return Work(count * self.operations, count * self.values, self.calls)


def work_of(action: Callable[[], object]) -> Work:
    with Counting() as counting:
        action()
    return counting.work


def hollow(build: Callable[[], Built]) -> Built:
    """A network whose weights have no values, and take no memory."""
    with META, Counting():
        return build()


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_dispatch__(
        self, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        first = arguments[0] if arguments else None
        self.work.calls += not function.is_view
        if function.is_view or not (isinstance(first, Tensor) and first.is_meta):
            return function(*arguments, **options)
        if function._schema.is_mutable:
            if torch.Tag.inplace_view in function.tags:
                return function(*arguments, **options)
            self.work.values += first.numel()
            return first
        key = (function, _form_of(arguments), _form_of(list(options.items())))
        if key not in KNOWN:
            result = function(*arguments, **options)
            formula = flop_registry.get(function._overloadpacket)
            operations = formula(*arguments, **options, out_val=result) if formula else 0
            KNOWN[key] = _another(result), operations
        result, operations = KNOWN[key]
        self.work.operations += operations
        self.work.values += _values_in(result)
        return _another(result)


def _form_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_form_of, value))
    return type(value), value


def _values_in(result: Any) -> int:
    if isinstance(result, list | tuple):
        return sum(map(_values_in, result))
    return result.numel() if isinstance(result, Tensor) else 0


def _another(result: Any) -> Any:
    if isinstance(result, Tensor):
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=META)
    if isinstance(result, list | tuple):
        return type(result)(map(_another, result))
    return result
