"""A kernel map in spconv's layouts, for programs that read one. No layer does."""

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.kernel_map import KernelMap
from kernel_maps.map_tables import MapTables
from spconv_gs import backends
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops.cache import decode, encode, map_between
from spconv_gs.custom_ops.library import operator
from spconv_gs.functional.maps import traced_map
from spconv_gs.grid import Grid


def output_grid(grid: Grid, geometry: Geometry) -> Grid:
    if is_compiling():
        return traced_map(grid, geometry, torch.float32, False, None)[2]
    return grid.convolved(geometry, backends.choose(grid.device, torch.float32))[1]


def listed_pairs(grid: Grid, geometry: Geometry) -> Tensor:
    """int32 [2, offsets, input rows]: each offset's input rows and output rows, followed by -1."""
    if is_compiling():
        return spconv_pairs(*traced_map(grid, geometry, torch.float32, False, None)[:2], encode(geometry))
    return _padded(grid.convolved(geometry, backends.choose(grid.device, torch.float32))[0])


def pair_counts(pairs: Tensor, first_half: bool = False) -> Tensor:
    """Of a submanifold layer's offsets, spconv 2 counts only those before the centre."""
    counts = (pairs[0] >= 0).sum(1, dtype=torch.int32)
    half = len(counts) // 2
    return torch.nn.functional.pad(counts[:half], (0, len(counts) - half)) if first_half else counts


def pair_table(sources: Tensor, targets: Tensor, rows: int) -> Tensor:
    """[offsets, rows]: the source of each target, or -1. Of duplicates, the last."""
    table = sources.new_full((sources.shape[0], rows + 1), -1)
    return table.scatter_reduce(1, targets.long() + 1, sources, "amax")[:, 1:].contiguous()


def window_of_version_1(geometry: Geometry) -> Geometry | None:
    """1.x pads a submanifold layer by half its size, whatever its dilation. None if that centres it all the same."""
    padding = tuple(size // 2 for size in geometry.size)
    if geometry.kind != "submanifold" or padding == geometry.padding:
        return None
    return Geometry.of("regular", len(padding), geometry.size, 1, padding, geometry.dilation)


def refuse_off_centre(geometry: Geometry) -> None:
    if window_of_version_1(geometry) is not None:
        raise ValueError(f"spconv 1.x's pairs are not offered for a dilated or even submanifold kernel: {geometry}")


def _padded(tables: MapTables) -> Tensor:
    kernel_map, rows = KernelMap(tables), tables.inputs.rows
    pairs = tables.inputs.coords.new_full((2, kernel_map.num_offsets, rows), -1, dtype=torch.int32)
    for offset in range(kernel_map.num_offsets):
        found = torch.stack(kernel_map.pairs(offset))
        pairs[:, offset, : found.shape[1]] = found
    return pairs


@operator
def spconv_pairs(inputs: Tensor, outputs: Tensor, geometry: list[int]) -> Tensor:
    return _padded(map_between(inputs, outputs, geometry, torch.float32))


@spconv_pairs.register_fake
def _(inputs: Tensor, outputs: Tensor, geometry: list[int]) -> Tensor:
    return inputs.new_empty(2, decode(tuple(geometry)).offsets, inputs.shape[0], dtype=torch.int32)
