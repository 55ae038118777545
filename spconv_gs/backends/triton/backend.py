"""The Triton back end."""

import torch
import triton
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Backend, Epilogue
from spconv_gs.backends.triton import conv
from spconv_gs.backends.triton.hashed_sites import HashedSites
from spconv_gs.backends.triton.launch import INTERPRETED, aligned, ceil_div
from spconv_gs.backends.triton.targets import Problem, target_of
from spconv_gs.backends.triton.wgrad import wgrad

MAX_WEIGHTS = 2**31 - 1


class Triton(Backend):
    name = "triton"
    sites = HashedSites
    default_dataflow = "fused"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"it computes in float16, bfloat16 or float32, not {dtype}"
        if device.type == "cpu":
            return None if INTERPRETED else "it needs a GPU (on a CPU, TRITON_INTERPRET=1 runs it slowly, for tests)"
        if device.type != "cuda":
            return f"it has no kernels for {device.type} devices"
        if torch.version.hip is None and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"it needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:  # Triton builds its driver with the C compiler, which can fail in any way.
            return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
        return None

    def conv(
        self,
        features: Tensor,
        weight: Tensor,
        table: Table,
        mirrored: bool,
        transposed: bool,
        groups: int,
        epilogue: Epilogue | None,
    ) -> Tensor:
        size = weight.shape
        outer, inner = size[0] // groups, size[-1]
        depth, width = (outer, inner) if transposed else (inner, outer)
        if not table.rows:
            return features.new_empty((0, groups * width))
        problem = _problem(features, depth, width, groups, table.offsets)
        run = conv.fused if self.dataflow == "fused" else conv.per_offset
        if problem.depth == depth and problem.width == width:
            return run(aligned(features), aligned(weight), table, mirrored, transposed, problem, epilogue)
        blocks = weight.reshape(groups, outer, table.offsets, inner)
        weight = torch.nn.functional.pad(blocks, (0, _padded(inner) - inner, 0, 0, 0, _padded(outer) - outer))
        if epilogue is not None:
            scale, bias, residual = (None if term is None else _pad(term, groups) for term in epilogue[:3])
            epilogue = Epilogue(scale, bias, residual, epilogue.relu)
        out = run(_pad(features, groups), aligned(weight), table, mirrored, transposed, problem, epilogue)
        if problem.width == width:
            return out
        return _unpadded(out.unflatten(1, (groups, -1))[..., :width], (table.rows, groups * width))

    def wgrad(
        self, features: Tensor, gradient: Tensor, table: Table, swapped: bool, groups: int, dtype: torch.dtype
    ) -> Tensor:
        depth, width = features.shape[1] // groups, gradient.shape[1] // groups
        size = (groups * width, table.offsets, depth)
        if not table.rows:
            return features.new_zeros(size, dtype=dtype)
        problem = _problem(features, depth, width, groups, table.offsets)
        out = wgrad(_pad(features, groups), _pad(gradient, groups), table, swapped, problem, dtype)
        return out if out.shape == size else _unpadded(out.unflatten(0, (groups, -1))[:, :width, :, :depth], size)


def _problem(features: Tensor, depth: int, width: int, groups: int, offsets: int) -> Problem:
    dtype, depth, width = features.dtype, _padded(depth), _padded(width)
    if (weights := groups * depth * width * offsets) > MAX_WEIGHTS:
        raise ValueError(f"the triton back end takes up to {MAX_WEIGHTS} weights in a layer, got {weights}")
    precision = "tf32" if dtype == torch.float32 and _allows_tf32() else "ieee"
    return Problem(target_of(features.device), dtype, precision, depth, width, groups)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Once the newer setting has been used, torch refuses to answer through the older one.
    setting = getattr(matmul, "fp32_precision", None)
    return torch.version.hip is None and (matmul.allow_tf32 if setting is None else setting == "tf32")


def _padded(channels: int) -> int:
    """Rows are copied asynchronously only in aligned pieces of 8 or 16 bytes."""
    return 4 if channels <= 4 else ceil_div(channels, 8) * 8


def _pad(tensor: Tensor, groups: int) -> Tensor:
    """Each group's channels filled up with zeros."""
    channels = tensor.shape[-1] // groups
    if extra := _padded(channels) - channels:
        tensor = torch.nn.functional.pad(tensor.unflatten(-1, (groups, channels)), (0, extra)).flatten(-2)
    return aligned(tensor)


def _unpadded(part: Tensor, size: tuple[int, ...]) -> Tensor:
    """A copy that is no view: autograd forbids editing a view in place once a custom function returns it."""
    out = part.new_empty(size)
    out.view(part.shape).copy_(part)
    return out
