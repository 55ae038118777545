"""What programs read of spconv's maps and change in its layers, and its smaller modules."""

import copy
import pickle

import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, TOLERANCE, assert_close, cloud
from spconv_gs.compat import utils

SHAPE = [9, 8]


def tensor(rows=50, **options):
    indices = cloud(rows, SHAPE, **options)
    return spconv.SparseConvTensor(torch.randn(len(indices), 2, device=DEVICE, requires_grad=True), indices, SHAPE, 2)


@pytest.mark.parametrize("duplicates", [0, 5])
@pytest.mark.parametrize(("kind", "stride"), [(spconv.SubMConv2d, 1), (spconv.SparseConv2d, 2)])
def test_pairs_give_the_layers_result(backend, kind, stride, duplicates):
    x, layer = tensor(duplicates=duplicates), kind(2, 3, 3, stride, 1, bias=False, indice_key="key").to(DEVICE)
    y = layer(x)
    data, want = y.indice_dict["key"], torch.zeros_like(y.features)
    assert torch.equal(data.indices, x.indices) and torch.equal(data.out_indices, y.indices) and not x.indice_dict
    for matrix, in_rows, out_rows in zip(layer.weight.flatten(1, 2).unbind(1), *data.indice_pairs.long(), strict=True):
        want = want.index_add(0, out_rows[in_rows >= 0], x.features[in_rows[in_rows >= 0]] @ matrix.T)
    assert_close(y.features, want, TOLERANCE[torch.float32])
    if not duplicates:
        gathered = torch.nn.functional.pad(x.features, (0, 0, 0, 1))[data.pair_fwd.long()]
        assert_close(torch.einsum("kni,oki->no", gathered, layer.weight.flatten(1, 2)), want, 1e-5)
        offsets, out_rows = (data.pair_fwd >= 0).nonzero().T
        assert torch.equal(data.pair_bwd[offsets, data.pair_fwd[offsets, out_rows].long()].long(), out_rows)
        assert data.pair_bwd.shape == (9, 50) and (data.pair_bwd >= 0).sum() == len(offsets)


@torch.no_grad()
def test_an_optimized_model_reads_each_clouds_pairs():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.same = spconv.SparseConv2d(2, 2, 2, 2, indice_key="down"), spconv.SubMConv2d(2, 2, 3)

        def forward(self, x):
            y = self.down(x)
            data = y.indice_dict["down"]
            return self.same(y).features, data.indice_pairs, data.pair_fwd, data.out_indices

    net = Counting().to(DEVICE).requires_grad_(False)
    fast = sg.optimize(net)
    for x in (tensor(), tensor(31, seed=1)):
        assert all(map(torch.equal, fast(x)[1:], net(x)[1:]))
    assert "2 convolutions" in fast.report() and "own code" not in fast.report()


def test_layers_over_pairs_have_the_layers_gradients():
    x, pool = tensor(), spconv.SparseMaxPool2d(3, 2, 1, indice_key="key")
    up, y = spconv.SparseInverseConv2d(2, 3, 3, "key", bias=False).to(DEVICE), pool(x)
    pairs = (y.indice_dict["key"].indice_pairs, y.indice_dict["key"].indice_pair_num)
    pooled = spconv.functional.indice_maxpool(x.features, *pairs, len(y.features))
    results = spconv.functional.indice_inverse_conv(pooled, up.weight, *pairs, 50, None), up(y).features
    gradients = [torch.autograd.grad(each.square().sum(), [x.features, up.weight]) for each in results]
    for got, want in [results, *zip(*gradients, strict=True)]:
        assert_close(got, want, 1e-5)
    with pytest.raises(IndexError, match="outside the 49 inputs"):
        spconv.functional.indice_maxpool(x.features[1:], *pairs, len(y.features))


def test_output_sizes():
    assert spconv.ops.get_conv_output_size([41, 10], [3, -1], [2, 1], [1, 0], [2, 1]) == [20, 1]
    assert spconv.ops.get_deconv_output_size([5], [3], [2], [1], [2], [1]) == [10]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("optimized", [False, True])
