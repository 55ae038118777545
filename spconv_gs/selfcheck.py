"""A small convolution on one back end, against torch's dense one in float64."""

import torch

from kernel_maps.geometry import Geometry
from spconv_gs.functional.conv import conv
from spconv_gs.grid import Grid

# Wide enough for TF32, where the user allows it.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def relative_error(device: torch.device, dtype: torch.dtype) -> float:
    """The worst of the output, the input gradient and the weight gradient."""
    generator = torch.Generator().manual_seed(0)
    coords = (torch.rand(1, 6, 6, 6, generator=generator) < 0.4).nonzero()
    sizes = [(len(coords), 16), (24, 3, 3, 3, 16), (len(coords), 24)]
    operands = [torch.randn(size, generator=generator).to(dtype) for size in sizes]

    features, weight, upstream = (operand.double().requires_grad_() for operand in operands)
    dense = features.new_zeros(1, 6, 6, 6, 16).index_put(coords.unbind(1), features).movedim(-1, 1)
    out = torch.nn.functional.conv3d(dense, weight.movedim(-1, 1), padding=1).movedim(1, -1)[coords.unbind(1)]
    wanted = [out, *torch.autograd.grad(out, [features, weight], upstream)]

    features, weight, upstream = (operand.to(device).requires_grad_() for operand in operands)
    grid = Grid.from_coords(coords.to(device), None, None)
    out, _ = conv(features, grid, weight, None, Geometry.of("submanifold", 3, 3), 1)
    found = [out, *torch.autograd.grad(out, [features, weight], upstream)]
    errors = [(got.cpu() - want).norm() / want.norm() for got, want in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).detach().max())
