"""A layer, its batch norm, a residual and an activation as one block."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from spconv_gs import ancestry, backends
from spconv_gs._torch import (
    buffers,
    children,
    dispatch_modes,
    global_module_hooks,
    is_intercepted,
    transformed,
    weight_and_bias,
)
from spconv_gs.autograd.conv import ConvCall
from spconv_gs.autograd.norm import Step, norm_step
from spconv_gs.backends.base import Activation, Norm, NormProblem, Running
from spconv_gs.compiling import is_compiling
from spconv_gs.functional.conv import prepare, prepare_pointwise
from spconv_gs.nn import conv, rowwise
from spconv_gs.nn.norm import BatchNorm
from spconv_gs.nn.sequential import applied
from spconv_gs.nn.upcoming import Upcoming
from spconv_gs.tensor import SparseTensor, on_grid, voxels_of

_ACTIVATIONS: dict[Any, Any] = {
    nn.ReLU: "relu",
    rowwise.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    rowwise.LeakyReLU: "leaky_relu",
    nn.GELU: "gelu",
    rowwise.GELU: "gelu",
    nn.SiLU: "silu",
    rowwise.SiLU: "silu",
}
# Whether each is an inverse.
_CONVOLUTIONS = {
    getattr(conv, f"{kind}{axes}d"): kind == "InverseConv"
    for kind in ("SubMConv", "Conv", "InverseConv", "ConvTranspose")
    for axes in range(1, 5)
}
_FORWARDS = {kind: kind.forward for kind in (*_ACTIVATIONS, *_CONVOLUTIONS, rowwise.Linear, BatchNorm, nn.BatchNorm1d)}


class FusedBlock(nn.Sequential):
    """`FusedBlock(layer, norm, activation)` computes `activation(norm(layer(x)) + residual)`.

    It is built as `torch.nn.Sequential` is, and has its state dict. The activation may be left out. Everything
    after the layer runs as one step, forward and backward, where the back end has kernels for it and the norm is a
    plain batch norm with no hooks and its own `forward`. A native convolution or `Linear` joins that step.
    Otherwise the children run one by one.
    """

    def __init__(self, *modules: Any) -> None:
        super().__init__(*modules)
        if len(self) not in (2, 3):
            raise ValueError(f"FusedBlock takes a layer, a norm and perhaps an activation, got {len(self)} modules")

    def forward(self, x: Any, residual: Any = None, onto: Any = None) -> Any:
        """`onto` goes to the layer."""
        layer, norm, *rest = children(self).values()
        activation, plain = rest[0] if rest else None, not (is_compiling() or transformed() or any(global_module_hooks))
        if plain and type(x) is SparseTensor:
            fused = _with_convolution(x, residual, onto, layer, norm, activation)
            if fused is not None:
                return fused
        y = layer(x) if onto is None else layer(x, onto=onto)
        features = y.features
        added = None if residual is None else _on_same_voxels(y, residual)
        if type(residual) is SparseTensor and residual._grid is not y._grid:
            y = on_grid(features, ancestry.shared(y._grid, residual._grid, same_order=False))
        step = plain and _step(features.shape, features, added, norm, activation, None)
        if step:
            return y._with_features(norm_step(features, None, None, *step))
        y = applied(norm, y)
        if plain and features.is_cpu and _ends_in_place(y.features, added, norm, activation):
            return y
        y = y if added is None else y._with_features(y.features + added)
        return y if activation is None else applied(activation, y)

    def _announce(self, upcoming: Upcoming) -> None:
        layer, norm, *rest = children(self).values()
        if (bn := _plain_norm(norm)) is None or not (operands := upcoming.operands_of(layer)):
            return
        backend, device, dtype = operands
        if type(layer) is rowwise.Linear:
            upcoming.convolution(layer, None, (layer.in_features, layer.out_features))
        elif type(layer) in _CONVOLUTIONS:
            layer._announce(upcoming)
        summed = layer in upcoming.summing and bn.momentum is not None
        if settings := _settings(bn, rest[0] if rest else None):
            problem = _problem(device, dtype, bn.num_features, *settings[0])
            if problem and (kernels := backend.plan_norm(problem)):
                for with_residual in (False, True)[: 1 + len(rest)]:
                    kernels.expect(with_residual, backward=False, summed=summed)


def _with_convolution(
    x: SparseTensor, residual: Any, onto: Any, layer: Any, norm: nn.Module, activation: nn.Module | None
) -> SparseTensor | None:
    """The whole block as one step, if its layer is a plain native convolution or `Linear`."""
    inverse = _CONVOLUTIONS.get(type(layer))
    if (inverse is None and type(layer) is not rowwise.Linear) or is_intercepted(layer, _FORWARDS):
        return None
    if onto is not None:
        if inverse is None or layer._kind == "submanifold":
            raise TypeError(f"a {type(layer).__name__} keeps its input's voxels, so it takes no onto")
        onto = voxels_of(onto)
    weight, bias = weight_and_bias(layer)
    if inverse is not None:
        features, call, grid = prepare(x._features, x._grid, weight, bias, layer._geometry, layer.groups, inverse, onto)
    elif x._features.shape[1] == layer.in_features and backends.choose(x.device, x.dtype).has_static_maps:
        weight, grid = weight[:, None], x._grid
        features, call = prepare_pointwise(x._features, grid, weight, bias)
    else:
        return None
    size, added = (grid.rows, weight.shape[0]), None
    if residual is not None:
        if type(residual) is not SparseTensor or residual._grid is not grid or residual._features.shape != size:
            return None
        added = residual._features
    step = _step(size, features, added, norm, activation, call)
    return step and on_grid(norm_step(features, weight, bias, *step), grid)


def _on_same_voxels(y: Any, residual: Any) -> Tensor:
    if not isinstance(residual, type(y)):
        raise TypeError(f"the residual must be a {type(y).__name__}, got {type(residual).__name__}")
    if residual.features.shape[1] != y.features.shape[1]:
        raise ValueError(f"the residual has {residual.features.shape[1]} channels and the layer {y.features.shape[1]}")
    return residual._native()._rows_on(y._native()._grid, "a residual")


def _ends_in_place(normed: Tensor, residual: Tensor | None, norm: nn.Module, activation: nn.Module | None) -> bool:
    """Adds the residual and applies a ReLU, if no one else has seen the norm's result. New tensors slow a CPU."""
    if _plain_norm(norm) is None or _ACTIVATIONS.get(type(activation)) != "relu":
        return False
    # Selective checkpointing keeps results through a dispatch mode.
    if is_intercepted(activation, _FORWARDS) or dispatch_modes():
        return False
    if residual is not None and residual.dtype is not normed.dtype:
        return False
    (normed if residual is None else normed.add_(residual)).relu_()
    return True


