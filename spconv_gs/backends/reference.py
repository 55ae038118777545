"""Plain torch: any device and any floating-point dtype."""

import functools

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from kernel_maps.sorted_sites import SortedSites
from kernel_maps.table import Table
from spconv_gs.backends.base import Backend, Epilogue, Kernel, Pass, Problem

_GATHERED_ELEMENTS = 2**22
# A matrix product may add its terms in sequence, and a million of them drift by 1% in fp32.
_STRETCH_PAIRS = 2048


class Reference(Backend):
    """Targets are distinct within an offset, so `index_add_` adds in a fixed order on a GPU too."""

    name = "reference"
    sites = SortedSites
    # Without tiles to skip, the fused dataflow multiplies every absent neighbour too.
    default_dataflow = "per_offset"

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        if which is Pass.WEIGHT_GRADIENT:
            return Kernel(functools.partial(_wgrad, problem.groups), "reference wgrad")
        conv = functools.partial(self._conv, problem.groups, which is Pass.INPUT_GRADIENT)
        return Kernel(conv, f"reference {self.dataflow}")

    def _conv(
        self,
        groups: int,
        transposed: bool,
        features: Tensor,
        weight: Tensor,
        table: Table,
        mirrored: bool,
        epilogue: Epilogue | None,
    ) -> Tensor:
        wide = accumulator_dtype(features.dtype)
        blocks = weight.to(wide).reshape(groups, -1, table.offsets, weight.shape[-1])
        blocks = blocks.permute(2, 0, 1, 3) if transposed else blocks.permute(2, 0, 3, 1)
        blocks = blocks.flip(0) if mirrored else blocks  # [offsets, groups, from, to]
        run = _fused if self.dataflow == "fused" else _per_offset
        with torch.autocast(features.device.type, enabled=False):
            sums = run(features.to(wide), blocks.contiguous(), table)
        return (epilogue.apply(sums) if epilogue else sums).to(features.dtype)

    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        sums = features.new_zeros(table.rows, features.shape[1], dtype=accumulator_dtype(features.dtype))
        for sources, targets in table.pairs:
            sums.index_add_(0, targets, features.index_select(0, sources).to(sums.dtype))
        return (sums if row_scale is None else sums.mul_(row_scale[:, None])).to(features.dtype)

    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        peaks = features.new_zeros(table.rows, features.shape[1])
        winners = torch.full_like(peaks, -1, dtype=torch.int16)
        for offset, (sources, targets) in enumerate(table.pairs):
            values, peak, winner = features[sources], peaks[targets], winners[targets]
            wins = (winner < 0) | (values > peak) | values.isnan()
            peaks[targets], winners[targets] = torch.where(wins, values, peak), winner.masked_fill_(wins, offset)
        return peaks, winners

    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        sums = gradient.new_zeros(table.rows, gradient.shape[1], dtype=accumulator_dtype(gradient.dtype))
        for offset, (sources, targets) in enumerate(table.pairs):
            matches = marks[sources] == (offset if own_marks is None else own_marks[targets])
            sums.index_add_(0, targets, torch.where(matches, gradient[sources], 0).to(sums.dtype))
        return sums.to(gradient.dtype)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """[rows, channels] as [groups, rows, channels / groups]."""
    return rows.unflatten(1, (groups, -1)).transpose(0, 1)


def _per_offset(features: Tensor, blocks: Tensor, table: Table) -> Tensor:
    _, groups, _, out_channels = blocks.shape
    sums = features.new_zeros(table.rows, groups * out_channels)
    for block, (sources, targets) in zip(blocks, table.pairs, strict=True):
        products = _by_group(features.index_select(0, sources), groups) @ block
        sums.index_add_(0, targets, products.transpose(0, 1).flatten(1))
    return sums


def _fused(features: Tensor, blocks: Tensor, table: Table) -> Tensor:
    offsets, groups, in_channels, out_channels = blocks.shape
    matrices = blocks.transpose(0, 1).flatten(1, 2)
    # An entry of -1 reads the row of zeros at the end.
    padded = _by_group(torch.nn.functional.pad(features, (0, 0, 0, 1)), groups)
    sums = features.new_empty(table.rows, groups * out_channels)
    step = max(_GATHERED_ELEMENTS // (offsets * groups * in_channels), 1)
    for part, entries in zip(sums.split(step), table.entries.T[: table.rows].split(step), strict=True):
        _by_group(part, groups).copy_(padded[:, entries].flatten(2) @ matrices)
    return sums


def _wgrad(groups: int, features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
    wide = accumulator_dtype(features.dtype)
    blocks = []
    with torch.autocast(features.device.type, enabled=False):
        for pair in table.pairs:
            in_rows, out_rows = pair[::-1] if swapped else pair
            inputs = _by_group(features.index_select(0, in_rows).to(wide), groups)
            outputs = _by_group(gradient.index_select(0, out_rows).to(wide), groups)
            whole = len(in_rows) // _STRETCH_PAIRS * _STRETCH_PAIRS
            block = outputs[:, whole:].mT @ inputs[:, whole:]
            if whole:
                left, right = (side[:, :whole].unflatten(1, (-1, _STRETCH_PAIRS)) for side in (outputs, inputs))
                block += (left.mT @ right).sum(1)
            blocks.append(block.flatten(0, 1))
        return torch.stack(blocks, 1).to(like.dtype).view(like.shape)
