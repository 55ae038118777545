"""The operations behind the layers, on SparseTensors."""

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from spconv_gs import backends, ops
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
) -> SparseTensor:
    """Convolve with `weight` [out, *kernel, in / groups]; `inverse` undoes the convolution that made `x`."""
    check_sparse(x, "a sparse convolution")
    grid = x._grid
    if grid.ndim != len(geometry.size):
        raise ValueError(
            f"a {len(geometry.size)}-d convolution needs coords of {len(geometry.size) + 1} columns, "
            f"the sample first, got {grid.ndim + 1}"
        )
    features = _operand(x._features, weight, bias, geometry, groups)
    backend = backends.choose(grid.device, features.dtype)
    if inverse:
        grid, tables = grid.inverted(geometry)
    else:
        tables, grid = grid.convolved(geometry, backend)
    return on_grid(ops.convolve(features, weight, bias, ops.Route(backend, tables, inverse, groups)), grid)


def _operand(features: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int) -> Tensor:
    """The features in the dtype of the computation, once they are known to suit the parameters."""
    size, device, dtype = weight.shape, features.device, features.dtype
    if size[1:-1] != geometry.size or size[0] % groups:
        raise ValueError(
            f"weight must be [out, *kernel, in / groups] with kernel {geometry.size} and {groups} group(s), "
            f"got shape {tuple(size)}"
        )
    if features.shape[1] != size[-1] * groups:
        raise ValueError(f"the layer takes {size[-1] * groups} channels but the features have {features.shape[1]}")
    if bias is not None and bias.shape != size[:1]:
        raise ValueError(f"bias must have shape ({size[0]},), got {tuple(bias.shape)}")
    if not dtype.is_floating_point:
        raise TypeError(f"features must have a floating-point dtype, got {dtype}")
    autocast = torch.is_autocast_enabled(device.type) and dtype in _AUTOCAST_DTYPES
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        if parameter.device != device:
            raise ValueError(f"features are on device {device} but the {name} is on {parameter.device}")
        if parameter.dtype != dtype and not (autocast and parameter.dtype in _AUTOCAST_DTYPES):
            raise TypeError(
                f"features have dtype {dtype} but the {name} has {parameter.dtype}: convert one, or use autocast"
            )
    return features.to(torch.get_autocast_dtype(device.type)) if autocast else features
