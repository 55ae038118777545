"""However coordinates are edited, no layer uses the old map."""

import warnings

import numpy as np
import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, WHOLE_GRAPHS, cloud, needs_gpu, sparse
from spconv_gs import edits

SHAPE = (20, 6, 5)


def in_place(coords):
    coords[:, 1] *= 2


def through_data(coords):
    coords.data[:, 1] *= 2


def through_numpy(coords):
    coords.numpy()[:, 1] *= 2


def by_new_data(coords):
    coords.data = coords * coords.new_tensor([1, 2, 1, 1])


each_edit = pytest.mark.parametrize(
    "edit", [in_place, through_data, by_new_data] + [through_numpy] * (DEVICE.type == "cpu")
)
each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@pytest.fixture(params=["compared", "marked"])
def comparisons(request, monkeypatch):
    """Either way of noticing, on any device. Collects the comparisons, which would stall a GPU."""
    made, equal = [], edits._equal
    monkeypatch.setattr(edits, "_is_markable", lambda tensor: request.param == "marked")
    monkeypatch.setattr(edits, "_equal", lambda *pair: made.append(request.param) or equal(*pair))
    return made


def compat(indices):
    return spconv.SparseConvTensor(torch.randn(len(indices), 2, device=DEVICE), indices, SHAPE, 2)


def assert_fresh(layer, x):
    want = layer(spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, 2))
    assert torch.equal(layer(x).features, want.features)


@each_edit
@each_mode
def test_native_tensors_refuse(comparisons, edit, mode):
    with mode():
        layer, x = sg.nn.SubMConv3d(2, 2, 3).to(DEVICE), sparse(cloud(60), 2, shape=SHAPE)
        coords = x.coords
        y = layer(x)
        assert "marked" not in comparisons
        edit(coords)
        for use in (layer, sg.nn.MaxPool3d(2), sg.nn.GlobalAvgPool(), sg.SparseTensor.dense):
            with pytest.raises(RuntimeError, match="edited in place"):
                use(y)


@each_edit
@each_mode
@pytest.mark.parametrize("made_by_a_layer", [False, True])
def test_compat_tensors_follow(comparisons, edit, mode, made_by_a_layer):
    with mode():
        layer, indices = spconv.SubMConv3d(2, 2, 3, indice_key="a").to(DEVICE), cloud(60)
        x = compat(indices)
        if made_by_a_layer:
            x = spconv.SparseMaxPool3d(2)(x)
            indices = x.indices
        x = layer(x)
        before = layer(x).features
        assert "marked" not in comparisons
        edit(indices)
        assert x.indices is indices and not torch.equal(layer(x).features, before)
        assert_fresh(layer, x)


def test_another_tensor_on_the_same_indices_hides_no_edit(comparisons):
    layer, indices = spconv.SubMConv3d(2, 2, 3).to(DEVICE), cloud(60)
    x = layer(compat(indices))
    through_data(indices)
    layer(compat(indices))
    assert_fresh(layer, x)


@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_an_array_that_was_taken_earlier_is_seen(comparisons, owner):
    layer, indices = spconv.SubMConv3d(2, 2, 3), cloud(60).cpu()
    array = indices.numpy() if owner == "torch" else np.array(indices.tolist(), np.int32)
    x = spconv.SparseConvTensor(torch.randn(60, 2), indices if owner == "torch" else torch.from_numpy(array), SHAPE, 2)
    x = layer(layer(x))
    array[:, 1] *= 2
    assert_fresh(layer, x)


def test_taking_the_address_keeps_the_maps(comparisons):
    layer = spconv.SubMConv3d(2, 2, 3).to(DEVICE)
    x = layer(compat(indices := cloud(60)))
    grid, address = x._native()._grid, indices.data_ptr()
    assert layer(layer(x))._native()._grid is grid and comparisons.count("marked") <= 1
    through_data(indices)
    assert indices.data_ptr() == address and x._native()._grid is not grid


def test_a_compiled_model_refuses_too():
    torch.compiler.reset()
    x, layer = sparse(cloud(60), 2), sg.nn.SubMConv3d(2, 2, 3).to(DEVICE)
    run = torch.compile(layer, fullgraph=WHOLE_GRAPHS, backend="eager")
    run(x)
    through_data(x.coords)
    with pytest.raises(RuntimeError, match="edited in place"):
        run(x)


@needs_gpu
@each_mode
def test_reading_coordinates_stalls_no_layer(mode):
    with mode():
        pairs = [(sg.nn.SubMConv3d, sparse(cloud(60), 2)), (spconv.SubMConv3d, compat(cloud(60)))]
        for kind, x in pairs:
            layer, coords = kind(2, 2, 3).to(DEVICE), x.indices if kind is spconv.SubMConv3d else x.coords
            layer(x)
            coords.cpu(), coords[coords[:, 0] > 0], coords.max(0), coords.long(), torch.cat([coords, coords])
            x.features[coords[:, 1]], coords.unique(dim=0), coords[:, 0].bincount(), coords.sum().item()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.cuda.set_sync_debug_mode("error")
                try:
                    layer(layer(x))
                finally:
                    torch.cuda.set_sync_debug_mode("default")
