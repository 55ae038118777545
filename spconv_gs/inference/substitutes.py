"""Faster calls with equal results, for what models do to their coordinates between layers."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from kernel_maps.box import row_keys
from spconv_gs.inference.calls import Call
from spconv_gs.inference.steps import Step


def substituted(step: Step) -> Step:
    """A new step, if it changes, as `export` reads the recorded ones."""
    if not isinstance(step, Call) or step.reason is None:
        return step
    if step.function in (Tensor.__getitem__, Tensor.__setitem__):
        tensor, index, *rest = step.args
        as_tensor = functools.partial(_as_tensor, device=tensor.device)
        index = tuple(map(as_tensor, index)) if type(index) is tuple else as_tensor(index)
        return dataclasses.replace(step, args=(tensor, index, *rest))
    if step.function in (torch.unique, Tensor.unique) and step.kwargs.get("dim") in (0, -2):
        (rows,) = step.args
        if len(rows.shape) == 2 and rows.dtype in (torch.int32, torch.int64) and rows.device.type == "cpu":
            return dataclasses.replace(step, function=unique)
    return step


def _as_tensor(index: Any, device: torch.device) -> Any:
    """Torch would copy a list to the device in every call, and wait for it."""
    if type(index) is not list or set(map(type, index)) != {int}:
        return index
    with torch.inference_mode(False):
        return torch.tensor(index, device=device)


def unique(rows: Tensor, **options: Any) -> Any:
    """Sorts one key for each row. Torch compares whole rows, which is as fast only on a GPU."""
    if not rows.numel():
        return torch.unique(rows, **options)
    with_inverse, with_counts = options.get("return_inverse"), options.get("return_counts")
    keys, inverse, *counts = torch.unique(row_keys(rows), return_inverse=True, return_counts=bool(with_counts))
    distinct = rows.new_empty(keys.shape[0], rows.shape[1]).index_copy_(0, inverse, rows)
    others = [inverse, *counts] if with_inverse else counts
    return (distinct, *others) if others else distinct
