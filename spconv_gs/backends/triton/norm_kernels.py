"""Batch norm, residual and activation over rows. A program takes BM rows by BN channels at a time.

Sums over rows are split into shares, which take the tiles in turn and are then added in a fixed order. A launch
may have more shares and programs than its rows fill. Channels come as a number of `units`, each of UNIT, so that many
widths share a kernel that still knows its rows' alignment.
"""

import triton
import triton.language as tl

from spconv_gs.backends.jit.launch import kernel
from spconv_gs.backends.triton.activations import activate, pull_back

# A mean of 16 deviations, squared. Up to there, rounding to bfloat16 adds about a thousandth to the variance.
_MOST_CANCELLED = tl.constexpr(256.0)
# Channels that keep a row aligned.
GAP_UNIT = tl.constexpr(8)


@triton.jit
def _rows(counted: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A graph gives -1, and has its rows counted on the device."""
    if counted is not None:  # noqa: SIM102, as this one is decided when it compiles.
        if rows < 0:
            rows = tl.load(counted).to(tl.int32)
    return rows


@triton.jit
def _place(program: tl.tensor, units: tl.tensor, UNIT: tl.constexpr, BN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's tile or share, and its channels."""
    blocks = tl.cdiv(units * UNIT, BN)
    return program // blocks, program % blocks * BN + tl.arange(0, BN)


@triton.jit
def _real(n: tl.tensor, units: tl.tensor, UNIT: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    return (n < units * UNIT) | (UNIT == BN)


@triton.jit
def _elements(
    tile: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row = (tile * BM + tl.arange(0, BM))[:, None]
    return row.to(tl.int64) * (units * UNIT) + n[None, :], (row < rows) & _real(n, units, UNIT, BN)[None, :]


@triton.jit
def _from_the_end(
    program: tl.tensor, rows: tl.tensor, units: tl.tensor, UNIT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's tile and channels. The sums have just left the last rows in the cache."""
    tile, n = _place(program, units, UNIT, BN)
    return tl.where(tile * BM < rows, tl.cdiv(rows, BM) - 1 - tile, tile), n


@triton.jit
def _rows_in(share: tl.tensor, shares: tl.tensor, rows: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    tiles = tl.cdiv(rows, BM)
    missing = tl.where((tiles - 1) % shares == share, tiles * BM - rows, 0)
    return tl.where(share < tl.minimum(shares, tiles), tl.cdiv(tiles - share, shares) * BM - missing, 0).to(tl.float32)


@triton.jit
def _terms(
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    n: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The mean, the inverse deviation, the weight and the bias, each as a row."""
    inverse = 1 / tl.sqrt(tl.load(variance + n, live, 1.0).to(tl.float32) + eps)
    gain, shift = tl.full(n.shape, 1.0, tl.float32), tl.zeros(n.shape, tl.float32)
    if weight is not None:
        gain = tl.load(weight + n, live, 0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + n, live, 0.0).to(tl.float32)
    return tl.load(mean + n, live, 0.0).to(tl.float32)[None, :], inverse[None, :], gain[None, :], shift[None, :]


@kernel
def partial_moments(
    x: tl.tensor,
    partials: tl.tensor,
    batches: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    shares: tl.int32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each share's mean and squared deviations, summed about its first tile's mean so that little cancels."""
    rows = _rows(counted, rows)
    share, n = _place(tl.program_id(0), units, UNIT, BN)
    at, live = _elements(share, n, rows, units, UNIT, BM, BN)
    centre = tl.sum(tl.load(x + at, live, 0.0).to(tl.float32), 0) / tl.maximum(tl.minimum(rows - share * BM, BM), 1)
    sums, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for tile in tl.range(share, tl.cdiv(rows, BM), shares, num_stages=STAGES):
        at, live = _elements(tile, n, rows, units, UNIT, BM, BN)
        deviation = tl.where(live, tl.load(x + at, live, 0.0).to(tl.float32) - centre[None, :], 0.0)
        sums += deviation
        squares += deviation * deviation
    total = tl.sum(sums, 0)
    drift, pair = total / tl.maximum(_rows_in(share, shares, rows, BM), 1.0), partials + share * 2 * (units * UNIT) + n
    tl.store(pair, centre + drift, _real(n, units, UNIT, BN))
    tl.store(pair + units * UNIT, tl.sum(squares, 0) - total * drift, _real(n, units, UNIT, BN))
    if batches is not None:
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)


@triton.jit
def _load_partials(
    program: tl.tensor,
    partials: tl.tensor,
    shares: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    SHARES: tl.constexpr,
    BN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    n, share = program * BN + tl.arange(0, BN), tl.arange(0, SHARES)[:, None]
    pair, live = (
        partials + share * 2 * (units * UNIT) + n[None, :],
        (share < shares) & _real(n, units, UNIT, BN)[None, :],
    )
    return n, tl.load(pair, live, 0.0), tl.load(pair + units * UNIT, live, 0.0)


@kernel
def merge_moments(
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    shares: tl.int32,
    momentum: tl.float32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    SHARES: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A negative momentum asks for the plain average over all batches."""
    rows = _rows(counted, rows)
    n, means, squares = _load_partials(tl.program_id(0), partials, shares, units, UNIT, SHARES, BN)
    counts, live = _rows_in(tl.arange(0, SHARES)[:, None], shares, rows, BM), _real(n, units, UNIT, BN)
    centre = tl.sum(means * counts, 0) / rows
    apart = tl.where(counts > 0, means - centre[None, :], 0.0)
    spread = tl.sum(squares + apart * apart * counts, 0)
    step = momentum
    if running_mean is not None:
        step = tl.where(momentum < 0, 1 / tl.load(batches).to(tl.float32), momentum)
    _store_moments(mean, variance, running_mean, running_variance, n, live, centre, spread, rows, step)


@triton.jit
def _store_moments(
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    n: tl.tensor,
    live: tl.tensor,
    centre: tl.tensor,
    spread: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
) -> None:
    spread = tl.where(spread < 0, 0.0, spread)
    tl.store(mean + n, centre, live)
    tl.store(variance + n, spread / rows, live)
    if running_mean is not None:
        old_mean, old_variance = tl.load(running_mean + n, live), tl.load(running_variance + n, live)
        tl.store(running_mean + n, (1 - step) * old_mean.to(tl.float32) + step * centre, live)
        tl.store(running_variance + n, (1 - step) * old_variance.to(tl.float32) + step * spread / (rows - 1), live)


@kernel
def merge_column_sums(
    x: tl.tensor,
    sums: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    shares: tl.int32,
    channels: tl.int32,
    momentum: tl.float32,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The moments, from the sums that a convolution took of `x` before it was rounded.

    Those are taken about zero. Where the mean lies so far off that they cancel, it reads the rows after all.
    """
    rows = _rows(counted, rows)
    n, line = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BM)[:, None]
    live = n < channels
    totals, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for first in range(0, shares, BM):
        pair, given = sums + (first + line) * 2 * channels + n[None, :], (first + line < shares) & live[None, :]
        totals += tl.load(pair, given, 0.0)
        squares += tl.load(pair + channels, given, 0.0)
    total = tl.sum(totals, 0)
    centre = total / rows
    spread = tl.sum(squares, 0) - total * centre
    if tl.max((total * centre > spread * _MOST_CANCELLED).to(tl.int32)) > 0:
        totals, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for first in range(0, rows, BM):
            at, given = (first + line).to(tl.int64) * channels + n[None, :], (first + line < rows) & live[None, :]
            deviation = tl.where(given, tl.load(x + at, given, 0.0).to(tl.float32) - centre[None, :], 0.0)
            totals += deviation
            squares += deviation * deviation
        total = tl.sum(totals, 0)
        centre, spread = centre + total / rows, tl.sum(squares, 0) - total * total / rows
    _store_moments(mean, variance, running_mean, running_variance, n, live, centre, spread, rows, momentum)
    if batches is not None:
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)


@kernel
def normalise(
    x: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    rows = _rows(counted, rows)
    tile, n = _from_the_end(tl.program_id(0), rows, units, UNIT, BM, BN)
    centre, inverse, gain, shift = _terms(mean, variance, weight, bias, eps, n, _real(n, units, UNIT, BN))
    at, live = _elements(tile, n, rows, units, UNIT, BM, BN)
    y = (tl.load(x + at, live).to(tl.float32) - centre) * inverse * gain + shift
    if residual is not None:
        y += tl.load(residual + at, live).to(tl.float32)
    tl.store(out + at, activate(y, ACTIVATION, SLOPE).to(out.dtype.element_ty), live)


@triton.jit
def _past_gaps(gradient: tl.tensor, tile: tl.tensor, gap: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """For each row. The gradient of a part of a join has `gap` units of other channels after each."""
    return gradient + (tile * BM + tl.arange(0, BM))[:, None].to(tl.int64) * gap * GAP_UNIT


@triton.jit
def _before_activation(
    gradients: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    centre: tl.tensor,
    inverse: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The standardised rows, and the gradient before the activation. A ReLU's output can stand in for its input."""
    standard = tl.where(live, (tl.load(x + at, live, 0.0).to(tl.float32) - centre) * inverse, 0.0)
    y = standard * gain + shift
    if out is not None:
        y = tl.load(out + at, live, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + at, live, 0.0).to(tl.float32)
    return standard, pull_back(tl.load(gradients + at, live, 0.0).to(tl.float32), y, ACTIVATION, SLOPE)


@kernel
def partial_gradients(
    gradient: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    of_residual: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    shares: tl.int32,
    gap: tl.int32,
    eps: tl.float32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = _rows(counted, rows)
    share, n = _place(tl.program_id(0), units, UNIT, BN)
    centre, inverse, gain, shift = _terms(mean, variance, weight, bias, eps, n, _real(n, units, UNIT, BN))
    of_weight, of_bias = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for tile in tl.range(share, tl.cdiv(rows, BM), shares, num_stages=STAGES):
        at, live = _elements(tile, n, rows, units, UNIT, BM, BN)
        standard, inner = _before_activation(
            _past_gaps(gradient, tile, gap, BM),
            x,
            residual,
            out,
            at,
            live,
            centre,
            inverse,
            gain,
            shift,
            ACTIVATION,
            SLOPE,
        )
        if of_residual is not None:
            tl.store(of_residual + at, inner.to(of_residual.dtype.element_ty), live)
        of_weight += inner * standard
        of_bias += inner
    pair = partials + share * 2 * (units * UNIT) + n
    tl.store(pair, tl.sum(of_weight, 0), _real(n, units, UNIT, BN))
    tl.store(pair + units * UNIT, tl.sum(of_bias, 0), _real(n, units, UNIT, BN))


@kernel
def merge_gradients(
    partials: tl.tensor,
    of_weight: tl.tensor,
    of_bias: tl.tensor,
    shares: tl.int32,
    units: tl.int32,
    UNIT: tl.constexpr,
    SHARES: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    n, weights, biases = _load_partials(tl.program_id(0), partials, shares, units, UNIT, SHARES, BN)
    tl.store(of_weight + n, tl.sum(weights, 0), _real(n, units, UNIT, BN))
    tl.store(of_bias + n, tl.sum(biases, 0), _real(n, units, UNIT, BN))


@kernel
def row_gradients(
    gradient: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    of_weight: tl.tensor,
    of_bias: tl.tensor,
    of_x: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    gap: tl.int32,
    eps: tl.float32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Without `of_weight` and `of_bias`, the statistics are constants."""
    rows = _rows(counted, rows)
    tile, n = _from_the_end(tl.program_id(0), rows, units, UNIT, BM, BN)
    real = _real(n, units, UNIT, BN)
    centre, inverse, gain, shift = _terms(mean, variance, weight, bias, eps, n, real)
    at, live = _elements(tile, n, rows, units, UNIT, BM, BN)
    standard, inner = _before_activation(
        _past_gaps(gradient, tile, gap, BM), x, residual, out, at, live, centre, inverse, gain, shift, ACTIVATION, SLOPE
    )
    if of_weight is not None:
        inner -= (tl.load(of_bias + n, real) / rows)[None, :]
        inner -= standard * (tl.load(of_weight + n, real) / rows)[None, :]
    tl.store(of_x + at, (inner * (inverse * gain)).to(of_x.dtype.element_ty), live)
