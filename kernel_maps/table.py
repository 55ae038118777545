"""The stored form of a kernel map: for each offset and row, the row that it reads."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from kernel_maps.geometry import Shape

ROW_ALIGNMENT = 128

_T = TypeVar("_T")


def padded_rows(rows: int) -> int:
    return -(-rows // ROW_ALIGNMENT) * ROW_ALIGNMENT


class View(Generic[_T]):
    """The key under which tables keep something of one type that a back end derives from them."""


class Arrangement(View[_T]):
    """A view that follows from the table alone. It decorates the function that makes it, which then runs once."""

    def __init__(self, make: Callable[["Table"], _T]) -> None:
        self._make = make

    def __call__(self, table: "Table") -> _T:
        found = table.views.get(self)
        return table.views.setdefault(self, self._make(table)) if found is None else found


if TYPE_CHECKING:

    class Views:
        """A dict, in which each key gives its value's type."""

        def get(self, view: View[_T], /) -> _T | None: ...
        def setdefault(self, view: View[_T], value: _T, /) -> _T: ...
        def __setitem__(self, view: View[_T], value: _T, /) -> None: ...
        def __iter__(self) -> Iterator[View[Any]]: ...
else:
    Views = dict


class Table:
    """`entries[k, row]` is the source row at offset `k`, or -1; rows are padded with -1 to whole tiles."""

    def __init__(self, entries: Tensor, rows: int, kernel_size: Shape) -> None:
        self.entries = entries
        self.rows = rows
        self.kernel_size = kernel_size
        self.offsets, self.pitch = entries.shape
        self.views = Views()

    @property
    def arrangers(self) -> list[Arrangement[Any]]:
        """What would give another table this one's arrangements."""
        return [view for view in self.views if isinstance(view, Arrangement)]

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """For each offset, its source rows and its target rows, by ascending target."""
        offsets, sources, targets = self._listed()
        counts = offsets.bincount(minlength=self.offsets).tolist()
        return list(zip(sources.split(counts), targets.contiguous().split(counts), strict=True))

    def _listed(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets, targets = (self.entries >= 0).nonzero(as_tuple=True)
        return offsets, self.entries[offsets, targets].long(), targets

    def counts(self, dtype: torch.dtype) -> Tensor:
        """How many sources each row reads."""
        # In pieces, as torch widens all that it sums.
        first, *others = ((lines >= 0).sum(0, dtype=dtype) for lines in self.entries.split(256))
        return sum(others, first)[: self.rows]

    def rewire(self, stand_ins: Tensor | None, kept: Tensor | None = None, own_offset: int | None = None) -> None:
        """Before its first use: read `stand_ins[source]` in place of each source, and only for the `kept` rows.

        At `own_offset`, where every row but padding has a source, each reads itself instead.
        """
        entries = self.entries[:, : self.rows]
        if own_offset is not None:
            own = torch.arange(self.rows, device=entries.device).where(entries[own_offset] >= 0, -1)
        if stand_ins is not None:
            for lines in entries.split(32):
                lines.copy_(torch.where(lines >= 0, stand_ins[lines], -1))
        if kept is not None:
            entries.masked_fill_(~kept, -1)
        if own_offset is not None:
            entries[own_offset] = own


class ListedTable(Table):
    """Held as its pairs, so that absent ones take no memory. Its entries wait until they are asked for."""

    def __init__(self, pairs: list[tuple[Tensor, Tensor]], rows: int, kernel_size: Shape) -> None:
        self.pairs, self.rows, self.kernel_size, self.views = pairs, rows, kernel_size, Views()
        self.offsets, self.pitch = len(pairs), padded_rows(rows)

    @cached_property
    def entries(self) -> Tensor:  # type: ignore[override]
        entries = self.pairs[0][0].new_full((self.offsets, self.pitch), -1, dtype=torch.int32)
        for line, (sources, targets) in zip(entries, self.pairs, strict=True):
            line[targets] = sources.int()
        return entries

    def counts(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([targets for _, targets in self.pairs]).bincount(minlength=self.rows).to(dtype)

    def rewire(self, stand_ins: Tensor | None, kept: Tensor | None = None, own_offset: int | None = None) -> None:
        for offset, (sources, targets) in enumerate(self.pairs):
            if offset == own_offset:
                sources = targets
            else:
                sources = sources if stand_ins is None else stand_ins[sources].long()
                if kept is not None:
                    sources, targets = sources[kept[targets]], targets[kept[targets]]
            self.pairs[offset] = sources, targets


class SegmentTable(Table):
    """Held as each row's pairs, so that absent ones take no memory. Making it reads nothing back from a device.

    `listed[starts[row] : starts[row + 1]]` holds (source, offset) by ascending offset.
    """

    def __init__(self, offsets: Tensor, sources: Tensor, targets: Tensor, rows: int, kernel_size: Shape) -> None:
        """From pairs in any order. Those whose source or target is -1 are absent."""
        self.rows, self.kernel_size, self.views = rows, kernel_size, Views()
        self.offsets, self.pitch = math.prod(kernel_size), padded_rows(rows)
        end = self.pitch * self.offsets
        keys = (targets.long() * self.offsets + offsets).masked_fill_((sources < 0) | (targets < 0), end)
        keys, order = keys.flatten().sort()
        self.starts = torch.searchsorted(keys, torch.arange(0, end + 1, self.offsets, device=keys.device))
        self.listed = torch.stack([sources.flatten()[order], (keys % self.offsets).int()], 1)

    @cached_property
    def entries(self) -> Tensor:  # type: ignore[override]
        return ListedTable(self.pairs, self.rows, self.kernel_size).entries

    def _listed(self) -> tuple[Tensor, Tensor, Tensor]:
        targets = torch.repeat_interleave(self.starts.diff())
        sources, offsets = self.listed[: len(targets)].long().unbind(1)
        offsets, order = offsets.sort(stable=True)
        return offsets, sources[order], targets[order]

    def counts(self, dtype: torch.dtype) -> Tensor:
        return self.starts[: self.rows + 1].diff().to(dtype)
