"""A step's matrix product, in each precision.

fp32 reaches the matrix units as two or three bfloat16 parts, which keep its range and have 8 bits of it each. Of their
products, those below the last part's weight are left out: "bf16x3" takes three, and "bf16x6" six.
"""

import triton
import triton.language as tl

from spconv_gs.backends.jit.launch import INTERPRETED, NVIDIA
from spconv_gs.backends.jit.releases import RELEASE

PARTS = {"bf16x3": 2, "bf16x6": 3}

_INTERPRETED = tl.constexpr(INTERPRETED)
# `tl.target_info` would start Triton's driver, and deny any GPU where that fails. Before 3.3, Triton moves assembly
# into a product's layout, and then aborts.
_IN_ASSEMBLY = tl.constexpr(NVIDIA and RELEASE >= (3, 3))
# Before 3.2, sums that no product starts from get another layout, and each step reaches them through shared memory.
_SUMS_STRAY = tl.constexpr(NVIDIA and RELEASE < (3, 2))
_LARGEST_BFLOAT16 = tl.constexpr((2 - 2**-7) * 2**127)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # It truncates.
        nearest = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, nearest, x)
    return x.to(tl.bfloat16)


@triton.jit
def _take_part(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The part is always finite. An infinity or a NaN stays in the rest, and so meets only the other's first part."""
    if _IN_ASSEMBLY:  # The same in one instruction, which saves a tenth of the time.
        part = tl.inline_asm_elementwise("cvt.rn.satfinite.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
    else:
        part = _rounded(tl.clamp(x, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16))
    return part, x - part.to(tl.float32)


@triton.jit
def split(x: tl.tensor, THREE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The parts, largest first. Unless there are THREE, the last repeats the second."""
    first, rest = _take_part(x)
    if THREE:
        second, rest = _take_part(rest)
    else:
        second = _rounded(rest)
    return first, second, _rounded(rest)


@triton.jit
def _add_product(sums: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:  # It multiplies the bit patterns of bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def dot_with_parts(
    a: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, sums: tl.tensor, THREE: tl.constexpr
) -> tl.tensor:
    """The matrix units truncate as they add, an error that grows with a sum's length. So each step starts from zero."""
    a0, a1, a2 = split(a, THREE)
    step = tl.zeros(sums.shape, tl.float32)
    if _SUMS_STRAY:  # Zeros too, as only the last compiler stage finds out.
        step = (sums.to(tl.int32, bitcast=True) << 16 << 16).to(tl.float32, bitcast=True)
    if THREE:
        step = _add_product(step, a2, b0, "ieee")
        step = _add_product(step, a0, b2, "ieee")
        step = _add_product(step, a1, b1, "ieee")
    step = _add_product(step, a1, b0, "ieee")
    step = _add_product(step, a0, b1, "ieee")
    return sums + _add_product(step, a0, b0, "ieee")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "bf16x3" or PRECISION == "bf16x6":
        b0, b1, b2 = split(b, PRECISION == "bf16x6")
        sums = dot_with_parts(a, b0, b1, b2, sums, PRECISION == "bf16x6")
    elif PRECISION == "widened":
        sums = _add_product(sums, a.to(tl.float32), b.to(tl.float32), "ieee")
    else:
        sums = _add_product(sums, a, b, PRECISION)
    return sums
