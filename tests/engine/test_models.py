"""MinkUNet, and weights from other engines."""

import hashlib
import itertools
import zlib

import numpy as np
import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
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
    with pytest.raises(ValueError, match=r"needs a convolution of spconv_gs\.nn or a Linear, got SubMConv3d"):
        sg.convert.from_minkowski({"kernel": kernel}, spconv.SubMConv3d(2, 3, 3, bias=False))
    with pytest.raises(ValueError, match="keeps the input's sites at a stride of 1: use SubMConv3d"):
        sg.convert.from_torchsparse({"kernel": kernel}, sg.nn.Conv3d(2, 3, 3, 1, 1, bias=False))
    with pytest.raises(ValueError, match=r"has shape \(3, 3, 3, 2, 3\), but weight needs"):
        sg.convert.from_spconv({"weight": torch.zeros(3, 3, 3, 2, 3)}, layer)


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize(("size", "stride", "dilation"), list(itertools.product((1, 2, 3), (1, 2, 3), (1, 2))))
def test_from_minkowski_refuses_exactly_the_layers_with_other_sites(pool, size, stride, dilation):
    window = size, stride, size // 2 * dilation * (size % 2), dilation
    layer, floored = (
        sg.nn.MaxPool1d(*window, floor=floor) if pool else sg.nn.Conv1d(2, 2, *window, bias=False, floor=floor)
        for floor in (False, True)
    )
    state = {} if pool else {"kernel": torch.ones(size, 2, 2)}
    assert sg.convert.from_minkowski(state, floored).keys() == floored.state_dict().keys()
    alone = [sg.SparseTensor(torch.ones(1, 2), torch.tensor([[0, place]])) for place in range(6)]
    if all(torch.equal(layer(x).coords, floored(x).coords) for x in alone):
        sg.convert.from_minkowski(state, layer)
    else:
        with pytest.raises(ValueError, match="give it floor=True"):
            sg.convert.from_minkowski(state, layer)


def test_spconv_weights_give_the_same_results_once_converted(tmp_path):
    theirs = spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, 1),
        torch.nn.BatchNorm1d(4),
        spconv.SparseConv3d(4, 4, 1),
        spconv.SubMConv3d(4, 5, 3),
        spconv.SparseConv3d(5, 6, 1, 2, record_voxel_count=True),
        spconv.SubMConv3d(6, 2, 1),
    )
    layers = [sg.nn.SubMConv3d(3, 4, 1), sg.nn.BatchNorm(4), sg.nn.Conv3d(4, 4, 1), sg.nn.SubMConv3d(4, 5, 3)]
    ours = torch.nn.Sequential(*layers, sg.nn.Conv3d(5, 6, 1, 2), sg.nn.Linear(6, 2))
    torch.save(theirs.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    with pytest.raises(RuntimeError, match=r"0.weight comes from a size-1 layer.*sg.convert.from_spconv"):
        ours.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"reads its values as \[out, in\]"):
        theirs[0].load_state_dict(ours[0].state_dict())
    ours[4].load_state_dict(theirs[4].state_dict(), strict=False)  # With a stride, both read it alike.
    ours.load_state_dict(sg.convert.from_spconv(state, ours))
    theirs.load_state_dict(sg.convert.from_spconv(state, theirs))
    x = sparse(cloud(90), 3, shape=8)
    want = theirs.to(DEVICE)(spconv.SparseConvTensor(x.features, x.coords, x.shape, 2))
    assert_close(ours.to(DEVICE)(x).features, want.features, 1e-5)


def test_minkunet_starts_from_the_spread_of_its_fan_out():
    layer = sg.models.MinkUNet(4, 2, "14A").encoder[1][0].first.conv
    assert layer.weight.std().item() == pytest.approx((2 / 27 / 64) ** 0.5, rel=0.02)


