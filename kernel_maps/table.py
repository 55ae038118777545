"""The stored form of a kernel map: for each offset and row, the row that it reads."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, Shape

ROW_ALIGNMENT = 128


def padded_rows(rows: int) -> int:
    return -(-rows // ROW_ALIGNMENT) * ROW_ALIGNMENT


class Table:
    """`entries[k, row]` is the source row at offset `k`, or -1; rows are padded with -1 to whole tiles."""

    def __init__(self, entries: Tensor, rows: int, kernel_size: Shape) -> None:
        self.entries = entries
        self.rows = rows
        self.kernel_size = kernel_size
        self.offsets, self.pitch = entries.shape
        # Back ends keep their own arrangements of the entries here, under the function that makes each if it can.
        self.views: dict[Any, Any] = {}

    @property
    def arrangers(self) -> list[Callable[["Table"], object]]:
        """What would give another table this one's arrangements."""
        return [key for key in self.views if inspect.isfunction(key)]

    @classmethod
    def blank(cls, geometry: Geometry, rows: int, device: torch.device) -> "Table":
        entries = torch.full((geometry.offsets, padded_rows(rows)), -1, dtype=torch.int32, device=device)
        return cls(entries, rows, geometry.size)

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """For each offset, its source rows and its target rows, by ascending target."""
        present = self.entries >= 0
        counts = present.sum(1).tolist()
        offsets, targets = present.nonzero(as_tuple=True)
        sources = self.entries[offsets, targets].long()
        return list(zip(sources.split(counts), targets.contiguous().split(counts), strict=True))
