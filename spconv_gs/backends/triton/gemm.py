"""The gather-B-scatter-D GEMM. Its sizes are arguments, so a new one compiles nothing."""

import functools

import triton.language as tl

from spconv_gs.backends.base import Gemm
from spconv_gs.backends.gpu_shared.products import dot
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel
from spconv_gs.backends.vendors import Tile, target_of


def gs_gemm(gemm: Gemm) -> None:
    (m, k), columns, target = gemm.a.shape, len(gemm.gather), target_of(gemm.a.device)
    tile = target.vendor.conv
    programs = ceil_div(m, tile.n) * ceil_div(columns, tile.m)
    _launcher(tile, target.product_in("ieee"))(programs, gemm[:5], m // 8, columns, k // 8, gemm.alpha, gemm.beta)


@functools.cache
def _launcher(tile: Tile, precision: str) -> Launcher:
    return Launcher(_gs_gemm, tile.warps, tile.stages, PRECISION=precision, BM=tile.m, BN=tile.n, BK=tile.k)


@kernel
def _gs_gemm(
    a: tl.tensor,
    b_columns: tl.tensor,
    d_columns: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    m_octets: tl.int32,
    columns: tl.int32,
    k_octets: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """BM columns by BN rows of D. Sizes come in eights, which tells the compiler that rows are aligned."""
    rows, inner = m_octets * 8, k_octets * 8
    blocks = tl.cdiv(rows, BN)
    m = (tl.program_id(0) % blocks * BN + tl.arange(0, BN))[None, :]
    j = (tl.program_id(0) // blocks * BM + tl.arange(0, BM))[:, None]
    source, target = tl.load(gather + j, j < columns, 0), tl.load(scatter + j, j < columns, 0)
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, inner, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(b_columns + source.to(tl.int64) * inner + k[None, :], k[None, :] < inner, 0.0)
        w = tl.load(a + m.to(tl.int64) * inner + k[:, None], (k[:, None] < inner) & (m < rows), 0.0)
        sums = dot(x, w, sums, PRECISION)
    at, live = d_columns + target.to(tl.int64) * rows + m, (j < columns) & (m < rows)
    earlier = tl.load(at, live & (beta != 0), 0.0).to(tl.float32)
    tl.store(at, (alpha * sums + beta * earlier).to(d_columns.dtype.element_ty), live)