def stock_checkpoint():
    """With the names and shapes of MinkowskiEngine's MinkUNet14A(2, 3), and values that depend on the names."""
    layers, widths = [("conv0p1s1", "bn0", 125, 2, 32)], [32, 32, 64, 128, 256, 128, 128, 96, 96]
    for n, (before, width) in enumerate(itertools.pairwise(widths)):
        if n < 4:
            layers.append((f"conv{n + 1}p{2**n}s2", f"bn{n + 1}", 8, before, before))
        else:
            layers.append((f"convtr{n}p{2 ** (8 - n)}s2", f"bntr{n}", 8, before, width))
        block, inputs = f"block{n + 1}.0.", before if n < 4 else width + widths[7 - n]
        layers += [(f"{block}conv{k}", f"{block}norm{k}", 27, size, width) for k, size in ((1, inputs), (2, width))]
        layers += [(f"{block}downsample.0", f"{block}downsample.1", inputs, width)] * (inputs != width)
    shapes, state = {"final.kernel": (96, 3), "final.bias": (1, 3)}, {}
    for conv, norm, *shape in layers:
        shapes[f"{conv}.kernel"], state[f"{norm}.bn.num_batches_tracked"] = shape, torch.tensor(1)
        shapes |= {f"{norm}.bn.{name}": shape[-1:] for name in ("weight", "bias", "running_mean", "running_var")}
    for name, shape in shapes.items():
        values = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).random_sample(shape)) - 0.5
        state[name] = values * 2 / shape[-2] ** 0.5 if name.endswith("kernel") else values + name.endswith(("t", "r"))
    return state


def stock_input():
    cells = torch.arange(0, 24**3, 47)
    coords = torch.stack([0 * cells, cells % 12 - 5, cells // 24 % 6, cells // 576 - 9], 1).unique(dim=0)
    return coords[:, 1:3].double().cos(), coords.int()


def test_a_stock_checkpoint_gives_what_minkowski_engine_gave():
    state, x = stock_checkpoint(), sg.SparseTensor(*stock_input()).to(DEVICE)
    with torch.device("meta"):
        model, outer = sg.models.MinkUNet(2, 3, "14A"), torch.nn.ModuleDict({"net": sg.models.MinkUNet(2, None, "14A")})
    model.load_state_dict(sg.convert.from_minkowski(state, model), assign=True)
    outer.load_state_dict(sg.convert.from_minkowski({f"net.{k}": v for k, v in state.items()}, outer), assign=True)
    with torch.no_grad():
        logits, levels = model.to(DEVICE).eval()(x).features, outer.to(DEVICE).eval().net.forward_features(x)
    assert logits.square().mean(0).tolist() == pytest.approx([8.818571724828, 2.52742318972, 2.236343895983], rel=1e-9)
    assert [y.stride[0] for y in levels] == [16, 8, 4, 2, 1]
    assert [y.features.shape[1] for y in levels] == outer.net.feature_channels == [256, 128, 128, 96, 96]
    assert torch.equal(model.head(levels[-1]).features, logits)


def test_a_minkunet_of_bottlenecks_in_four_axes():
    with torch.device("meta"):
        model = sg.models.MinkUNet(2, 3, "50", ndim=4, stem_size=3)
    assert model.feature_channels == [1024, 1024, 512, 384, 384] and model.stem.conv.kernel_size == (3,) * 4
    assert sum(p.numel() for p in model.parameters()) == 74_729_411


def test_depthwise_kernels():
    layer, kernel = sg.nn.SubMConv3d(2, 2, (3, 1, 5), groups=2), tap_values((3, 1, 5), True)[..., 0]
    layer.load_state_dict(sg.convert.from_minkowski({"kernel": kernel, "bias": torch.ones(1, 2)}, layer))
    for channel, x, y, z, _ in itertools.product(*map(range, layer.weight.shape)):
        assert layer.weight[channel, x, y, z, 0] == int(f"{x}{y}{z}{channel}0")
