"""A level's header, and the key of a site within the header's box."""

import triton
import triton.language as tl

# A level's header: what is known of its sites, kept on the device so that no kernel waits for the host.
# REPEATS is 1 if two candidates reached one site, or CROWDED if a key found no slot. LOW and HIGH are the box, and
# SHAPE is zero if unbounded.
ROWS, REPEATS, LOW, HIGH, SHAPE, HEADER_WORDS = (tl.constexpr(index) for index in (0, 1, 2, 7, 12, 16))
CROWDED = tl.constexpr(2)


@triton.jit
def window_key(
    coords: tl.tensor,
    row: tl.tensor,
    tap: tl.tensor,
    valid: tl.tensor,
    header: tl.tensor,
    halvings: tl.tensor,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> tl.tensor:
    """The stored key of the site at one tap of a row's window, or 0 if it is outside the header's box."""
    key, inside = key_along(coords, row, tap, valid, header, halvings, AXES, WINDOW, TOWARD_FINE, AXES)
    return tl.where(inside, stored(key), 0)


@triton.jit
def key_along(
    coords: tl.tensor,
    row: tl.tensor,
    tap: tl.tensor,
    valid: tl.tensor,
    header: tl.tensor,
    halvings: tl.tensor,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    FIRST_AXES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key as far as the sample and the first axes decide it, and whether those are inside the box."""
    at = coords + row.to(tl.int64) * (AXES + 1)
    key = tl.load(at, valid, 0).to(tl.int64) - tl.load(header + LOW)
    inside = valid & (key >= 0) & (key <= tl.load(header + HIGH) - tl.load(header + LOW))
    for axis in tl.static_range(FIRST_AXES):
        low, extent = bounds_of(header, axis)
        position = (tl.load(at + 1 + axis, valid, 0) >> halvings).to(tl.int64)
        site, exists = along_axis(position, tap, low, WINDOW, AXES, axis, TOWARD_FINE)
        inside &= exists & (site < extent)
        key = key * extent + site
    return key, inside


@triton.jit
def bounds_of(header: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(header + LOW + 1 + AXIS)
    return low, tl.load(header + HIGH + 1 + AXIS) - low + 1


@triton.jit
def stored(key: tl.tensor) -> tl.tensor:
    # A box beyond the limit is refused after the read-back; until then its keys must only stay positive.
    return (key & (2**62 - 1)) + 1


@triton.jit
def along_axis(
    position: tl.tensor,
    tap: tl.tensor,
    low: tl.tensor,
    WINDOW: tl.constexpr,
    AXES: tl.constexpr,
    AXIS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # In older releases of Triton, a constant has no subscripts of its own.
    SIZE: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS]
    STRIDE: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 1]
    PADDING: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 2]
    DILATION: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 3]
    TAPS: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 4]
    INNER_TAPS: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 5]
    PERIOD: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXES + 2 * AXIS]
    INVERSE: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXES + 2 * AXIS + 1]
    step = (tap // INNER_TAPS % TAPS).to(tl.int64)
    if TOWARD_FINE:
        site = position * STRIDE - PADDING - low + step * DILATION
        exists = site >= 0
    else:
        # Counted from the box's corner, since division truncates toward zero.
        fine = position + PADDING - low * STRIDE
        if TAPS < SIZE:  # Only the taps that can land on a coarse site.
            first = tl.maximum(fine, 0) % STRIDE
            if DILATION > 1:
                first = first // (STRIDE // PERIOD) * INVERSE % PERIOD
            step = first + step * PERIOD
        fine = fine - step * DILATION
        site = fine // STRIDE
        exists = (fine >= 0) & (site * STRIDE == fine) & (step < SIZE)
    return site, exists
