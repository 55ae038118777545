"""What was cached for one call is never taken for another that differs."""

import pytest
import torch

import spconv_gs as sg
from hardware import forget_plans
from helpers import DEVICE, cloud, sparse
from kernel_maps.geometry import Geometry
from spconv_gs import backends, planning
from spconv_gs.custom_ops.cache import level_of
from spconv_gs.functional.conv import prepare

HALF, DOUBLE = torch.float16, torch.float64
LINE = Geometry.of("submanifold", 1, 3)


def planned(channels=4, dtype=torch.float32, axes=1, device=DEVICE, weight=None, bias=None, geometry=LINE, groups=1):
    grid = sparse(cloud(5, (9,) * axes), 1)._grid
    grid.device = device
    weight = torch.ones(6, 3, 4, device=DEVICE) if weight is None else weight
    bias = torch.ones(6, device=DEVICE) if bias is None else bias
    return prepare(torch.ones(5, channels, dtype=dtype, device=device), grid, weight, bias, geometry, groups)[1][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"channels": 5}, "takes 4 channels"),
        ({"groups": 2}, "takes 8 channels"),
        ({"dtype": DOUBLE}, "features have dtype torch.float64"),
        ({"dtype": torch.int32}, "floating-point"),
        ({"axes": 2}, "needs coords of 2 columns"),
        ({"geometry": Geometry.of("submanifold", 1, 5)}, r"with kernel \(5,\)"),
        ({"device": torch.device("meta")}, "features are on device meta"),
        ({"weight": torch.ones(6, 3, 2, device=DEVICE)}, "takes 2 channels"),
        ({"weight": torch.ones(6, 3, 4, device=DEVICE, dtype=DOUBLE)}, "weight has torch.float64"),
        ({"weight": torch.ones(6, 3, 4, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(7, device=DEVICE)}, r"bias must have shape \(6,\)"),
        ({"bias": torch.ones(6, device=DEVICE, dtype=DOUBLE)}, "bias has torch.float64"),
        ({"bias": torch.ones(6, device="meta")}, "bias is on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cached_plan_lets_no_bad_operand_past(change, message):
    with sg.use_backend("reference"), torch.autocast(DEVICE.type, HALF):
        planned()
        with pytest.raises((TypeError, ValueError), match=message):
            planned(**change)


def test_a_layers_plan_follows_the_back_end_autocast_and_the_math_mode(monkeypatch):
    forget_plans()
    with sg.use_backend("reference"):
        plans = [planned()]
        assert planned() is plans[0]
        for dtype in (HALF, torch.bfloat16):
            with torch.autocast(DEVICE.type, dtype):
                plans.append(planned())
        monkeypatch.setattr(planning, "tf32_requested", True)
        plans.append(planned())
    with sg.use_backend("reference", "fused"):
        plans.append(planned())
    assert len(set(plans)) == 5


def test_a_map_onto_chosen_voxels_is_kept_for_its_own_source():
    layer, target = sg.nn.Conv1d(2, 2, 3).to(DEVICE), sparse(cloud(9, (9,)), 2)
    for seed in (1, 2):
        x = sparse(cloud(9, (9,), seed=seed), 2)
        assert torch.equal(layer(x, onto=target).features, layer(x, onto=target.coords).features)
    operands = x._grid.level, layer._geometry, backends.choose(DEVICE, x.dtype)
    assert target._grid.level.map_from(*operands) is target._grid.level.map_from(*operands)


def test_edited_coordinates_stop_a_cached_map_and_spoil_no_later_output():
    layer, x = sg.nn.Conv1d(2, 2, 2, 2).to(DEVICE), sparse(cloud(9, (9,)), 2)
    shown = layer(x).coords
    want = shown.clone()
    shown += 1
    assert torch.equal(layer(x).coords, want)
    x.coords.add_(1)
    with pytest.raises(RuntimeError, match="edited in place"):
        layer(x)


def test_grids_that_share_their_voxels_pool_each_its_own_samples():
    x = sparse(cloud(9, (9,)), 2, batch_size=2)
    wider = x + sg.SparseTensor(x.features, x.coords, batch_size=4)
    assert wider._grid.level is x._grid.level
    assert [len(sg.nn.GlobalSumPool()(each)) for each in (x, wider, x)] == [2, 4, 2]


def test_operators_find_a_level_again_only_for_the_same_coordinates():
    coords = cloud(9, (9,))
    assert level_of(coords) is level_of(coords[:])
    for part in (coords[:4], coords[4:8]):
        assert torch.equal(level_of(part).coords, part)
    assert torch.equal(level_of(coords.add_(1)).coords, coords)