@torch.no_grad()
def test_a_layer_follows_changes_to_its_window(clone, optimized):
    original = spconv.SparseConv2d(2, 2, 3).to(DEVICE)
    x, layer = tensor(), clone(original)
    net = spconv.SparseSequential(layer, spconv.ToDense())
    if optimized:
        sg.optimize(net, inplace=True)

    def check(*window):
        want = torch.nn.functional.conv2d(x.dense().cpu(), layer.weight.movedim(-1, 1).cpu(), None, *window)
        assert_close(net(x), want, 1e-5)

    layer.bias.zero_()
    check(1, 0, 1)
    layer.stride[0] = 2
    check((2, 1), 0, 1)
    layer.padding, layer.dilation = 1, (1, 2)
    layer.padding[1] += 1
    check((2, 1), (1, 2), (1, 2))
    for change in (lambda: setattr(layer, "stride", 0), lambda: layer.stride.__setitem__(0, 0)):
        with pytest.raises(ValueError, match="stride must lie between 1"):
            change()
    assert (layer.stride, layer.dilation, original.stride) == ([2, 1], (1, 2), [1, 1])
    assert not optimized or "own code" not in sg.report(net)


def test_a_key_serves_one_geometry():
    y = spconv.SubMConv2d(2, 2, 3, indice_key="key").to(DEVICE)(tensor())
    for layer in spconv.SubMConv2d(2, 2, 3, dilation=2), spconv.SparseConv2d(2, 2, 3), spconv.SparseMaxPool2d(2):
        layer.indice_key = "key"
        with pytest.raises(ValueError, match=r"'key' belongs to a submanifold layer with kernel_size=\(3, 3\)"):
            layer.to(DEVICE)(y)


def test_a_submanifold_pool_keeps_its_rows():
    x = tensor()
    want = torch.nn.functional.max_pool2d(x.dense(), 3, 1, 1).clamp(min=0).movedim(1, -1)[x.indices.long().unbind(1)]
    for pool in spconv.pool.SparseMaxPool(2, subm=True), spconv.SparseMaxPool2d(3, 1, 1, subm=True):
        assert torch.equal(pool(x).features, want) and torch.equal(pool(x).indices, x.indices)


def test_remove_duplicate_keeps_first_rows():
    x = tensor(duplicates=9)
    sites = x.indices.tolist()
    first = [row for row, site in enumerate(sites) if sites.index(site) == row]
    y = spconv.spatial.RemoveDuplicate()(x)
    assert torch.equal(y.indices, x.indices[first]) and torch.equal(y.features, x.features[first])
    assert torch.equal(spconv.core.scatter_nd(y.indices, y.features, [2, *SHAPE, 2]), y.dense(False))


def test_the_hash_table():
    def ints(*values):
        return torch.tensor(values, device=DEVICE)

    table = spconv.hash.HashTable(DEVICE, torch.int64, torch.int64, 8)
    assert table.query(ints(1))[1].tolist() == [True]
    table.insert(ints(2**40, -3, 2**40), ints(1, 2, 3))
    table.insert(ints(-3, 7))
    assert table.insert_exist_keys(ints(8, 7), ints(4, 5)).tolist() == [1, 0]
    values, absent = table.query(ints(7, 2**41, -3, 2**40), ints(9, 9, 9, 9))
    assert (values.tolist(), absent.tolist()) == ([5, 9, 2, 3], [False, True, False, False])
    assert table.assign_arange_().item() == 3
    assert [part.tolist() for part in table.items()] == [[-3, 7, 2**40], [0, 1, 2], [3]]
    with pytest.raises(ValueError, match=r"keys must be torch.int64 .* got torch.int32"):
        table.query(ints(1).int())


def test_the_gpu_voxeliser_takes_torchs_tensors():
    voxeliser = utils.Point2VoxelGPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 9, 2)
    points = spconv.cppcore.torch_tensor_to_tv(torch.tensor([[1.0, 2, 3], [9, 0, 0]], device=DEVICE))
    assert voxeliser.point_to_voxel_hash(points)[1].cpu().numpy().tolist() == [[3, 2, 1]]
