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


def for_long_sums(values: Tensor) -> Tensor:
    """Floats as float64, and on the host if their device may lack that. In fp32, a million terms drift by 1%."""
    if not values.is_floating_point():
        return values
    return (values if values.device.type == "cuda" else values.cpu()).double()


def sum_rows(values: Tensor, targets: Tensor, rows: int) -> Tensor:
    """Add each row of `values` into row `targets[i]`, repeatably. The result is in at least fp32."""
    terms = for_long_sums(values)
    total, targets = terms.new_zeros(rows, *terms.shape[1:]), targets.to(terms.device)
    # Each of these is ordered on its own kind of device, and uses atomics on the other.
    if terms.device.type == "cpu":
        total.index_add_(0, targets, terms)
    else:
        total.index_put_((targets,), terms, accumulate=True)
    return total.to(values.device, accumulator_dtype(values.dtype))


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, with a gradient that is summed as `sum_rows` does."""
    terms = for_long_sums(values) if values.requires_grad and torch.is_grad_enabled() else values
    rows = rows.to(terms.device)
    return (terms.index_select(0, rows) if terms.device.type == "cpu" else terms[rows]).to(values)