def _step(
    size: tuple[int, ...], like: Tensor, residual: Tensor | None, norm: Any, module: Any, call: ConvCall | None
) -> Any:
    """`NormStep`'s arguments after the first three, or None if the children must run one by one."""
    bn, (rows, channels), dtype = _plain_norm(norm), size, like.dtype
    if bn is None or rows < 2 or channels != bn.num_features:
        return None
    if residual is not None and residual.dtype is not dtype:
        return None
    if not (settings := _settings(bn, module)):
        return None
    key, weight, bias, running = settings
    kernels = _kernels(backends.requested(), like.device, dtype, channels, *key)
    return kernels and (weight, bias, residual, Step(kernels, float(bn.eps), running, call))


def _settings(bn: Any, module: Any) -> Any:
    """`_problem`'s arguments after the first three, and the norm's weight, bias and buffers. None if it cannot fuse."""
    name, slope = None, 0.0
    if module is not None:
        name = _ACTIVATIONS.get(type(module))
        if name is None or is_intercepted(module, _FORWARDS) or (name == "gelu" and module.approximate != "none"):
            return None
        slope = module.negative_slope if name == "leaky_relu" else slope
    (weight, bias), held, training = weight_and_bias(bn), buffers(bn), bn.training
    mean, variance, batches = held["running_mean"], held["running_var"], held["num_batches_tracked"]
    if training and not bn.track_running_stats:
        mean = variance = batches = None
    terms = [None if term is None else (term.dtype, term.device) for term in (weight, bias, mean, variance, batches)]
    running = None if mean is None else Running(mean, variance, batches, bn.momentum)
    return (name, slope, training, *terms), weight, bias, running


def _plain_norm(norm: Any) -> Any:
    bn = children(norm)["bn"] if type(norm) is BatchNorm and not is_intercepted(norm, _FORWARDS) else norm
    return bn if type(bn) is nn.BatchNorm1d and not is_intercepted(bn, _FORWARDS) else None


@functools.cache
def _kernels(request: str, device: torch.device, dtype: torch.dtype, *settings: Any) -> Norm | None:
    problem = _problem(device, dtype, *settings)
    return problem and backends.resolve(request, device, dtype).plan_norm(problem)


def _problem(
    device: torch.device,
    dtype: torch.dtype,
    channels: int,
    name: Any,
    slope: float,
    training: bool,
    *terms: tuple[torch.dtype, torch.device] | None,
) -> NormProblem | None:
    # Torch's own layer names the devices in its error, and copes with buffers that were set to None one by one.
    if any(term and term[1] != device for term in terms) or len({term is None for term in terms[2:]}) > 1:
        return None
    activation, dtypes = name and Activation(name, float(slope)), tuple(term and term[0] for term in terms)
    return NormProblem(device, channels, activation, dtype, dtypes, training or terms[2] is None)
