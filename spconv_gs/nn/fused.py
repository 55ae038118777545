"""A layer, its batch norm, a residual and an activation as one block."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from spconv_gs import backends
from spconv_gs.backends.base import Activation, Norm, Running
from spconv_gs.nn import rowwise
from spconv_gs.nn.norm import BatchNorm
from spconv_gs.ops.norm import NormStep, Step

_ACTIVATIONS: dict[type, Any] = {
    nn.ReLU: "relu",
    rowwise.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    rowwise.LeakyReLU: "leaky_relu",
    nn.GELU: "gelu",
    rowwise.GELU: "gelu",
    nn.SiLU: "silu",
    rowwise.SiLU: "silu",
}


class FusedBlock(nn.Sequential):
    """`FusedBlock(layer, norm, activation)` computes `activation(norm(layer(x)) + residual)`.

    It is built as `torch.nn.Sequential` is, and has its state dict. The activation may be left out. Everything
    after the layer runs as one step, forward and backward, where the back end has kernels for it and the norm is a
    plain batch norm with no hooks. Otherwise the children run one by one.
    """

    def __init__(self, *modules: Any) -> None:
        super().__init__(*modules)
        if len(self) not in (2, 3):
            raise ValueError(f"FusedBlock takes a layer, a norm and perhaps an activation, got {len(self)} modules")

    def forward(self, x: Any, residual: Any = None) -> Any:
        layer, norm, *rest = self
        y, activation = layer(x), rest[0] if rest else None
        added = None if residual is None else _on_same_voxels(y, residual)
        fused = None if is_compiling() else _fused(y.features, added, norm, activation)
        if fused is not None:
            return y._with_features(fused)
        y = _apply(norm, y)
        y = y if added is None else y._with_features(y.features + added)
        return y if activation is None else _apply(activation, y)


def _on_same_voxels(y: Any, residual: Any) -> Tensor:
    if not isinstance(residual, type(y)):
        raise TypeError(f"the residual must be a {type(y).__name__}, got {type(residual).__name__}")
    if residual.features.shape[1] != y.features.shape[1]:
        raise ValueError(f"the residual has {residual.features.shape[1]} channels and the layer {y.features.shape[1]}")
    return residual._native()._rows_on(y._native()._grid, "a residual")


def _apply(module: nn.Module, y: Any) -> Any:
    if type(module).__module__.startswith("spconv_gs."):
        return module(y)
    return y._with_features(module(y.features))


def _fused(x: Tensor, residual: Tensor | None, norm: nn.Module, module: nn.Module | None) -> Tensor | None:
    bn: Any = norm.bn if type(norm) is BatchNorm else norm
    rows, channels = x.shape
    if type(bn) is not nn.BatchNorm1d or _hooked(norm) or _hooked(bn) or rows < 2 or channels != bn.num_features:
        return None
    activation = None
    if module is not None:
        name = _ACTIVATIONS.get(type(module))
        if name is None or _hooked(module) or (name == "gelu" and module.approximate != "none"):
            return None
        activation = Activation(name, float(module.negative_slope) if name == "leaky_relu" else 0.0)  # type: ignore[arg-type]
    kernels = _kernels(backends.requested(), x.device, x.dtype, channels, activation)
    weight, bias, mean, device = bn.weight, bn.bias, bn.running_mean, x.device
    if kernels is None or (residual is not None and residual.dtype != x.dtype):
        return None
    if any(term is not None and term.device != device for term in (weight, mean)):
        return None  # Torch's own layer names the devices in its error.
    running = None
    if mean is not None and (bn.track_running_stats or not bn.training):
        buffers: Any = (mean, bn.running_var, bn.num_batches_tracked)
        running = Running._make((*buffers, bn.momentum))
    step = Step(kernels, activation, float(bn.eps), bn.training or mean is None, running)
    return NormStep.apply(x, weight, bias, residual, step)


def _hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


@functools.cache
def _kernels(
    request: str, device: torch.device, dtype: torch.dtype, channels: int, activation: Activation | None
) -> Norm | None:
    return backends.resolve(request, device, dtype).plan_norm(device, channels, activation)
