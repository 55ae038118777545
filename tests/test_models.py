"""MinkUNet, and weights from other engines."""

import hashlib
import itertools

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, needs_gpu, sparse


@pytest.mark.parametrize(
    ("variant", "parameters", "layout"),
    [("14", 11_584_852, "19c52e764c38"), ("18", 21_708_244, "f883c8bd8172"), ("34C", 37_860_052, "75b30434536a")],
)
def test_stored_state_dicts_keep_their_layout(variant, parameters, layout):
    with torch.device("meta"):
        model = sg.models.MinkUNet(4, 20, variant)
    entries = repr([(name, tuple(value.shape)) for name, value in model.state_dict().items()])
    assert (sum(p.numel() for p in model.parameters()), hashlib.sha256(entries.encode()).hexdigest()[:12]) == (
        parameters,
        layout,
    )


def test_minkunet_learns_under_autocast():
    model, x = sg.models.MinkUNet(3, 2, "14A").to(DEVICE), sparse(cloud(150, (40, 20, 2), shift=-9), 3)
    labels, optimizer, losses = (x.features[:, 0] > 0).long(), torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(4):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = model(x)
            losses.append(torch.nn.functional.cross_entropy(y.features, labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert torch.equal(y.coords, x.coords) and losses[-1] < losses[0] / 2
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_minkunet_on_an_empty_cloud():
    model = sg.models.MinkUNet(3, 2, "14A").to(DEVICE)
    y = model(sparse(cloud(0), 3)).features
    y.sum().backward()
    assert y.shape == (0, 2) and not any(parameter.grad.any() for parameter in model.parameters())


@needs_gpu
def test_minkunet_matches_float64_and_repeats_bitwise():
    model, x = sg.models.MinkUNet(4, 5, "14A").to(DEVICE).eval(), sparse(cloud(20_000, (120, 120, 4)), 4)

    def run(dtype):
        y = model.to(dtype)(sg.SparseTensor(x.features.to(dtype), x.coords)).features
        return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    first = run(torch.float32)
    assert all(map(torch.equal, first, run(torch.float32)))
    for got, want in zip(first, run(torch.float64), strict=True):
        assert_close(got, want, 5e-3)


def tap_values(size, first_axis_fastest):
    """A [taps, 2, 3] kernel in another engine's order, whose entries spell (x, y, z, in, out) in decimal digits."""
    taps = itertools.product(*map(range, size[::-1] if first_axis_fastest else size))
    taps = [tap[::-1] if first_axis_fastest else tap for tap in taps]
    return torch.tensor([[[int(f"{x}{y}{z}{i}{o}") for o in range(3)] for i in range(2)] for x, y, z in taps]).float()


@pytest.mark.parametrize("size", [(3, 3, 3), (2, 2, 2), (3, 1, 5), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("source", ["minkowski", "torchsparse"])
def test_converted_weights_keep_their_taps(source, size):
    model = torch.nn.Sequential(sg.nn.SubMConv3d(2, 3, size), sg.nn.BatchNorm(3), sg.nn.Linear(3, 4, bias=False))
    minkowski, norm = source == "minkowski", torch.nn.BatchNorm1d(3)
    norm(torch.randn(9, 3))
    state = {f"1.{'bn.' * minkowski}{name}": value for name, value in norm.state_dict().items()}
    state["0.kernel"] = tap_values(size, minkowski or size[0] % 2).squeeze(0)
    state["0.bias"] = torch.arange(3.0).view((1, 3) if minkowski else 3)
    state["2.kernel"] = torch.randn(3, 4)
    model.load_state_dict(getattr(sg.convert, f"from_{source}")(state, model))
    for o, x, y, z, i in itertools.product(*map(range, model[0].weight.shape)):
        assert model[0].weight[o, x, y, z, i] == int(f"{x}{y}{z}{i}{o}")
    assert model[0].bias.tolist() == [0, 1, 2] and torch.equal(model[1].bn.running_mean, norm.running_mean)
    assert torch.equal(model[2].weight, state["2.kernel"].T)


def test_converters_refuse_what_does_not_fit():
    layer, kernel = sg.nn.SubMConv3d(2, 3, 3, bias=False), torch.zeros(27, 2, 3)
    with pytest.raises(ValueError, match=r"shape \(27, 3, 2\), but weight needs one of shape \(27, 2, 3\)"):
        sg.convert.from_minkowski({"kernel": kernel.mT}, layer)
    with pytest.raises(ValueError, match="nothing for weight"):
        sg.convert.from_torchsparse({}, layer)
    with pytest.raises(ValueError, match=r"no place for.*: bias"):
        sg.convert.from_torchsparse({"kernel": kernel, "bias": kernel[0, 0]}, layer)
    with pytest.raises(ValueError, match=r"has padding \(0, 0, 0\).*padding \(1, 1, 1\)"):
        sg.convert.from_minkowski({"kernel": kernel}, sg.nn.Conv3d(2, 3, 3, 2, bias=False, floor=True))
