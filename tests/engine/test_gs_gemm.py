"""The gather-B-scatter-D GEMM against its definition, and each trap of the usual way to write it."""

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, UNSPLIT_TOLERANCE, assert_close, needs_gpu

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def matrices(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def by_definition(a, b, c=None, gather=None, scatter=None, alpha=1.0, beta=0.0):
    a, b = a.cpu().double(), b.cpu().double()
    c = torch.zeros(len(a), b.shape[1], dtype=torch.float64) if c is None else c.cpu().double()
    gather = range(b.shape[1]) if gather is None else torch.as_tensor(gather).tolist()
    columns = list(c.unbind(1))
    for source, target in zip(gather, gather if scatter is None else torch.as_tensor(scatter).tolist(), strict=True):
        columns[target] = alpha * a @ b[:, source] + (beta * c[:, target] if beta else 0)
    return torch.stack(columns, 1) if columns else c


def check(a, b, *rest, **options):
    got = sg.gs_gemm(a, b, *rest, **options)
    assert got.dtype == a.dtype and got.device == a.device
    assert_close(got, by_definition(a, b, *rest, **options), UNSPLIT_TOLERANCE[a.dtype])
    return got


@each_dtype
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (8, 16, 24), (13, 7, 19), (137, 75, 300)])
def test_any_size(backend, dtype, m, k, n):
    a, b, c = matrices((m, k), (k, n), (m, n + 5), dtype=dtype)
    count = (2 * n + 2) // 3
    check(a, b, c, torch.randint(n, (count,)), torch.randperm(n + 5)[:count], alpha=0.7, beta=-1.5)


def test_without_indices_it_is_a_plain_product(backend):
    a, b, c = matrices((9, 10), (10, 11), (9, 11))
    assert_close(sg.gs_gemm(a, b), a.double() @ b.double(), UNSPLIT_TOLERANCE[torch.float32])
    check(a, b, c, beta=2.0)
    check(a, b, scatter=torch.randperm(11))


def test_nothing_is_read_past_the_indices(backend):
    a, b = matrices((8, 8), (8, 200))
    longer = torch.cat([torch.tensor([7, 150, 3]), torch.full((197,), 2**30)]).to(DEVICE, torch.int32)
    check(a, b, gather=longer[:3])


@each_dtype
def test_other_columns_are_c_or_zero(backend, dtype):
    a, b, c = matrices((16, 8), (8, 50), (16, 50), dtype=dtype)
    others, before = [column for column in range(50) if column not in (4, 31)], c.clone()
    torch.full_like(c, torch.nan)  # Freed at once, so that uninitialised memory would show.
    assert not sg.gs_gemm(a, b, gather=[31, 4])[:, others].any()
    for layout in (c, c.T.contiguous().T):
        assert torch.equal(check(a, b, layout, [31, 4], beta=3.0)[:, others], before[:, others])
        assert torch.equal(layout, before)


@each_dtype
def test_a_zero_beta_ignores_the_chosen_columns_of_c(backend, dtype):
    a, b, c = matrices((8, 8), (8, 6), (8, 6), dtype=dtype)
    c[:, 2] = torch.nan
    check(a, b, c, [2, 5])


LAYOUTS = {
    "row-major": lambda x: x,
    "column-major": lambda x: x.T.contiguous().T,
    "stepped": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.T.flatten()])[1:].view(x.T.shape).T,
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, layout):
    operands = matrices((16, 24), (24, 16), (16, 16), dtype=torch.float16)
    indices = torch.randperm(16, device=DEVICE).int()[::2]
    for which in range(3):
        check(*(LAYOUTS[layout](x) if at == which else x for at, x in enumerate(operands)), indices, beta=1.0)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty_sizes(backend, m, k, n):
    a, b, c = matrices((m, k), (k, n), (m, n))
    check(a, b, c, beta=2.0)
    assert torch.equal(sg.gs_gemm(a, b, c, gather=[]), c)


