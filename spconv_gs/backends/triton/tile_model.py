"""Tiles for NVIDIA's GPUs from Ampere on, other than Hopper, from what one of their processors holds.

A tile is as large as its sums allow, since a larger one loads fewer bytes for each product. Shared memory then decides
how long a step is and how many are copied ahead: enough warps must still fit to hide each other's waits.
"""

from typing import NamedTuple

from spconv_gs.backends.vendors import SHARED_FOR_DRIVER, Tile, Vendor

_REGISTERS = 65536
# Of a thread's registers, the most for sums. Operands take about half as many as the sums, and addresses the others.
_SUMS, _OTHERS, _LEAST_REGISTERS = 128, 64, 96
_LEAST_WARPS, _MOST_PROGRAMS = 8, 16
_STEP_BYTES = 128


class Operands(NamedTuple):
    # The bytes of an element in shared memory, along a tile's rows and along its columns.
    row_bytes: int
    column_bytes: int
    # A product of split values holds a step's sums beside the totals.
    sets_of_sums: int = 1


def tile_for(vendor: Vendor, operands: Operands, m: int, n: int, tail: int, most_k: int) -> Tile:
    """Of at most `m` rows, and of steps up to `most_k`."""
    if (m, n, operands) == (64, 64, Operands(2, 2)) and not vendor.multiplies_in_shared:
        # Two warps read each operand from shared memory half as often as four.
        return Tile(m, n, most_k, 2, 5, registers=255)
    warps = 8 if n > 128 else 4 if m * (n + tail) > 32 * 32 else 2
    if m * (n + tail) * operands.sets_of_sums > warps * 32 * _SUMS:
        m //= 2
    k = min(most_k, _STEP_BYTES // operands.row_bytes)
    pipelines = [(k, 2), (k // 2, 3), (k // 2, 2)] if k * operands.row_bytes == _STEP_BYTES else [(k, 3), (k, 2)]
    # Blackwell gives a thread a whole row of sums, and so each column's scale and bias.
    pieces = min(n // 16, 4) if vendor.multiplies_in_shared else 1 + (n > 32)
    tiles = [Tile(m, n, step, warps, 2 * buffers + 1, tail, pieces=pieces) for step, buffers in pipelines]
    tile = next((tile for tile in tiles if programs_of(vendor, operands, tile) * warps >= _LEAST_WARPS), tiles[-1])
    # Told nothing, ptxas would spill a few registers to fit one more program.
    return tile._replace(registers=min(_REGISTERS // (programs_of(vendor, operands, tile) * 32 * warps) & -8, 255))


def programs_of(vendor: Vendor, operands: Operands, tile: Tile) -> int:
    """How many a processor runs at once."""
    threads = 32 * tile.warps
    registers = max(tile.m * tile.columns * operands.sets_of_sums // threads * 3 // 2 + _OTHERS, _LEAST_REGISTERS)
    by_memory = vendor.shared // (shared_of(vendor, operands, tile) + SHARED_FOR_DRIVER)
    return min(by_memory, _REGISTERS // (threads * registers), _MOST_PROGRAMS)


def shared_of(vendor: Vendor, operands: Operands, tile: Tile) -> int:
    """The bytes of a program's buffers: the operands, and the rows' indices."""
    buffers = tile.stages // 2 + vendor.multiplies_in_shared
    return buffers * (tile.k * (tile.m * operands.row_bytes + tile.columns * operands.column_bytes) + 4 * tile.m)
