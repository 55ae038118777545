"""Batch norm, residual and activation in three launches each way."""

import torch
from torch import Tensor

from spconv_gs.backends.base import Activation, Norm, NormTerms, Running
from spconv_gs.backends.triton import norm_kernels as kernels
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.triton.launch import Launcher, aligned, ceil_div, power_of_two
from spconv_gs.backends.triton.targets import norm_tile

_MERGED_CHANNELS = 4


class TritonNorm(Norm):
    def __init__(self, device: torch.device, channels: int, activation: Activation | None) -> None:
        tile, self._most_shares = norm_tile(device, channels)
        self._channels, self._tile_rows, self._blocks = channels, tile.m, ceil_div(channels, tile.n)
        self._mergers = ceil_div(channels, _MERGED_CHANNELS)
        tiled = {"CHANNELS": channels, "BM": tile.m, "BN": tile.n}
        merged = {"CHANNELS": channels, "SHARES": power_of_two(self._most_shares), "BN": _MERGED_CHANNELS}
        self._partial_moments = Launcher(kernels.partial_moments, **tiled)
        self._merge_moments = Launcher(kernels.merge_moments, **merged, BM=tile.m)
        self._merge_gradients = Launcher(kernels.merge_gradients, **merged)
        self._normalise, self._partial_gradients, self._row_gradients = (
            Launcher(function, **tiled, **constants_of(activation))
            for function in (kernels.normalise, kernels.partial_gradients, kernels.row_gradients)
        )

    def moments(self, x: Tensor, running: Running | None) -> tuple[Tensor, Tensor]:
        rows, (shares, partials) = x.shape[0], self._partials(x)
        mean, variance = partials.new_empty(self._channels), partials.new_empty(self._channels)
        buffers = (None, None, None) if running is None else running[:3]
        # The kernel updates the running statistics in place, which takes aligned buffers.
        updated = [None if buffer is None else aligned(buffer) for buffer in buffers]
        momentum = -1.0 if running is None or running.momentum is None else float(running.momentum)
        self._partial_moments(shares * self._blocks, (aligned(x), partials, updated[2]), rows, shares)
        self._merge_moments(self._mergers, (partials, mean, variance, *updated), rows, shares, momentum)
        for buffer, copy in zip(buffers, updated, strict=True):
            if buffer is not None and copy is not None and copy is not buffer:
                buffer.copy_(copy)
        return mean, variance

    def forward(self, x: Tensor, terms: NormTerms, residual: Tensor | None, eps: float) -> Tensor:
        rows, operands = x.shape[0], _aligned(x, *terms, residual)
        out = x.new_empty((rows, self._channels))
        self._normalise(ceil_div(rows, self._tile_rows) * self._blocks, (*operands, out), rows, eps)
        return out

    def backward(
        self,
        gradient: Tensor,
        x: Tensor,
        terms: NormTerms,
        residual: Tensor | None,
        out: Tensor | None,
        eps: float,
        batch_statistics: bool,
        needs_residual: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        rows, operands, (shares, partials) = x.shape[0], _aligned(gradient, x, *terms, residual, out), self._partials(x)
        sums = partials.new_empty(self._channels), partials.new_empty(self._channels)
        self._partial_gradients(shares * self._blocks, (*operands, partials), rows, shares, eps)
        self._merge_gradients(self._mergers, (partials, *sums), shares)
        size = (rows, self._channels)
        of_x, of_residual = x.new_empty(size), x.new_empty(size) if needs_residual else None
        pointers = (*operands, *(sums if batch_statistics else (None, None)), of_x, of_residual)
        self._row_gradients(ceil_div(rows, self._tile_rows) * self._blocks, pointers, rows, eps)
        return of_x, *sums, of_residual

    def _partials(self, x: Tensor) -> tuple[int, Tensor]:
        shares = min(ceil_div(x.shape[0], self._tile_rows), self._most_shares)
        return shares, x.new_empty(shares * 2 * self._channels, dtype=torch.float32)


def _aligned(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else aligned(tensor) for tensor in tensors]
