"""`export`: a model as one file, which the library in csrc/runtime runs without Python."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernel_maps.geometry import per_axis
from kernel_maps.sites import MAX_ROWS
from spconv_gs import backends
from spconv_gs.exporting import cpu, gpu
from spconv_gs.exporting.interface import network_of
from spconv_gs.exporting.tracing import Traced
from spconv_gs.exporting.voxelizer import Voxelizer
from spconv_gs.io.atomic import check_replaceable

__all__ = ["Voxelizer", "export"]


def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    max_voxels: int | Sequence[int],
    target: str | torch.device | None = None,
    outputs: Callable[[Any], Any] | None = None,
    voxelizer: Voxelizer | None = None,
) -> None:
    """Write `model`, as it is in eval mode, to a file for the C runtime.

    `example` is its argument, or a tuple of them. `max_voxels` is the most voxels of a cloud, or of each level.
    `target` is "cpu", "cuda" for the GPU at hand, or an architecture such as "sm_87", and by default where the example
    lies. `outputs` takes the model's result and returns what the runtime is to give. With a `voxelizer` the runtime
    takes points. What the runtime could not run raises a ValueError that names the place and the cause.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(voxelizer, Voxelizer | None):
        raise TypeError(f"voxelizer must be a spconv_gs.Voxelizer, got {type(voxelizer).__name__}")
    check_replaceable(path := Path(path))
    count = len(max_voxels) if isinstance(max_voxels, Sequence) else 1
    capacities = per_axis("max_voxels", max_voxels, count or 1, 1, MAX_ROWS)
    chosen = None if target is None else gpu.target_named(str(target))
    # The example only shows the steps, so it runs on whatever serves its device.
    with torch.no_grad(), backends.use_backend("auto"):
        traced = Traced(model, example if type(example) is tuple else (example,), outputs)
        network = network_of(traced, capacities if isinstance(max_voxels, Sequence) else capacities[0], voxelizer)
    if target is None:
        chosen = gpu.target_named(str(traced.device))
    if chosen is None:
        cpu.file_of(network).write(path)
    else:
        gpu.write(network, chosen, path)
