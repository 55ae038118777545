"""spconv 1.x's spellings and quirks, against dense convolution, and the checkpoints of each version."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud
from spconv_gs.compat import spconv

SHAPE = [7, 6, 5]
new = spconv.pytorch


def tensor(channels=2, rows=90, dtype=torch.float64):
    features = torch.randn(rows, channels, dtype=dtype, device=DEVICE, requires_grad=True)
    return spconv.SparseConvTensor(features, cloud(rows), np.array(SHAPE), 2)


def ready(*layers):
    return spconv.SparseSequential(*layers).to(DEVICE, torch.float64)


def dense_conv(x, weight, padding, dilation=1):
    """At the voxels of `x`, with `weight` [*kernel, in, out] and `padding` before each axis."""
    padded = nn.functional.pad(x.dense(), [side for before in padding[::-1] for side in (before, 4)])
    dense = nn.functional.conv3d(padded, weight.permute(4, 3, 0, 1, 2), dilation=dilation)
    return dense.movedim(1, -1)[x.indices.long().unbind(1)]


def assert_same(got, want, *leaves):
    assert_close(got, want, 1e-12)
    gradients = [torch.autograd.grad(y.square().sum(), leaves, retain_graph=True) for y in (got, want)]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, 1e-12)


@pytest.mark.parametrize("size", [(3, 1, 3), (3, 3, 3)])
def test_a_shared_key_reuses_the_first_map_even_in_a_branch(size):
    first, second = ready(*(spconv.SubMConv3d(2, 3, k, bias=False, indice_key="a") for k in [(1, 3, 3), size]))
    x = tensor()
    assert_same(first(x).features, dense_conv(x, first.weight, (0, 1, 1)), first.weight, x.features)
    leading = second.weight.flatten(0, 2)[:9].view(1, 3, 3, 2, 3)
    assert_same(second(x).features, dense_conv(x, leading, (0, 1, 1)), second.weight, x.features)
    for layer in ready(
        spconv.SubMConv3d(2, 3, (1, 1, 3), indice_key="a"), spconv.SparseConv3d(2, 3, 3, indice_key="a")
    ):
        with pytest.raises(ValueError, match="'a' belongs to a submanifold layer"):
            layer(x)


@pytest.mark.parametrize(("size", "dilation"), [(3, 2), (2, 1)])
def test_a_dilated_or_even_submanifold_kernel_is_off_centre(size, dilation):
    (layer,), x = ready(spconv.SubMConv3d(2, 3, size, dilation=dilation, use_hash=True)), tensor()
    flat, middle = layer.weight.flatten(0, 2), size**3 // 2
    others = flat.index_fill(0, torch.tensor(middle, device=DEVICE), 0).view_as(layer.weight)
    want = dense_conv(x, others, (1, 1, 1), dilation) + x.features @ flat[middle] + layer.bias
    assert_same(layer(x).features, want, layer.weight, layer.bias, x.features)


def test_size_1_ignores_its_stride_and_a_sequence_changes_its_input():
    x, net = tensor(), ready(nn.ReLU(), spconv.SparseConv3d(2, 3, 1, 2, bias=False))
    features, y = x.features.relu(), net(x)
    assert torch.equal(x.features, features) and torch.equal(y.indices, x.indices) and x.sparity == 90 / 420
    assert_close(y.features, features @ net[1].weight[0, 0, 0], 1e-12)


@pytest.mark.parametrize("subm", [False, True])
def test_an_entry_is_a_tuple_whose_pairs_give_the_result(subm):
    (layer,), x = ready(spconv.conv.SparseConvolution(3, 2, 3, bias=False, subm=subm, indice_key="a")), tensor()
    y = layer(x)
    outputs, inputs, pairs, counts, shape = x.indice_dict["a"]
    assert torch.equal(inputs, x.indices) and shape == SHAPE and torch.equal(counts, (pairs[0] >= 0).sum(1).int())
    made = spconv.ops.get_indice_pairs(x.indices, 2, SHAPE, 3, subm=subm, use_hash=True)
    assert all(map(torch.equal, made, (y.indices, y.indice_dict["a"][2], counts)))
    conv = spconv.functional.indice_subm_conv if subm else spconv.functional.indice_conv
    assert_same(conv(x.features, layer.weight, pairs, counts, len(outputs), 0), y.features, x.features, layer.weight)


def u_net(api, channels=(2, 4, 3)):
    first, middle, last = channels
    return api.SparseSequential(
        api.SubMConv3d(first, middle, 3, indice_key="a"),
        api.SparseConv3d(middle, middle, 2, 2, indice_key="down"),
        nn.BatchNorm1d(middle),
        api.SubMConv3d(middle, last, 1),
        api.SparseInverseConv3d(last, last, 2, "down"),
        api.SubMConv3d(last, last, 3, indice_key="a"),
    ).to(DEVICE)


@pytest.mark.parametrize("apis", [(spconv, new), (new, spconv)], ids=["1 to 2", "2 to 1"])
def test_checkpoints_load_in_either_version(apis):
    source, target = (u_net(api).double() for api in apis)
    target.load_state_dict(state := source.state_dict())
    assert state["0.weight"].shape == ((3, 3, 3, 2, 4) if apis[0] is spconv else (4, 3, 3, 3, 2))
    assert_close(target(x := tensor()).features, source(x).features, 1e-12)


def test_shapes_that_do_not_tell_the_layout_are_refused_until_it_is_named(monkeypatch):
    old = u_net(spconv, (3, 3, 4)).double()
    wide = spconv.SubMConv3d(3, 3, 5).to(DEVICE).double()
    for source, target in (old, u_net(new, (3, 3, 4))), (wide, new.SubMConv3d(3, 3, 5).to(DEVICE)):
        monkeypatch.setattr(spconv.constants, "SAVED_WEIGHT_LAYOUT", "")
        with pytest.raises(RuntimeError, match=r"weight does not tell whether .* set SPCONV_SAVED_WEIGHT_LAYOUT"):
            target.double().load_state_dict(source.state_dict())
        monkeypatch.setattr(spconv.constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
        target.load_state_dict(source.state_dict())
        assert_close(target(x := tensor(3)).features, source(x).features, 1e-12)


def test_a_checkpoint_of_2_1_has_two_layouts():
    source, target = (nn.Sequential(*(new.SubMConv3d(*s) for s in [(2, 4, 5), (4, 4, 5), (4, 3, 3)])) for _ in range(2))
    state = source.state_dict()
    target.load_state_dict(state | {key: state[key].movedim(0, 3) for key in ("0.weight", "1.weight")})
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_subclass_that_reads_its_weight_gets_it_permuted():
    class Own(new.SparseConv3d):
        def forward(self, x):
            return x.replace_feature(x.features @ self.weight.view(3, 2).T + self.bias)

    (old, own), x = ready(spconv.SubMConv3d(2, 3, 1), Own(2, 3, 1)), tensor()
    own.load_state_dict(old.state_dict())
    assert_close(own(x).features, old(x).features, 1e-12)


def test_a_conversion_in_the_base_class_is_left_alone(monkeypatch):
    def load(self, state, *others):
        nn.Module._load_from_state_dict(self, {"weight": state["weight"].movedim(-1, 0)}, *others)

    old, layer = (api.SubMConv3d(2, 4, 3, bias=False) for api in (spconv, new))
    monkeypatch.setattr(new.SparseModule, "_load_from_state_dict", load)
    layer.load_state_dict(old.state_dict())
    assert torch.equal(layer.weight, old.weight.movedim(-1, 0))


def test_a_model_is_stored_optimized_and_trained_under_autocast():
    net, stored = u_net(spconv), io.BytesIO()
    torch.save(net, stored)
    stored.seek(0)
    fast = sg.optimize(torch.load(stored, weights_only=False), inplace=True)
    for rows in (90, 70):
        x = tensor(rows=rows, dtype=torch.float32)
        inputs = [spconv.SparseConvTensor(x.features, x.indices, SHAPE, 2) for _ in range(2)]
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=rows == 70):
            results = [model(each).features for model, each in zip((fast, net), inputs, strict=True)]
        gradients = [
            torch.autograd.grad(y.square().sum(), m[0].weight)[0] for y, m in zip(results, (fast, net), strict=True)
        ]
        for pair in results, gradients:
            assert_close(*pair, 1e-4 if rows == 90 else 0.05)
    assert "4 convolutions" in sg.report(fast) and "own code" not in sg.report(fast)


@pytest.mark.parametrize("trains", [False, True])
def test_an_optimized_sequence_writes_to_its_input_too(trains):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = ready(nn.BatchNorm1d(2), nn.ReLU(), spconv.SubMConv3d(2, 2, (1, 3, 3), indice_key="a"))

        def forward(self, x, column):
            return self.layers(x).features + column

    block, (branch,) = Block().train(trains), ready(spconv.SubMConv3d(2, 2, 3, indice_key="a"))
    fast = sg.optimize(copy.deepcopy(block), inplace=True)
    for given in tensor(), tensor(rows=70):
        results = []
        for model in fast, block:
            x = spconv.SparseConvTensor(given.features, given.indices, SHAPE, 2)
            with torch.set_grad_enabled(trains):
                results.append(model(x, given.features[:, :1]) + branch(x).features)
        assert_same(*results, given.features) if trains else assert_close(*results, 1e-12)
    assert sg.report(fast).count("1 convolutions") == 1 and "own code" not in sg.report(fast)


def test_the_voxelisers_fill_pad_and_filter():
    points = np.float32(
        [[0.5, 0.5, 0.1], [0.7, 0.5, 0.3], [3.5, 0.5, 0.1], [3.5, 0.5, 1.2], [3.5, 3.5, 0], [3, 3, 3.5]]
    )
    arguments = ([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 9)
    voxels, cells, counts = spconv.utils.VoxelGenerator(*arguments, full_mean=True).generate(points)
    assert np.allclose(voxels[0, 2], [0.6, 0.5, 0.2]) and counts.tolist() == [2, 1, 1, 1, 1]
    result = spconv.utils.points_to_voxel(points, *arguments[:2], None, 3, 9, block_filtering=False)
    assert result["voxel_num"] == 5 and result["coordinates"].tolist() == cells.tolist() + [[0, 0, 0]] * 4
    assert result["voxel_point_mask"].sum((1, 2)).tolist() == result["num_points_per_voxel"].tolist()
    filtering = spconv.utils.VoxelGeneratorV2(*arguments, False, True, 2, 1, 0.5, 2.0)
    assert filtering.generate(points)["coordinates"].tolist() == [[0, 0, 3], [1, 0, 3]]
    assert filtering.generate_multi_gpu(points)["voxels"].shape == (9, 3, 3)
