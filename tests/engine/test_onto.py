"""Layers onto chosen sites and shapes, and plain modules among them."""

import weakref

import pytest
import torch
from torch import nn

import oracle
import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, make_layer, sparse
from kernel_maps.geometry import Geometry
from spconv_gs.functional.pool import pool

WINDOW = oracle.cube(3, 2, 1, ndim=2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mean", [False, True])
def test_pools_onto_chosen_sites(backend, transposed, mean):
    x, onto = sparse(cloud(12, (7, 6), shift=-3), 2), cloud(30, (7, 6), shift=-3, duplicates=4, seed=1)
    if transposed:
        layer = sg.nn.Unpool2d(3, 2, 1, reduce="mean" if mean else "sum")
    else:
        layer = (sg.nn.AvgPool2d if mean else sg.nn.SumPool2d)(3, 2, 1)
    y, exact = layer(x, onto=onto), x.features.detach().cpu().double().requires_grad_()
    ones = torch.ones(2, 3, 3, 1).double()
    want, counts = (oracle.conv(x.coords, f, ones, WINDOW, onto, 2, transposed) for f in (exact, exact.detach() ** 0))
    want = want / counts.clamp(min=1) if mean else want
    assert torch.equal(y.coords, onto) and counts.min() == 0
    assert_close(y.features, want, 1e-6)
    assert_close(
        *(torch.autograd.grad(f.square().sum(), leaf)[0] for f, leaf in ((y.features, x.features), (want, exact))), 1e-6
    )


def test_a_max_pool_onto_its_own_voxels():
    x = sparse(cloud(30, (7, 6)), 2, shape=(7, 6))
    x = abs(x) + 1
    want = nn.functional.max_pool2d(x.dense(), 3, 1, 1).movedim(1, -1)[x.coords.unbind(1)]
    y = sg.nn.MaxPool2d(3, 1, 1)(x, onto=x)
    assert y._grid is x._grid and torch.equal(y.features, want)


@pytest.mark.parametrize("kind", ["submanifold", "regular", "transposed"])
def test_a_max_pool_between_duplicates_has_right_gradients(backend, kind):
    x = sparse(cloud(12, (4, 4), duplicates=3), 2)
    onto = None if kind == "submanifold" else cloud(12, (4, 4), duplicates=5, seed=1)
    y = pool(x, Geometry.of(kind, 2, 3, padding=1), "max", onto=onto)
    near = (y.coords[:, None] - x.coords).abs() <= torch.tensor([0, 1, 1], device=DEVICE)
    sums = (x.coords[:, None] == x.coords).all(2).float() @ x.features
    want = sums.where(near.all(2, keepdim=True), -torch.inf).amax(1).nan_to_num(neginf=0)

    def derivatives(peaks):
        (gradient,) = torch.autograd.grad(peaks.pow(3).sum(), x.features, create_graph=True)
        return torch.cat([peaks, gradient, *torch.autograd.grad(gradient.square().sum(), x.features)])

    assert_close(derivatives(y.features), derivatives(want), 1e-5)


def test_chosen_coordinates_keep_the_ancestry_and_the_shape():
    x, (down, up) = (
        sparse(cloud(30, (8, 6)), 2, shape=(8, 6)),
        (make_layer(k, 2, 2, WINDOW) for k in ("Conv", "InverseConv")),
    )
    y = down(x, onto=down(x).coords[:9])
    assert torch.equal(up(y).coords, x.coords)
    some = up(y, onto=x.coords[5:])
    assert (some.shape, some.stride) == ((8, 6), (1, 1))
    assert_close(some.features, up(y).features[5:], 1e-6)


def test_a_recurrent_state_keeps_no_history():
    state, layers = (
        sparse(cloud(9, (7, 6)), 2),
        [sg.nn.MaxPool2d(3, 1, 1), sg.nn.MaxPool2d(4), *[sg.nn.Unpool2d(2)] * 2],
    )
    first, strides = weakref.ref(state._grid.level), []
    for layer in layers:
        state = layer(state.detach(), onto=cloud(9, (7, 6)))
        strides.append(state.stride[0])
    assert strides == [1, 4, 2, 1] and first() is None and state._grid.origins == ()


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "InverseConv"])
def test_a_fused_block_passes_onto_to_its_layer(kind):
    x, skip = (sparse(cloud(20, (7, 6), seed=seed), 8) for seed in range(2))
    block = sg.nn.FusedBlock(make_layer(kind, 8, 8, WINDOW), sg.nn.BatchNorm(8), sg.nn.ReLU()).to(DEVICE)
    want = block[2](block[1](block[0](x, onto=skip)) + skip)
    with sg.use_backend("triton"):
        y = block(x, skip, onto=skip)
    assert y._grid is skip._grid
    assert_close(y.features, want.features, 1e-5)
    assert_close(block(x, skip, onto=skip.coords).features, want.features, 1e-5)
    with pytest.raises(TypeError, match="keeps its input's voxels, so it takes no onto"):
        sg.nn.FusedBlock(sg.nn.SubMConv2d(8, 8, 3), nn.Identity())(x, onto=skip)


@pytest.mark.parametrize("size", [(7, 6), (8, 5), (2, 3, 8, 6)])
def test_output_size_is_torchs(size):
    x, layer = sparse(cloud(9, (4, 3)), 2, shape=(4, 3)), make_layer("ConvTranspose", 2, 3, WINDOW, bias=False)
    dense = nn.ConvTranspose2d(2, 3, 3, 2, 1, bias=False).double()
    dense.weight.data = layer.torch_weight.detach().cpu().double()
    assert_close(layer(x, output_size=size).dense(), dense(x.dense().cpu().double(), output_size=size), 1e-5)
    assert layer(x, size).shape == size[-2:]


def test_bad_output_sizes():
    x, layer = sparse(cloud(9, (4, 3)), 2, shape=(4, 3)), make_layer("ConvTranspose", 2, 3, WINDOW)
    with pytest.raises(ValueError, match=r"between \[7, 5\] and \[8, 6\], got \[9, 6\]"):
        layer(x, output_size=(9, 6))
    with pytest.raises(ValueError, match="has no shape"):
        layer(sparse(x.coords, 2), output_size=(8, 6))


def test_a_sequential_gives_each_module_what_it_takes():
    class Scaled(nn.Module):
        def forward(self, features):
            return features / features.norm(dim=1, keepdim=True)

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = sg.nn.SubMConv3d(3, 3, 3)

        def forward(self, x):
            return x + self.conv(x)

    class Halved(sg.nn.SparseModule):
        def forward(self, x):
            return x[::2]

    plain = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Mish())
    net = sg.nn.Sequential(*plain, Scaled(), Residual(), Halved(), sg.nn.GlobalAvgPool(), nn.Linear(3, 1)).to(DEVICE)
    x = sparse(cloud(30), 2)
    want = net[7](net[6](net[4](x.with_features(net[3](plain(x.features))))[::2]))
    assert_close(net(x), want, 1e-5)
    assert list(net.state_dict()) == list(nn.Sequential(*net).state_dict())
