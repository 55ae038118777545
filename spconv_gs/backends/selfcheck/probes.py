"""A tiny problem for each family of kernels. Each returns the same tensors on every back end that is right."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.sites import owned_coords
from kernel_maps.sorted_sites import SortedSites
from kernel_maps.table import Table
from spconv_gs.backends.base import (
    Activation,
    Backend,
    Epilogue,
    Gemm,
    MapProblem,
    NormProblem,
    Pass,
    Plan,
    Precision,
    Problem,
    Running,
)

_CUBE, _HALVING = Geometry.of("submanifold", 3, 3), Geometry.of("regular", 3, 2, 2)
# The groups, the channels within one, and the window. For convolutions, a first layer with a large window, and one
# whose channels take several tiles and leave the last part full.
_Layer = tuple[int, int, int, Geometry]
_CONVOLUTIONS = (1, 4, 16, Geometry.of("submanifold", 3, (1, 5, 7))), (1, 72, 80, _CUBE)
_DEPTHWISE = (24, 1, 1, _CUBE)
_RELU = Activation("relu")
_EPS, _MOMENTUM = 1e-5, 0.1


class Probe(NamedTuple):
    backend: Backend
    device: torch.device
    dtype: torch.dtype
    precision: Precision = "ieee"

    def random(self, *size: int, seed: int) -> Tensor:
        values = torch.randn(size, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))
        return values.to(self.dtype).to(self.device)

    def table(self, window: Geometry = _CUBE) -> Table:
        """Made on the CPU, so that it is right whatever the device's search does."""
        sites = SortedSites.index(_coords(), None, None)
        return Table(sites.search(sites, window, True).entries.to(self.device), sites.rows, window.size)


def _coords() -> Tensor:
    """More voxels than one tile holds, and no whole number of tiles."""
    draws = torch.rand(2, 6, 6, 6, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    return owned_coords((draws < 0.35).nonzero().int())


def _maps(probe: Probe) -> list[Tensor]:
    sites = probe.backend.sites.index(_coords().to(probe.device), None, None)
    coarse = sites.generate(_HALVING, None)
    tables = (
        sites.search(sites, _CUBE, True),
        sites.search(coarse, _HALVING, True),
        coarse.search(sites, _HALVING, False),
    )
    return [coarse.coords, *(table.entries for table in tables)]


def _expect_maps(probe: Probe) -> None:
    for geometry, reverse, generates in [(_CUBE, False, None), (_HALVING, False, _HALVING), (_HALVING, True, None)]:
        probe.backend.expect_map(MapProblem(probe.device, torch.int32, geometry, reverse, generates))


def _plan(probe: Probe, layer: _Layer) -> Plan:
    return Plan(
        probe.backend, Problem.uniform(probe.device, probe.dtype, layer[3].offsets, *layer[:3], probe.precision)
    )


def _expect_layers(probe: Probe, *layers: _Layer) -> None:
    term = torch.empty(0, dtype=probe.dtype, device="cpu")
    for layer in layers:
        for which, kernel in _plan(probe, layer).kernels.items():
            kernel.expect(Epilogue(None, term, term, _RELU) if which is Pass.FORWARD else None)


def _layer(probe: Probe, layer: _Layer) -> list[Tensor]:
    groups, in_channels, out_channels, window = layer
    table, plan = probe.table(window), _plan(probe, layer)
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
    return [result for layer in _CONVOLUTIONS for result in _layer(probe, layer)]


def _channelwise(probe: Probe) -> list[Tensor]:
    table, backend = probe.table(), probe.backend
    x = probe.random(table.rows, 24, seed=1)
    peaks, winners = backend.max_pool(x, table)
    pools = [backend.sum_pool(x, table, None), peaks, winners, backend.max_pool_gradient(x, table, winners, None)]
    sites = torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (2, 3, 4, 5)))[::7].to(x.device)
    dense, epilogue = backend.dense(x[: len(sites)], sites, (2, 3, 4, 5)), Epilogue(x[0], x[1], x.flip(0), _RELU)
    elementwise = backend.plan_elementwise(probe.dtype)
    finished = epilogue.apply(x.to(torch.float32, copy=True)) if elementwise is None else elementwise(x, epilogue)
    return [*pools, dense, finished, *_layer(probe, _DEPTHWISE)]


def _norm(probe: Probe) -> list[Tensor]:
    device, channels, wide = probe.device, 40, probe._replace(dtype=torch.float32)
    x, gradient = (probe.random(300, channels, seed=seed) for seed in (1, 2))
    weight, bias = (wide.random(channels, seed=seed) for seed in (3, 4))
    buffers = torch.zeros(channels).float(), torch.ones(channels).float(), torch.tensor(0)
    mean, variance, batches = (buffer.to(device) for buffer in buffers)
    terms = tuple(term.dtype for term in (weight, bias, mean, variance, batches))
    kernels = probe.backend.plan_norm(NormProblem(device, channels, None, probe.dtype, terms, True))
    if kernels is None:
        x, gradient = x.float(), gradient.float()
        out, *moments = torch.native_batch_norm(x, weight, bias, mean, variance, True, _MOMENTUM, _EPS)
        backward = torch.ops.aten.native_batch_norm_backward
        gradients = backward(gradient, x, weight, None, None, *moments, True, _EPS, [True] * 3)
    else:
        for is_backward in (False, True):
            kernels.expect(False, is_backward)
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
# Each announces kernels that its family's probe will launch.
EXPECTED: dict[str, Callable[[Probe], None]] = {
    "map": _expect_maps,
    "convolution": lambda probe: _expect_layers(probe, *_CONVOLUTIONS),
    "channelwise": lambda probe: _expect_layers(probe, _DEPTHWISE),
}
