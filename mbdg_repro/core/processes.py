"""A batch that several processes hold between them, as under DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class SharedBatch:
    """Joins the processes' rows in the order of their ranks. Every process makes the same calls.

    Args:
        rows: any tensor with a row for each image of this process.
        is_shared: if not, this process's rows are the whole batch.
    """

    def __init__(self, rows: Tensor, is_shared: bool) -> None:
        self.is_shared = is_shared and dist.is_available() and dist.is_initialized()
        self.device = rows.device
        self.size = len(rows)
        self.own = slice(0, len(rows))
        """The rows of this process."""
        if self.is_shared:
            sizes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=self.device)
            sizes[dist.get_rank()] = len(rows)
            dist.all_reduce(sizes)
            start = int(sizes[: dist.get_rank()].sum())
            self.size = int(sizes.sum())
            self.own = slice(start, start + len(rows))

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all processes. Each process gets back the gradients of its own."""
        if not self.is_shared:
            return rows
        whole = rows.new_zeros(self.size, *rows.shape[1:])
        whole[self.own] = rows
        return _SumOverProcesses.apply(whole)

    def own_part(self, drawn: Tensor) -> Tensor:
        """This process's rows of the first process's random draw for the whole batch."""
        if self.is_shared:
            drawn = drawn.to(self.device).contiguous()
            dist.broadcast(drawn, 0)
        return drawn[self.own]


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return _sum_over_processes(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _sum_over_processes(gradients[0])


def _sum_over_processes(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
