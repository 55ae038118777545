"""Grouping and summing rows in a fixed order."""

import torch
from torch import Tensor


def group_by_first_appearance(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each distinct key first appears, ascending, and each key's place in that list."""
    ordered, source = keys.sort(stable=True)
    starts = torch.ones_like(ordered, dtype=torch.bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    first = source[starts]
    is_first = torch.zeros_like(starts).index_fill_(0, first, True)
    place = (is_first.cumsum(0) - 1)[first]
    return is_first.nonzero()[:, 0], torch.empty_like(source).scatter_(0, source, place[starts.cumsum(0) - 1])


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def sum_rows(values: Tensor, targets: Tensor, rows: int) -> Tensor:
    """Add each row of `values` into row `targets[i]`, repeatably and in at least fp32."""
    values = values.to(accumulator_dtype(values.dtype))
    total = values.new_zeros(rows, *values.shape[1:])
    # Each of these is ordered on its own kind of device, and uses atomics on the other.
    if values.device.type == "cpu":
        return total.index_add_(0, targets, values)
    return total.index_put_((targets,), values, accumulate=True)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, with a gradient that is summed repeatably, for the reason above."""
    return values.index_select(0, rows) if values.device.type == "cpu" else values[rows]
