"""Tile shapes, as fixed rules over the GPU, the dtype and the channels. The voxel count never enters."""

import functools
from typing import NamedTuple

import torch

from spconv_gs.backends.triton.launch import power_of_two


class Target(NamedTuple):
    tuned: bool
    processors: int


class Problem(NamedTuple):
    """Each of `groups` takes `depth` channels to `width`."""

    target: Target
    dtype: torch.dtype
    precision: str
    depth: int
    width: int
    groups: int


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(False, 16)
    properties = torch.cuda.get_device_properties(device)
    return Target(torch.version.hip is None and properties.major == 9, properties.multi_processor_count)


def _block(channels: int, most: int) -> int:
    return min(max(power_of_two(channels), 16), most)


def conv_tile(problem: Problem) -> Tile:
    if problem.dtype == torch.float32 or not problem.target.tuned:
        return Tile(64, _block(problem.width, 64), _block(problem.depth, 32), 4, 3)
    n, k = _block(problem.width, 128), 64 if problem.depth % 64 == 0 else _block(problem.depth, 32)
    return Tile(128 if n <= 64 else 64, n, k, 4, 7)


def narrow_tile(problem: Problem) -> Tile:
    return Tile(64, _block(problem.width, 64), 32 if problem.dtype == torch.float32 else 64, 4, 2)


def wgrad_tile(problem: Problem) -> tuple[Tile, int]:
    """The tile, and how many programs should share the pairs."""
    if problem.dtype == torch.float32 or not problem.target.tuned:
        return Tile(_block(problem.width, 64), _block(problem.depth, 64), 32, 4, 3), 4 * problem.target.processors
    return Tile(_block(problem.width, 128), _block(problem.depth, 128), 64, 4, 5), 2 * problem.target.processors
