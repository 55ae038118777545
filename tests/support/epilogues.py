"""Every term of an epilogue, after a convolution and alone."""

import torch

from helpers import DEVICE, TOLERANCE, assert_close
from kernel_maps.geometry import Geometry
from spconv_gs import backends, planning
from spconv_gs.backends.base import Activation, Epilogue
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites


def with_epilogue(coords, channels, dtype):
    """From a kernel that also scales, shifts, adds a residual and activates, and from the same in two steps."""
    sites = HashedSites.index(coords, None, None)
    table = sites.search(sites, Geometry.of("submanifold", coords.shape[1] - 1, 3), True)
    shapes = [(len(coords), channels[0]), (channels[1], table.offsets, channels[0]), (len(coords), channels[1])]
    x, weight, residual = (torch.randn(shape).to(DEVICE, dtype) for shape in shapes)
    epilogue = Epilogue(*torch.randn(2, channels[1]).to(DEVICE), residual, Activation("relu"))
    got, plain = (planning.plan_for(x, weight).conv(x, weight, table, False, each) for each in (epilogue, None))
    return got, epilogue.apply(plain.float())


def check_epilogue(coords, channels, dtype):
    assert_close(*with_epilogue(coords, channels, dtype), 2 * TOLERANCE[dtype])


def check_elementwise(rows, channels, dtype, activation):
    """On operands that are not contiguous."""
    x, residual = torch.randn(rows, channels, 2).to(DEVICE, dtype).unbind(2)
    epilogue = Epilogue(*torch.randn(channels, 2).to(DEVICE).T, residual, activation)
    want = epilogue.apply(x.to(torch.float64)).to(dtype)
    torch.testing.assert_close(backends.choose(DEVICE, dtype).plan_elementwise(dtype)(x, epilogue), want)
