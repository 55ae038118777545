"""Bounding boxes, which turn coordinates into 64-bit keys and carry the limits on them."""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, Shape

MAX_CELLS = 2**62
MAX_COORDINATE = 2**61


class Box(NamedTuple):
    """Inclusive bounds on each column of coordinates, the sample first."""

    low: Shape
    high: Shape

    @classmethod
    def around(cls, coords: Tensor) -> "Box":
        if not len(coords):
            return cls((0,) * coords.shape[1], (-1,) * coords.shape[1])
        low, high = torch.stack([coords.amin(0), coords.amax(0)]).tolist()
        return cls(tuple(low), tuple(high))

    @property
    def extents(self) -> Shape:
        return tuple([high - low + 1 if high >= low else 0 for low, high in zip(self.low, self.high, strict=True)])

    @property
    def cells(self) -> int:
        return math.prod(self.extents)

    @property
    def pitches(self) -> Shape:
        """What one step along each column adds to a key."""
        extents = self.extents
        return tuple(math.prod(extents[column + 1 :]) for column in range(len(extents)))

    def dtype(self, preferred: torch.dtype) -> torch.dtype:
        """`preferred`, or int64 where the box outgrows int32."""
        return preferred if min(self.low) >= -(2**31) and max(self.high) < 2**31 else torch.int64

    def keys(self, coords: Tensor) -> Tensor:
        shifted = coords.long() - torch.tensor(self.low, device=coords.device)
        return (shifted * torch.tensor(self.pitches, device=coords.device)).sum(1)

    def coords(self, keys: Tensor) -> Tensor:
        columns = zip(self.low, self.pitches, self.extents, strict=True)
        return torch.stack([keys // pitch % extent + low for low, pitch, extent in columns], 1)

    def reached_by(self, geometry: Geometry, output_shape: Shape | None) -> "Box":
        """A box around every output site of a convolution over voxels in this one."""
        low, high = [self.low[0]], [self.high[0]]
        axes = zip(self.low[1:], self.high[1:], geometry.stride, geometry.padding, geometry.spans, strict=True)
        for axis, (first, last, stride, padding, span) in enumerate(axes):
            if geometry.kind == "transposed":
                first, last = first * stride - padding, last * stride - padding + span
            else:
                first, last = -((span - padding - first) // stride), (last + padding) // stride
            if output_shape is not None:
                first, last = max(first, 0), min(last, output_shape[axis] - 1)
            low.append(first)
            high.append(last)
        return Box(tuple(low), tuple(high))

    def check(self, shape: Shape | None = None, batch_size: int | None = None) -> "Box":
        """Raise unless the box has keys and lies within the declared bounds."""
        cells = self.cells
        if not cells:
            return self
        low, high = self.low[1:], self.high[1:]
        if self.low[0] < 0:
            raise ValueError(f"column 0 of coords is the sample and cannot be negative, got {self.low[0]}")
        if batch_size is not None and self.high[0] >= batch_size:
            raise ValueError(f"coords hold sample {self.high[0]}, outside batch_size {batch_size}")
        if shape is not None and (min(low) < 0 or any(map(operator.ge, high, shape))):
            raise ValueError(f"coordinates run from {low} to {high}, outside shape {shape}")
        if cells > MAX_CELLS:
            raise ValueError(
                f"the grid is too large for 64-bit keys: coordinates from {low} to {high} in "
                f"{self.extents[0]} sample(s) span {cells:.3g} cells, and the limit is 2^62 ({MAX_CELLS:.3g}). "
                "Use larger voxels, drop outliers, or shift the samples to a common origin"
            )
        return self.check_coordinates()

    def check_coordinates(self) -> "Box":
        if min(self.low) < -MAX_COORDINATE or max(self.high) > MAX_COORDINATE:
            raise ValueError(f"coordinates run from {self.low} to {self.high}; the limit is +-2^61")
        return self


def row_keys(rows: Tensor) -> Tensor:
    """Integers that compare as the rows do, however far apart those lie."""
    box = Box.around(rows)
    return box.keys(rows) if box.cells <= MAX_CELLS else rows.unique(dim=0, return_inverse=True)[1]
