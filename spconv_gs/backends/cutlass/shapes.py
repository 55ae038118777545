"""The tiles of Hopper's kernels, as fixed rules over the channels."""

from typing import NamedTuple

import torch

from spconv_gs.backends.base import Problem

# Channels, or pairs, in one step of a kernel in half precision.
STEP = 64


class Shape(NamedTuple):
    rows: int
    columns: int
    # Warps that gather rows. With four, a thread has too few registers for wgmma's widest form.
    gatherers: int = 4

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}"


_SQUARE = Shape(128, 128)
CONV = (Shape(256, 64), Shape(256, 96), _SQUARE, Shape(128, 192), Shape(128, 256, 2))
# Split fp32 holds its sums twice.
SPLIT_CONV = (Shape(128, 96), _SQUARE)
WGRAD = tuple(Shape(128, columns) for columns in (96, 128, 192, 256))
# The fewest steps that are worth a share of their own, and how many steps an epilogue costs.
LEAST_STEPS, FINISH_STEPS = 8, 5


def conv_shapes(problem: Problem) -> tuple[Shape, Shape]:
    """For a level with a tile for most of the GPU's processors, and for one with fewer.

    There most tiles are split among processors, and a narrower one has fewer sums to hand over.
    """
    shape = _fitting(SPLIT_CONV if problem.input_dtype is torch.float32 else CONV, problem.out_channels)
    return shape, _SQUARE if shape.columns % _SQUARE.columns == 0 else shape


def wgrad_shape(problem: Problem) -> Shape:
    return _fitting(WGRAD, problem.in_channels)


def _fitting(shapes: tuple[Shape, ...], channels: int) -> Shape:
    """The narrowest of those that cover the channels in the fewest blocks."""
    return min(shapes, key=lambda shape: (-(-channels // shape.columns), shape.columns))
