"""Counting what torch would do, on tensors that have shapes and no values."""

import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

META = torch.device("meta")
AUTOCAST = {
    **dict.fromkeys([F.conv2d, F.linear], torch.bfloat16),
    **dict.fromkeys([F.group_norm, F.layer_norm, F.interpolate], torch.float32),
}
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
    in_bfloat16: float = 0
    """Of the operations."""

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def for_images(self, count: float) -> "Work":
        """The same calls, on `count` times as many images."""
        return Work(
            count * self.operations, count * self.values, self.calls, count * self.in_bfloat16
        )


def work_of(action: Callable[[], object]) -> Work:
    with Counting() as counting:
        action()
    return counting.work


def hollow(build: Callable[[], Built]) -> Built:
    """A network whose weights have no values, and take no memory."""
    with META, Counting():
        return build()


class Lowering(TorchFunctionMode):
    """What CUDA's autocast does to the layers that take time and room. Meta tensors have none."""

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        dtype = AUTOCAST.get(function)
        if dtype is not None:
            arguments = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), arguments)
        return function(*arguments, **options or {})


class Counting(TorchDispatchMode):
    """`peak` is the most bytes that the tensors which were made under it have held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self.held = 0
        self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch's guard against that slows every call."""
        return False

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
        self.work.in_bfloat16 += operations * (first.dtype == torch.bfloat16)
        result = _another(result)
        for tensor in _tensors_in(result):
            self.work.values += tensor.numel()
            self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.held -= size


def _form_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_form_of, value))
    return type(value), value


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in _tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []


def _another(result: Any) -> Any:
    if isinstance(result, Tensor):
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=META)
    if isinstance(result, list | tuple):
        return type(result)(map(_another, result))
    return result
