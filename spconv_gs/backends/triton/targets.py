"""Tile shapes, as fixed rules over the GPU, the dtype and the channels. The voxel count never enters."""

import torch

from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_shared.products import PARTS
from spconv_gs.backends.jit.launch import ceil_div, power_of_two
from spconv_gs.backends.triton.tile_model import Operands, programs_of, tile_for
from spconv_gs.backends.vendors import Tile, target_of


def conv_tile(problem: Problem) -> Tile:
    target, (in_channels, out_channels) = target_of(problem.device), problem.channels
    if target.modelled and not _whole_fp32(problem):
        # A split weight lies in parts of two bytes.
        size, parts = problem.input_dtype.itemsize, PARTS.get(problem.precision)
        operands = Operands(size, 2 * parts, 2) if parts else Operands(size, size)
        k = 64 if in_channels % 64 == 0 else _block(in_channels, 32)
        # The third parts of 128 rows would leave no register to spare.
        m = 64 if parts == 3 and out_channels > 48 else 128
        return tile_for(target.vendor, operands, m, *_columns(out_channels), k)
    if not _tuned(problem):
        return _vendor_tile(problem)
    if problem.precision == "tf32":
        return Tile(128, _block(out_channels, 128), _block(in_channels, 32), 4, 5)
    if problem.precision not in PARTS:
        k = 64 if in_channels % 64 == 0 else _block(in_channels, 32)
        return Tile(128, _block(out_channels, 128), k, 4, 5 if k == 64 else 7)
    # A split product holds two sets of sums and waits for each step, so several small programs share a processor.
    n, tail = _columns(out_channels)
    if problem.precision == "bf16x3" and (n, tail) == (64, 0) and in_channels % 64 == 0:
        return Tile(128, n, 64, 4, 5)
    return Tile(128 if n == 16 else 64, n, _block(in_channels, 32), 4, 5, tail)


def offset_tile(problem: Problem) -> Tile:
    tuned = problem.input_dtype != torch.float32 and _tuned(problem)
    return (conv_tile if tuned else _vendor_tile)(problem)._replace(stages=2)


def narrow_tile(problem: Problem) -> Tile:
    vendor, _, _, release = target_of(problem.device)
    k = _step(problem, 32 if problem.input_dtype == torch.float32 else vendor.narrow_step)
    # An older Triton needs more than the vendor's for 64 columns.
    registers = 255 if vendor.registers and release < (3, 3) and problem.out_channels > 32 else 0
    return Tile(64, _block(problem.out_channels, 64), k, vendor.warps, 1, registers=registers)


def channelwise_tile(channels: int) -> Tile:
    n = _block(channels, 64)
    return Tile(2048 // n, n, 1, 4, 1)


def norm_tile(device: torch.device, channels: int) -> tuple[Tile, int]:
    """The tile, and how many programs should share each block of channels."""
    n = next((n for n in (128, 64, 32) if channels % n == 0), _block(channels, 32))
    vendor, _, processors, _ = target_of(device)
    return Tile(2048 // n, n, 1, vendor.warps, 4), max(2 * processors // ceil_div(channels, n), 1)


def wgrad_tile(problem: Problem) -> tuple[Tile, int]:
    """The tile, and how many programs should share the pairs: as many as run at once."""
    target = target_of(problem.device)
    vendor, processors = target.vendor, target.processors
    if problem.depthwise:
        return Tile(1, _block(problem.groups, 64), 64, 4, 1), 8 * processors
    if target.modelled and not _whole_fp32(problem):
        size, split = problem.input_dtype.itemsize, problem.precision in PARTS
        operands, m = Operands(size, size, 1 + split), _block(problem.out_channels, 128)
        n, tail = _columns(problem.in_channels) if split else (_block(problem.in_channels, 128), 0)
        # Both operands are gathered, and the pairs are shared out, so a wider tile saves loads and idles no processor.
        # With masked channels, or before Triton 3.2, it spills where the narrower one does not.
        fits = problem.out_channels % 128 == problem.in_channels % 256 == 0 and target.release >= (3, 2)
        if size == 2 and fits and not vendor.multiplies_in_shared:
            n = 256
        tile = tile_for(vendor, operands, m, n, tail, 64)
        return tile, programs_of(vendor, operands, tile) * processors
    if not _tuned(problem):
        most = vendor.wgrad
        m, n = _fitted(problem, problem.out_channels, most.m), _fitted(problem, problem.in_channels, most.n)
        return most._replace(m=m, n=n, k=_step(problem, most.k)), 4 * processors
    if problem.precision in PARTS:
        return _split_wgrad_tile(problem, processors)
    m, n = _block(problem.out_channels, 128), _block(problem.in_channels, 128)
    if m == 128 and problem.in_channels % 256 == 0:
        return Tile(m, 256, 64, 8, 5), processors
    if m * n <= 32 * 32:
        return Tile(m, n, 64, 2, 5), 4 * processors
    return Tile(m, n, 64, 4, 5), 2 * processors


def _tuned(problem: Problem) -> bool:
    return not _whole_fp32(problem) and target_of(problem.device).hopper


def _whole_fp32(problem: Problem) -> bool:
    return problem.input_dtype == torch.float32 and problem.precision == "ieee"


def _vendor_tile(problem: Problem) -> Tile:
    most = target_of(problem.device).vendor.conv
    k = _fitted(problem, problem.in_channels, _step(problem, most.k))
    return most._replace(n=_fitted(problem, problem.out_channels, most.n), k=k)


def _split_wgrad_tile(problem: Problem, processors: int) -> tuple[Tile, int]:
    m, (n, tail) = _block(problem.out_channels, 128), _columns(problem.in_channels)
    if m * (n + tail) <= 32 * 32:
        return Tile(m, n, 32, 1, 5, tail), 8 * processors
    if m * (n + tail) <= 64 * 32:
        return Tile(m, n, 32, 4 if m >= 64 else 2, 5, tail), 4 * processors
    if m * (n + tail) <= 64 * 64:
        return Tile(m, n, 64 if m >= 64 else 32, 4, 5, tail), 2 * processors
    if m * (n + tail) <= 128 * 64:
        return Tile(m, n, 32, 4, 5, tail), 2 * processors
    return Tile(m, n, 64, 8, 5, tail), processors


def _columns(channels: int) -> tuple[int, int]:
    """A block and a tail of up to 128 columns together, the fewest that cover the channels in the fewest programs."""
    each = ceil_div(channels, ceil_div(channels, 128))
    return next(
        pair for pair in ((16, 0), (32, 0), (32, 16), (64, 0), (64, 16), (64, 32), (128, 0)) if sum(pair) >= each
    )


def _step(problem: Problem, most: int) -> int:
    vendor = target_of(problem.device).vendor
    if problem.input_dtype != torch.float32 or problem.precision == "tf32":
        return most
    return min(most, vendor.split_step if problem.precision == "bf16x3" else vendor.fp32_step)


def _fitted(problem: Problem, channels: int, most: int) -> int:
    return min(channels & -channels, most) if target_of(problem.device).vendor.whole_tiles else _block(channels, most)


def _block(channels: int, most: int) -> int:
    return min(max(power_of_two(channels), 16), most)
