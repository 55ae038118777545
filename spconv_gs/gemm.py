"""The gather-B-scatter-D GEMM, which is what one offset of a sparse convolution does."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import sum_rows
from spconv_gs import _torch, backends
from spconv_gs.autograd.function import Function, check_allocated, materialized, outer_tangents, product_rule, save
from spconv_gs.autograd.profiling import recorded
from spconv_gs.backends.base import Gemm

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_COLUMNS = 2**31 - 256
_MOST_ROWS = 4_000_000

Indices = Tensor | Sequence[int] | None


@_torch.not_compiled
def gs_gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    gather: Indices = None,
    scatter: Indices = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """`D[:, scatter[j]] = alpha * A @ B[:, gather[j]] + beta * C[:, scatter[j]]`, for A [M, K] and B [K, N].

    `gather` defaults to all columns and `scatter` to `gather`. D's other columns are C's. Without C they are zero, and
    D has N columns. D is a new, column-major tensor; a column-major B is read without a copy.
    """
    _check_matrices(A, B, C)
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(factor).__name__}")
    columns, given = (B if C is None else C).shape[1], gather is not None or scatter is not None
    sources = torch.arange(B.shape[1], device=A.device) if gather is None else _indices("gather", gather, A.device)
    targets = sources if scatter is None else _indices("scatter", scatter, A.device)
    if len(targets) != len(sources):
        raise ValueError(f"scatter has {len(targets)} indices, but {len(sources)} columns of B are gathered")
    if given and len(sources):
        _check_indices(sources, targets, B.shape[1], columns, scatter is None)
    elif len(sources) > columns:
        raise IndexError(f"without gather or scatter, C needs B's {len(sources)} columns, and it has {columns}")
    return _GsGemm.call(A, B, C, sources, targets, float(alpha), 0.0 if C is None else float(beta))


def _check_matrices(A: Tensor, B: Tensor, C: Tensor | None) -> None:
    for name, matrix in zip("ABC", (A, B) if C is None else (A, B, C), strict=False):
        if not isinstance(matrix, Tensor) or matrix.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {getattr(matrix, 'layout', type(matrix).__name__)}")
        if matrix.ndim != 2:
            raise ValueError(f"{name} must be a matrix, got the shape {tuple(matrix.shape)}")
        if matrix.dtype not in _DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {matrix.dtype}")
        if (matrix.dtype, matrix.device) != (A.dtype, A.device):
            raise TypeError(f"{name} is {matrix.dtype} on {matrix.device}, but A is {A.dtype} on {A.device}")
        if matrix.shape[0] > _MOST_ROWS or matrix.shape[1] > _MOST_COLUMNS:
            limits = f"{_MOST_ROWS} rows and {_MOST_COLUMNS} columns"
            raise ValueError(f"{name} has the shape {tuple(matrix.shape)}, and the limit is {limits}")
    if A.shape[1] != B.shape[0]:
        raise ValueError(f"A has {A.shape[1]} columns, but B has {B.shape[0]} rows")
    if C is not None and C.shape[0] != A.shape[0]:
        raise ValueError(f"C has {C.shape[0]} rows, but A has {A.shape[0]}")


def _indices(name: str, given: Tensor | Sequence[int], device: torch.device) -> Tensor:
    indices = torch.as_tensor(given, device=device)
    if indices.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got the shape {tuple(indices.shape)}")
    if len(indices) and indices.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must hold signed integers, got {indices.dtype}")
    return indices.long()


def _check_indices(sources: Tensor, targets: Tensor, of_b: int, of_d: int, shared: bool) -> None:
    scatter = "gather, which stands in for scatter," if shared else "scatter"
    ordered = targets.sort().values
    # Each is a list of indices, and which of them are wrong.
    faults = [
        (sources, (sources < 0) | (sources >= of_b), IndexError, f"gather holds {{}}, but B has {of_b} columns"),
        (targets, (targets < 0) | (targets >= of_d), IndexError, f"{scatter} holds {{}}, but D has {of_d} columns"),
        (ordered[1:], ordered[1:] == ordered[:-1], ValueError, f"{scatter} holds {{}} more than once"),
    ]
    any_wrong = torch.cat([wrong for _, wrong, _, _ in faults]).any()
    if sources.is_cuda and torch.cuda.is_current_stream_capturing():
        _torch.assert_on_device(~any_wrong, "gs_gemm got an index that is out of range, or repeated in scatter")
    elif any_wrong:
        indices, wrong, error, message = next(fault for fault in faults if fault[1].any())
        raise error(message.format(int(indices[wrong][0])))


def _padded(matrix: Tensor, rows: int, columns: int, copy: bool = False) -> Tensor:
    """Contiguous and aligned, and filled up with zeros."""
    same_size = matrix.shape == (rows, columns)
    if same_size and not copy and matrix.is_contiguous() and not matrix.data_ptr() % 16:
        return matrix
    padded = (matrix.new_empty if same_size else matrix.new_zeros)(rows, columns)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


class _GsGemm(Function):
    @staticmethod
    def forward(
        A: Tensor, B: Tensor, C: Tensor | None, gather: Tensor, scatter: Tensor, alpha: float, beta: float
    ) -> Tensor:
        A, B = materialized(A), materialized(B)
        check_allocated(A, B, C)
        backend, rows = backends.for_gemm(A.device, A.dtype), A.shape[0]
        m, k = (max(-(-size // 8), 1) * 8 for size in A.shape)
        d_columns = A.new_zeros(B.shape[1], m) if C is None else _padded(C.T, C.shape[1], m, copy=True)
        if rows and len(gather):
            indices = gather.int().contiguous(), scatter.int().contiguous()
            with recorded("gs_gemm", lambda: (rows, A.shape[1], len(gather))):
                backend.gs_gemm(Gemm(_padded(A, m, k), _padded(B.T, B.shape[1], k), d_columns, *indices, alpha, beta))
        # Detached, as autograd forbids editing a view in place once a custom function has returned it.
        return d_columns[:, :rows].contiguous().T.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        A, B, _, gather, scatter, *ctx.factors = inputs
        ctx.size = output.shape
        save(ctx, A, B, gather, scatter)

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor, of_c: Tensor | None, *_: Any) -> Tensor:
        (A, B, *indices), (alpha, beta) = ctx.saved_tensors, ctx.factors
        zeros = A.new_zeros(ctx.size)
        of_product = product_rule(lambda *pair: _GsGemm.call(*pair, zeros, *indices, alpha, 0.0), (A, B), (of_a, of_b))
        with outer_tangents():
            return of_product if of_c is None else of_product + _scaled_columns(of_c, indices[1], beta)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (A, B, gather, scatter), (alpha, beta) = ctx.saved_tensors, ctx.factors
        needs_a, needs_b, needs_c = ctx.needs_input_grad[:3]
        of_a = of_b = of_c = None
        chosen = gradient.T[scatter]
        with torch.autocast(A.device.type, enabled=False):
            if needs_a:
                of_a = _scaled_product(chosen.T, B.T[gather], alpha)
            if needs_b:
                of_b = sum_rows(_scaled_product(chosen, A, alpha), gather, B.shape[1]).to(B.dtype).T
        if needs_c:
            of_c = _scaled_columns(gradient, scatter, beta)
        return of_a, of_b, of_c, None, None, None, None


def _scaled_columns(matrix: Tensor, columns: Tensor, factor: float) -> Tensor:
    chosen = matrix.T[columns]
    return matrix.T.index_copy(0, columns, chosen * factor if factor else torch.zeros_like(chosen)).T


def _scaled_product(left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """Scaled before it is rounded."""
    return torch.addmm(left.new_zeros(()), left, right, beta=0, alpha=alpha)
