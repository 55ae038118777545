"""Clouds that the runtime must refuse on any target, with the start of what it says."""

import pytest
import torch
from c_runtime import Failed
from exported_models import MOST, SHAPE, scan

from helpers import DEVICE, cloud


def _edited(row, values):
    coords = cloud(20, SHAPE)
    coords[row] = coords[0] if values is None else torch.tensor(values)
    return coords


# For the case "head", exported with `CAPACITIES`.
CAPACITIES = (MOST, 60)
OF_VOXELS = {
    "NO_VOXELS: level 0 has no voxels": lambda: cloud(0, SHAPE),
    "NO_VOXELS: level 1 has no voxels": lambda: _edited(0, (0, 1, 1, 1))[:1],
    "OVER_CAPACITY: level 0 has more voxels than its capacity of 250": lambda: cloud(MOST + 1, SHAPE),
    "OVER_CAPACITY: level 1 has more voxels than its capacity of 60": lambda: cloud(MOST, SHAPE),
    "DUPLICATES: two rows have the same coordinates": lambda: _edited(7, None),
    "BAD_COORDINATES: column 0 .* cannot be negative, got -1": lambda: _edited(3, (-1, 0, 0, 0)),
    "BAD_COORDINATES: .* sample 2, outside the batch size 2": lambda: _edited(3, (2, 0, 0, 0)),
    r"BAD_COORDINATES: .* to \(9, .* outside the shape \(9, 16, 12\)": lambda: _edited(3, (0, 9, 0, 0)),
    r"BAD_COORDINATES: .* from \(-2147483648, .* outside the shape": lambda: _edited(3, (0, -(2**31), 2**31 - 1, 0)),
}


def check_voxels(exported, context):
    for message, make in OF_VOXELS.items():
        coords = make()
        refused(context, message, torch.randn(len(coords), 4, device=DEVICE).to(exported.dtype), coords)
    exported.check(context, 25)


def check_points(exported, context):
    """For the case "points"."""
    for value in (torch.nan, torch.inf, -1e6):
        points = scan(30)
        points[11, 1] = value
        refused(context, "BAD_COORDINATES: a point is not finite, or so far", points)
    refused(context, "OVER_CAPACITY: level 0 has more points .* max_points", scan(301))
    refused(context, "OVER_CAPACITY: level 1 has more voxels .* 250", torch.rand(300, 4, device=DEVICE) * 100)
    exported.check(context, 40)


def refused(context, message, *inputs):
    for buffer in context.buffers.values():
        buffer.fill_(-7)
    with pytest.raises(Failed, match=f"^{message}"):
        context(*inputs)
    assert context.rows(0) == -1 and all((buffer == -7).all() for buffer in context.buffers.values())