def test_sums_are_scaled_before_they_are_rounded(backend):
    a = torch.full((1, 16), 200.0, device=DEVICE, dtype=torch.float16)
    assert sg.gs_gemm(a, a.T, alpha=1 / 64).item() == 10_000


@each_dtype
def test_gradients(backend, dtype):
    leaves = [x.requires_grad_() for x in matrices((5, 12), (12, 9), (5, 11), dtype=dtype)]
    options = ([8, 2, 2, 0], [10, 0, 3, 4], 0.5, -2.0)
    (upstream,) = matrices((5, 11), dtype=dtype)
    got = torch.autograd.grad(sg.gs_gemm(*leaves, *options).relu_(), leaves, upstream)
    exact = [x.detach().double().requires_grad_() for x in leaves]
    want = torch.autograd.grad(by_definition(*exact, *options).relu(), exact, upstream.cpu().double())
    for gradient, right in zip(got, want, strict=True):
        assert_close(gradient, right, UNSPLIT_TOLERANCE[dtype])


def test_second_derivatives():
    leaves = [x.requires_grad_() for x in matrices((3, 4), (4, 5), (3, 6), dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *x: sg.gs_gemm(*x, [4, 1, 1], [0, 5, 2], 0.5, 2.0), leaves)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gather": [0, 6]}, IndexError, "gather holds 6, but B has 6 columns"),
        ({"gather": [-1]}, IndexError, "gather holds -1"),
        ({"gather": [2**32]}, IndexError, "gather holds 4294967296"),
        ({"gather": [0], "scatter": [6]}, IndexError, "scatter holds 6, but D has 6 columns"),
        ({"gather": [0, 1, 2], "scatter": [3, 1, 3]}, ValueError, "scatter holds 3 more than once"),
        ({"gather": [1, 1]}, ValueError, "gather, which stands in for scatter, holds 1 more than once"),
        ({"scatter": [0]}, ValueError, "scatter has 1 indices, but 6 columns of B are gathered"),
        ({"gather": [0.5]}, TypeError, "gather must hold signed integers"),
        ({"gather": [True] * 6}, TypeError, "got torch.bool"),
        ({"gather": [[0]]}, ValueError, "gather must have one dimension"),
        ({"C": torch.zeros(4, 5)}, IndexError, "C needs B's 6 columns, and it has 5"),
        ({"C": torch.zeros(3, 6)}, ValueError, "C has 3 rows, but A has 4"),
        ({"B": torch.zeros(6, 5)}, ValueError, "A has 5 columns, but B has 6 rows"),
        ({"B": torch.zeros(5, 6).half()}, TypeError, "B is torch.float16 on .*, but A is torch.float32"),
        ({"A": torch.zeros(5)}, ValueError, "A must be a matrix"),
        ({"A": torch.zeros(4, 5).int()}, TypeError, "A must be float16"),
        ({"A": [[1.0] * 5]}, TypeError, "A must be a dense tensor, got list"),
        ({"A": torch.zeros(5_000_000, 0)}, ValueError, "the limit is 4000000 rows"),
        ({"alpha": torch.ones(())}, TypeError, "alpha must be a number"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    given = {"A": torch.zeros(4, 5), "B": torch.zeros(5, 6)} | options
    with pytest.raises(error, match=message):
        sg.gs_gemm(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in given.items()})


@needs_gpu
def test_it_runs_on_the_current_stream(backend):
    a, b = matrices((64, 64), (64, 5000), dtype=torch.float16)
    want, late = check(a, b), torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        got = sg.gs_gemm(late.copy_(a), b)
    torch.cuda.synchronize()
    assert torch.equal(got, want)


@needs_gpu
def test_a_graph_captures_it(backend):
    (a, b), gather = matrices((16, 24), (24, 40), dtype=torch.float16), torch.arange(10, device=DEVICE)
    check(a, b, None, gather)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        d = sg.gs_gemm(a, b, None, gather)
    gather += 20
    graph.replay()
    assert_close(d, by_definition(a, b, None, gather), UNSPLIT_TOLERANCE[torch.float16])
