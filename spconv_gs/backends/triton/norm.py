"""Batch norm, residual and activation in three launches each way."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spconv_gs.backends.base import Norm, NormProblem, NormTerms, Running
from spconv_gs.backends.jit.launch import Launcher, addresses_of, ceil_div, power_of_two, stream_of
from spconv_gs.backends.triton import norm_kernels as kernels
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.triton.targets import norm_tile

_MERGED_CHANNELS, _SUMMED_LINES = 4, 256
_SUMS, _COUNT = torch.float32, torch.int64


class TritonNorm(Norm):
    def __init__(self, problem: NormProblem) -> None:
        self.problem = problem
        device, channels, activation, dtype, (weight, bias, *running), batch_statistics, counted = problem
        tile, self._most_shares = norm_tile(device, channels)
        self._tile_rows, self._blocks = tile.m, ceil_div(channels, tile.n)
        self._mergers, self._index = ceil_div(channels, _MERGED_CHANNELS), device.index
        # Allocating like another tensor costs the host least.
        self._per_channel = torch.empty(1, dtype=_SUMS, device=device).expand(channels)
        self._partials = self._per_channel[:1].expand(self._most_shares * 2 * channels)
        count = _COUNT if counted else None
        # For calls that have no count on the device, any address will do.
        self._at_no_count = self._per_channel.data_ptr() if counted else None
        unit, merged_unit = math.gcd(channels, tile.n), math.gcd(channels, _MERGED_CHANNELS)
        self._units, self._merged_units = channels // unit, channels // merged_unit
        tiled = {"UNIT": unit, "BM": tile.m, "BN": tile.n}
        merged = {"UNIT": merged_unit, "SHARES": power_of_two(self._most_shares), "BN": _MERGED_CHANNELS}
        activated = tiled | constants_of(activation)
        terms = (*((_SUMS, _SUMS) if batch_statistics else running[:2]), weight, bias)
        sums = _SUMS if batch_statistics else None
        self._announcers: dict[Callable[..., None], Callable[[], None]] = {}

        def bound(function: Any, constants: dict[str, Any], *dtypes: Any) -> Callable[..., None]:
            launcher = Launcher(function, tile.warps, **constants)
            launch = launcher.by_address(device, *dtypes)
            self._announcers[launch] = functools.partial(launcher.expect, device, *dtypes)
            return launch

        def optional(*absent: bool) -> list[torch.dtype | None]:
            return [None if each else dtype for each in absent]

        @functools.cache
        def normaliser(no_residual: bool) -> Callable[..., None]:
            return bound(kernels.normalise, activated, dtype, *terms, *optional(no_residual), dtype, count)

        @functools.cache
        def differentiators(no_residual: bool, no_out: bool, needs_residual: bool) -> tuple[Callable[..., None], ...]:
            operands = (dtype, dtype, *terms, *optional(no_residual, no_out))
            constants, results = activated | {"STAGES": tile.stages}, (_SUMS, *optional(not needs_residual))
            partial = bound(kernels.partial_gradients, constants, *operands, *results, count)
            constants = tiled | constants_of(None if needs_residual else activation)
            operands = (*operands[:-2], None, None) if needs_residual else operands
            return partial, bound(kernels.row_gradients, constants, *operands, sums, sums, dtype, count)

        self._normaliser, self._differentiators = normaliser, differentiators
        self._partial_moments = bound(
            kernels.partial_moments, tiled | {"STAGES": tile.stages}, dtype, _SUMS, running[2], count
        )
        self._merge_moments = bound(
            kernels.merge_moments, merged | {"BM": tile.m}, _SUMS, _SUMS, _SUMS, *running, count
        )
        by_columns = {"BM": _SUMMED_LINES, "BN": _MERGED_CHANNELS}
        self._merge_sums = bound(kernels.merge_column_sums, by_columns, dtype, _SUMS, _SUMS, _SUMS, *running, count)
        self._merge_gradients = bound(kernels.merge_gradients, merged, _SUMS, _SUMS, _SUMS)

    def expect(self, with_residual: bool, backward: bool, summed: bool = False) -> None:
        if backward:
            residual, out = self.problem.kept(True, True) if with_residual else (None, None)
            launches = [*self._differentiators(not residual, not out, with_residual), self._merge_gradients]
        else:
            moments = [self._merge_sums] if summed else [self._partial_moments, self._merge_moments]
            launches = [*moments * self.problem.batch_statistics, self._normaliser(not with_residual)]
        for launch in launches:
            self._announcers[launch]()

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Running | None,
        eps: float,
        counted: Tensor | None = None,
        column_sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        *buffers, momentum = running or (None, None, None, None)
        held: list[Any] = [x, weight, bias, residual, *buffers]
        at_x, at_weight, at_bias, at_residual, *at_running = addresses_of(held)
        (tiles, count), stream = self._sizes(x, counted), stream_of(self._index)
        if self.problem.batch_statistics:
            mean, variance = torch.empty_like(self._per_channel), torch.empty_like(self._per_channel)
            at_moments, step = [mean.data_ptr(), variance.data_ptr()], -1.0 if momentum is None else float(momentum)
            # A plain average needs the batches counted in a launch before.
            if column_sums is not None and (step >= 0 or running is None):
                shares, _, channels = column_sums.shape
                pointers = (at_x, column_sums.data_ptr(), *at_moments, *at_running)
                self._merge_sums(self._mergers, stream, *pointers, *count, shares, channels, step)
            else:
                shares, partials = min(tiles, self._most_shares), torch.empty_like(self._partials)
                at_partials = partials.data_ptr()
                pointers = (at_x, at_partials, at_running[2])
                self._partial_moments(shares * self._blocks, stream, *pointers, *count, shares, self._units)
                pointers = (at_partials, *at_moments, *at_running)
                self._merge_moments(self._mergers, stream, *pointers, *count, shares, step, self._merged_units)
            for buffer, updated in zip(buffers, held[4:], strict=True):
                if updated is not buffer:
                    buffer.copy_(updated)  # type: ignore[union-attr]
        else:
            (mean, variance), at_moments = held[4:6], at_running[:2]
        at_terms = *at_moments, at_weight, at_bias, at_residual
        return self._normalised(held[0], at_terms, eps, tiles, count, stream), mean, variance

    def repeat(self, x: Tensor, terms: NormTerms, eps: float, counted: Tensor | None = None) -> Tensor:
        held: list[Any] = [x, *terms, None]
        at_terms = addresses_of(held)[1:]
        return self._normalised(held[0], at_terms, eps, *self._sizes(x, counted), stream_of(self._index))

    def _sizes(self, x: Tensor, counted: Tensor | None) -> tuple[int, tuple[int | None, int]]:
        """Its tiles, and the two arguments that tell a kernel its rows."""
        rows = x.shape[0]
        return -(-rows // self._tile_rows), (self._at_no_count, rows) if counted is None else (counted.data_ptr(), -1)

    def _normalised(self, x: Tensor, at_terms: Any, eps: float, tiles: int, count: Any, stream: int | None) -> Tensor:
        out, launch = torch.empty_like(x), self._normaliser(at_terms[4] is None)
        launch(tiles * self._blocks, stream, x.data_ptr(), *at_terms, out.data_ptr(), *count, eps, self._units)
        return out

    def backward(
        self,
        operands: list[Any],
        eps: float,
        needs_residual: bool,
        overwrite: bool,
        counted: Tensor | None = None,
        owns_gradient: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        gradient = operands[0]
        gap = 0 if gradient.is_contiguous() else _gap_in(gradient)
        operands = [None, *operands[1:]] if gap else operands
        at_operands, stream, x = addresses_of(operands), stream_of(self._index), operands[1]
        at_operands[0] = at_operands[0] or gradient.data_ptr()
        partial_gradients, row_gradients = self._differentiators(
            operands[6] is None, operands[7] is None, needs_residual
        )
        tiles, count = self._sizes(x, counted)
        shares, partials = min(tiles, self._most_shares), torch.empty_like(self._partials)
        of_weight, of_bias = torch.empty_like(self._per_channel), torch.empty_like(self._per_channel)
        of_x, of_residual = x if overwrite else torch.empty_like(x), None
        if needs_residual:
            of_residual = operands[0] if owns_gradient and not gap else torch.empty_like(x)
        at_partials, at_sums = partials.data_ptr(), (of_weight.data_ptr(), of_bias.data_ptr())
        at_residual = None if of_residual is None else of_residual.data_ptr()
        results = at_partials, at_residual
        partial_gradients(shares * self._blocks, stream, *at_operands, *results, *count, shares, gap, eps, self._units)
        self._merge_gradients(self._mergers, stream, at_partials, *at_sums, shares, self._merged_units)
        if needs_residual:  # That gradient is past the activation, which spares reading its input again.
            at_operands[0], at_operands[6:], gap = at_residual, (None, None), 0
        at_operands += at_sums if self.problem.batch_statistics else (None, None)
        row_gradients(tiles * self._blocks, stream, *at_operands, of_x.data_ptr(), *count, gap, eps, self._units)
        return of_x, of_weight, of_bias, of_residual


def _gap_in(gradient: Tensor) -> int:
    """The units between its rows, or 0 if it must be copied."""
    pitch, step = gradient.stride()
    units, rest = divmod(pitch - gradient.shape[1], kernels.GAP_UNIT.value)
    return units if step == 1 and 0 < units < 2**31 and not (rest or gradient.data_ptr() & 15) else 0
