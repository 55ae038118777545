"""The pair view of a map, which is all that the CPU's kernels read."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernel_maps.geometry import Shape
from kernel_maps.table import ROW_ALIGNMENT, Arrangement, Table, Views
from spconv_gs.backends.cpu import abi


class PairTable(Table):
    """Found as pairs. Its entries wait until they are asked for, and must not be edited."""

    def __init__(self, pairs: abi.Pairs, owner: abi.Handle, kernel_size: Shape) -> None:
        pairs.keeps = owner
        self.rows, self.kernel_size, self.views = pairs.rows, kernel_size, Views()
        self.views[pairs_of] = pairs
        self.offsets, self.pitch = pairs.offsets, pairs.blocks * ROW_ALIGNMENT

    @functools.cached_property
    def entries(self) -> Tensor:  # type: ignore[override]
        entries = torch.empty(self.offsets, self.pitch, dtype=torch.int32, device="cpu")
        abi.call("sg_list_entries", abi.pool(), pairs_of(self), entries)
        return entries

    def _listed(self) -> tuple[Tensor, Tensor, Tensor]:
        pairs = pairs_of(self)
        starts = _copied(pairs.starts, ctypes.c_int64, self.offsets * pairs.blocks + 1)
        counts = starts[:: pairs.blocks].diff() if pairs.blocks else starts.new_zeros(self.offsets)
        sources, targets = (_copied(at, ctypes.c_int32, int(starts[-1])) for at in (pairs.sources, pairs.targets))
        offsets = torch.repeat_interleave(counts)
        # Within a block they are in the order in which they were found.
        order = (offsets * self.rows + targets).argsort()
        return offsets, sources[order], targets[order]

    def counts(self, dtype: torch.dtype) -> Tensor:
        counts = torch.zeros(self.rows, dtype=torch.int32, device="cpu")
        abi.call("sg_count_sources", pairs_of(self), counts)
        return counts.to(dtype)

    def rewire(self, stand_ins: Tensor | None, kept: Tensor | None = None, own_offset: int | None = None) -> None:
        abi.call("sg_rewire_pairs", pairs_of(self), stand_ins, kept, -1 if own_offset is None else own_offset)


def _copied(address: int, kind: Any, count: int) -> Tensor:
    return torch.from_numpy(np.ctypeslib.as_array((kind * count).from_address(address)).astype(np.int64))


@Arrangement
def pairs_of(table: Table) -> abi.Pairs:
    entries, blocks = table.entries.contiguous(), table.pitch // ROW_ALIGNMENT
    starts = entries.new_empty(table.offsets * blocks + 1, dtype=torch.int64)
    abi.call("sg_count_pairs", abi.pool(), entries, table.offsets, blocks, starts)
    arrays = (*entries.new_empty(2, int(starts[-1])), starts)
    pairs = abi.Pairs(*(array.data_ptr() for array in arrays), table.offsets, blocks, table.rows)
    abi.call("sg_list_pairs", abi.pool(), entries, pairs)
    pairs.keeps = arrays
    return pairs
