"""Second derivatives, forward mode and torch.func, against plain torch in float64."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close, cloud, sparse

SHAPE = (6, 4)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")


class Net(nn.Module):
    """Each kind of step with a formula of its own."""

    def __init__(self):
        super().__init__()
        norm = sg.nn.BatchNorm(4, track_running_stats=False)
        self.block = sg.nn.FusedBlock(sg.nn.SubMConv2d(3, 4, 3, bias=False), norm, nn.GELU())
        self.up, self.norm = sg.nn.InverseConv2d(4, 4, 2, 2), sg.nn.GroupNorm(2, 4)

    def forward(self, features, coords):
        x = self.block(sg.SparseTensor(features, coords.clone(), SHAPE))
        y = self.norm(self.up(sg.nn.MaxPool2d(2)(x) + sg.nn.AvgPool2d(2)(x)))
        return sg.nn.GlobalMaxPool()(y) * sg.nn.GlobalAvgPool()(x) + y.dense().square().mean((2, 3))


def dense_net(weights, features, coords):
    """`Net` in plain torch."""
    at = coords.long().unbind(1)

    def dense(rows, fill=0.0):
        return rows.new_full((2, *SHAPE, rows.shape[1]), fill).index_put(at, rows).movedim(-1, 1)

    def rows(values):
        return values.movedim(1, -1)[at]

    x = rows(F.conv2d(dense(features), weights["block.0.weight"].movedim(-1, 1), padding=1))
    x = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()
    x = F.gelu(x * weights["block.1.bn.weight"] + weights["block.1.bn.bias"])
    mask = dense(x.new_ones(len(x), 1))
    counts = mask.sum((2, 3))
    coarse = F.max_pool2d(dense(x, -9.0), 2) + F.avg_pool2d(dense(x), 2) / F.avg_pool2d(mask, 2).clamp(min=0.1)
    y = (F.conv_transpose2d(coarse, weights["up.weight"].movedim(-1, 0), weights["up.bias"], 2) * mask).unflatten(
        1, (2, 2)
    )

    def mean(values):
        return (values * mask[:, None]).sum((2, 3, 4), keepdim=True) / (2 * counts.view(2, 1, 1, 1, 1))

    y = rows(((y - mean(y)) / (mean((y - mean(y)) ** 2) + 1e-5).sqrt()).flatten(1, 2))
    y = y * weights["norm.weight"] + weights["norm.bias"]
    return dense(y, -99.0).amax((2, 3)) * dense(x).sum((2, 3)) / counts + dense(y).square().mean((2, 3))


def total(function):
    return lambda *arguments: function(*arguments).square().sum()


def leaves(tree):
    return torch.utils._pytree.tree_leaves(tree)


def steps(tree):
    return torch.utils._pytree.tree_map(lambda leaf: (leaf.detach() * 7).cos(), tree)


def penalty(function, weights, features):
    weights, features = torch.utils._pytree.tree_map(lambda leaf: leaf.clone().requires_grad_(), (weights, features))
    (gradient,) = torch.autograd.grad(total(function)(weights, features), features, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), [features, *weights.values()])


def dual_features(function, weights, features):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(weights, forward_ad.make_dual(features, steps(features)))).tangent


def dual_gradient(function, weights, features):
    """The forward pass knows nothing of the tangent."""
    y = function(weights, features := features.clone().requires_grad_())
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(y, features, forward_ad.make_dual(y.detach(), steps(y)))
        return forward_ad.unpack_dual(gradient).tangent


def tangent(function):
    return lambda *primals: torch.func.jvp(function, primals, directions(primals))[1]


def directions(primals):
    return torch.utils._pytree.tree_map(
        lambda leaf: torch.arange(leaf.numel(), device=leaf.device).view(leaf.shape).to(leaf.dtype).cos(), primals
    )


def ensemble(function, weights, features):
    stacked = {name: torch.stack([weight, weight + steps(weight) / 9]) for name, weight in weights.items()}
    return torch.vmap(torch.func.grad(total(function)), (0, None))(stacked, features)


def late_vjp(function, weights, features):
    y, pull_back = torch.func.vjp(function, weights, features)
    return pull_back(steps(y)), pull_back(y)


TOOLS = {
    "penalty": penalty,
    "dual features": dual_features,
    "dual gradient": dual_gradient,
    "grad": lambda function, *primals: torch.func.grad(total(function), (0, 1))(*primals),
    "vjp": late_vjp,
    "jvp": lambda function, *primals: tangent(function)(*primals),
    "jvp of jvp": lambda function, *primals: tangent(tangent(function))(*primals),
    "jvp of grad": lambda function, *primals: tangent(torch.func.grad(total(function), (0, 1)))(*primals),
    "grad of jvp": lambda function, *primals: torch.func.grad(total(tangent(function)), (0, 1))(*primals),
    "jacrev": lambda function, *primals: torch.func.jacrev(function, 1)(*primals),
    "ensemble": ensemble,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_derivatives_match_dense_torch(backend, tool):
    if backend == "triton" and DEVICE.type == "cpu" and tool not in ("penalty", "dual gradient"):
        pytest.skip("the interpreter is slow, and the other back ends run the same code")
    net, coords = Net().to(DEVICE), cloud(30, SHAPE)
    weights = {name: weight.detach() + torch.randn_like(weight) / 5 for name, weight in net.named_parameters()}
    primals = weights, torch.randn(30, 3, device=DEVICE)
    got = TOOLS[tool](lambda weights, features: functional_call(net, weights, (features, coords)), *primals)
    wide = torch.utils._pytree.tree_map(lambda leaf: leaf.cpu().double(), primals)
    want = TOOLS[tool](lambda weights, features: dense_net(weights, features, coords.cpu()), *wide)
    for found, right in zip(leaves(got), leaves(want), strict=True):
        assert_close(found, right, 1e-3)


@pytest.mark.parametrize("api", ["native", "compat"])
def test_max_pools_with_duplicates_and_an_empty_sample(api):
    coords = cloud(9, (5,), duplicates=3) * torch.tensor([2, 1], device=DEVICE)

    def pooled(features):
        if api == "native":
            y = sg.nn.MaxPool1d(3, 2, 1)(sg.SparseTensor(features, coords))
            return y.features.square(), sg.nn.GlobalMaxPool()(y).square()
        y = spconv.SparseMaxPool1d(3, 2, 1)(spconv.SparseConvTensor(features, coords, [5], 3))
        return y.features.square(), spconv.SparseGlobalMaxPool()(y).square()

    features = torch.rand(12, 1, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(pooled, features, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pooled, features, check_fwd_over_rev=True, fast_mode=True)


def test_gs_gemm_has_tangents():
    matrices = [
        torch.randn(size, dtype=torch.float64, device=DEVICE, requires_grad=True) for size in [(2, 3), (3, 4), (2, 4)]
    ]

    def product(*matrices):
        return sg.gs_gemm(*matrices, [1, 1, 3], [2, 0, 1], 0.5, 2.0)

    assert torch.autograd.gradcheck(product, matrices, check_forward_ad=True, fast_mode=True)
    assert_close(torch.func.jacfwd(product)(*matrices), torch.func.jacrev(product)(*matrices), 1e-12)


@pytest.mark.parametrize("api", ["native", "compat"])
def test_maps_built_under_a_transform_serve_later_calls(backend, api):
    x = sparse(cloud(12, SHAPE, duplicates=2), 2, shape=SHAPE)
    if api == "native":
        net = nn.Sequential(sg.nn.Conv2d(2, 2, 2, 2), sg.nn.Unpool2d(2), sg.nn.GlobalAvgPool())
    else:
        x = spconv.SparseConvTensor(x.features, x.coords, SHAPE, 2)
        net = spconv.SparseSequential(spconv.SparseConv2d(2, 2, 2, 2), spconv.SparseGlobalAvgPool())
    weights = dict(net.to(DEVICE).named_parameters())
    got = torch.func.grad(lambda weights: functional_call(net, weights, (x,)).square().sum())(weights)
    for found, right in zip(got.values(), torch.autograd.grad(net(x).square().sum(), net.parameters()), strict=True):
        assert_close(found, right, 1e-5)


def test_an_ensemble_trains_its_running_statistics():
    x = sparse(cloud(20), 4)
    nets = [sg.nn.FusedBlock(sg.nn.SubMConv3d(4, 4, 3), sg.nn.BatchNorm(4)).to(DEVICE) for _ in range(2)]
    state = torch.func.stack_module_state(nets)
    got = torch.vmap(lambda state: functional_call(nets[0], state, (x,)).features)(state)
    assert_close(got, torch.stack([net(x).features for net in nets]), 1e-4)
    assert_close(state[1]["1.bn.running_var"], torch.stack([net[1].running_var for net in nets]), 1e-5)


def test_a_sparse_tangent_lies_on_its_result_s_voxels():
    x, layer = sparse(cloud(9), 2), sg.nn.Conv3d(2, 2, 2, 2, bias=False).to(DEVICE)
    y, change = torch.func.jvp(lambda features: layer(x.with_features(features)), (x.features,), (2 * x.features,))
    assert torch.equal(change.coords, layer(x).coords) and torch.equal(change.features, 2 * y.features)
    assert torch.equal(sg.nn.Unpool3d(2)(change).coords, x.coords)


def test_what_cannot_be_transformed_is_refused():
    x, layer = sparse(cloud(9), 2), sg.nn.SubMConv3d(2, 2, 3).to(DEVICE)
    with pytest.raises(RuntimeError, match="but not over coordinates"):
        torch.vmap(lambda coords: layer(sg.SparseTensor(x.features, coords)).features)(x.coords[None])
    with pytest.raises(ValueError, match="cannot be stacked or batched by vmap: take its features"):
        torch.vmap(lambda features: layer(x.with_features(features)))(x.features[None])
    with pytest.raises(RuntimeError, match="linearize cannot record"):
        torch.func.linearize(lambda features: layer(x.with_features(features)).features, x.features)
    with pytest.raises(RuntimeError, match=r"is_grads_batched.*torch\.func"):
        torch.autograd.functional.jacobian(
            lambda rows: layer(x.with_features(rows)).features, x.features, vectorize=True
        )


@pytest.mark.parametrize("kind", ["conv", "block", "norm", "max", "mean", "dense", "gemm"])
def test_zero_derivatives_need_no_memory(backend, kind):
    """As torch gives them for `sgn`, and so for the second derivative of an L1 loss."""
    x, conv, norm = sparse(cloud(9), 4), sg.nn.SubMConv3d(4, 4, 3).to(DEVICE), sg.nn.BatchNorm(4).to(DEVICE)
    layer = {
        "conv": conv,
        "block": sg.nn.FusedBlock(conv, norm),
        "norm": norm,
        "max": sg.nn.MaxPool3d(2),
        "mean": sg.nn.AvgPool3d(2),
        "dense": lambda x: x.dense(int(x.coords.max()) + 1),
        "gemm": lambda x: sg.gs_gemm(x.features, x.features.T, None, [0, 1], [1, 0]),
    }[kind]

    def apply(features):
        return getattr(y := layer(x.with_features(features)), "features", y)

    features = x.features.detach().requires_grad_()
    for again in (False, True):
        assert not torch.autograd.grad(apply(features).sgn().sum(), features, create_graph=again)[0].any()
    with forward_ad.dual_level():
        signs = forward_ad.make_dual(x.features.detach(), torch.ones_like(x.features)).sgn()
        assert not forward_ad.unpack_dual(apply(signs)).tangent.any()


def test_maps_go_with_the_saved_tensors(backend):
    block = sg.nn.FusedBlock(sg.nn.SubMConv3d(4, 4, 3, bias=False), sg.nn.BatchNorm(4))
    layers = [sg.nn.SubMConv3d(4, 4, 3), block, sg.nn.MaxPool3d(1), sg.nn.AvgPool3d(1)]
    x = sparse(cloud(9), 4)
    loss = nn.Sequential(*layers).to(DEVICE)(x).features.square().sum()
    sites = weakref.ref(x._grid.level._sites)
    del x
    gc.collect()
    loss.backward(retain_graph=True)
    assert sites() is not None
    loss.backward()
    assert sites() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
