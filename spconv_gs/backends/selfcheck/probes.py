"""A tiny problem for each family of kernels. Each returns the same tensors on every back end that is right."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.sites import owned_coords
from kernel_maps.sorted_sites import SortedSites
from kernel_maps.table import Table
from spconv_gs.backends.base import Activation, Backend, Epilogue, Gemm, NormProblem, Plan, Precision, Problem, Running

_CUBE = Geometry.of("submanifold", 3, 3)
_RELU = Activation("relu")
_EPS, _MOMENTUM = 1e-5, 0.1


class Probe(NamedTuple):
    backend: Backend
    device: torch.device
    dtype: torch.dtype
    precision: Precision = "ieee"

    def random(self, *size: int, seed: int) -> Tensor:
        values = torch.randn(size, generator=torch.Generator().manual_seed(seed))
        return values.to(self.dtype).to(self.device)

    def table(self, window: Geometry = _CUBE) -> Table:
        """Made on the CPU, so that it is right whatever the device's search does."""
        sites = SortedSites.index(_coords(), None, None)
        return Table(sites.search(sites, window, True).entries.to(self.device), sites.rows, window.size)


def _coords() -> Tensor:
    """More voxels than one tile holds, and no whole number of tiles."""
    return owned_coords((torch.rand(2, 6, 6, 6, generator=torch.Generator().manual_seed(0)) < 0.35).nonzero().int())


def _maps(probe: Probe) -> list[Tensor]:
    sites, halving = probe.backend.sites.index(_coords().to(probe.device), None, None), Geometry.of("regular", 3, 2, 2)
    coarse = sites.generate(halving, None)
    tables = sites.search(sites, _CUBE, True), sites.search(coarse, halving, True), coarse.search(sites, halving, False)
    return [coarse.coords, *(table.entries for table in tables)]


def _layer(probe: Probe, groups: int, in_channels: int, out_channels: int, window: Geometry = _CUBE) -> list[Tensor]:
    table = probe.table(window)
    sizes = (table.offsets, groups, in_channels, out_channels)
    plan = Plan(probe.backend, Problem.uniform(probe.device, probe.dtype, *sizes, probe.precision))
    x, gradient = (
        probe.random(table.rows, groups * in_channels, seed=1),
        probe.random(table.rows, groups * out_channels, seed=2),
    )
    weight, bias = (
        probe.random(groups * out_channels, table.offsets, in_channels, seed=3),
        probe.random(groups * out_channels, seed=4),
    )
    return [
        plan.conv(x, weight, table, False, Epilogue(None, bias, gradient, _RELU)),
        plan.transposed_conv(gradient, weight, table, True, None),
        plan.wgrad(x, gradient, table, False, weight),
    ]


def _convolution(probe: Probe) -> list[Tensor]:
    """A first layer with a large window, and one whose channels take several tiles and leave the last part full."""
    return [*_layer(probe, 1, 4, 16, Geometry.of("submanifold", 3, (1, 5, 7))), *_layer(probe, 1, 72, 80)]


def _channelwise(probe: Probe) -> list[Tensor]:
    table, backend = probe.table(), probe.backend
    x = probe.random(table.rows, 24, seed=1)
    peaks, winners = backend.max_pool(x, table)
    pools = [backend.sum_pool(x, table, None), peaks, winners, backend.max_pool_gradient(x, table, winners, None)]
    return [*pools, *_layer(probe, 24, 1, 1)]


def _norm(probe: Probe) -> list[Tensor]:
    device, channels, wide = probe.device, 40, probe._replace(dtype=torch.float32)
    x, gradient = (probe.random(300, channels, seed=seed) for seed in (1, 2))
    weight, bias = (wide.random(channels, seed=seed) for seed in (3, 4))
    buffers = torch.zeros(channels), torch.ones(channels), torch.tensor(0)
    mean, variance, batches = (buffer.to(device) for buffer in buffers)
    terms = tuple(term.dtype for term in (weight, bias, mean, variance, batches))
    kernels = probe.backend.plan_norm(NormProblem(device, channels, None, probe.dtype, terms, True))
    if kernels is None:
        x, gradient = x.float(), gradient.float()
        out, *moments = torch.native_batch_norm(x, weight, bias, mean, variance, True, _MOMENTUM, _EPS)
        backward = torch.ops.aten.native_batch_norm_backward
        gradients = backward(gradient, x, weight, None, None, *moments, True, _EPS, [True] * 3)
    else:
        out, *moments = kernels.forward(x, weight, bias, None, Running(mean, variance, batches, _MOMENTUM), _EPS)
        gradients = kernels.backward([gradient, x, *moments, weight, bias, None, None], _EPS, False, False)[:3]
    return [out, mean, variance, *gradients]


def _gs_gemm(probe: Probe) -> list[Tensor]:
    a, b_columns, d_columns = (
        probe.random(*size, seed=seed) for seed, size in enumerate([(72, 40), (90, 40), (160, 72)])
    )
    turns = torch.arange(150, dtype=torch.int32).to(probe.device)
    probe.backend.gs_gemm(Gemm(a, b_columns, d_columns, turns * 7 % 90, turns * 3 % 160, 0.5, -2.0))
    return [d_columns]


FAMILIES: dict[str, Callable[[Probe], list[Tensor]]] = {
    "map": _maps,
    "convolution": _convolution,
    "channelwise": _channelwise,
    "norm": _norm,
    "gs_gemm": _gs_gemm,
}
