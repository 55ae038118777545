"""Bad input raises an error that names the cause and the values."""

import pytest
import torch

import kernel_maps
import spconv_gs as sg
from helpers import DEVICE, cloud, make_layer, needs_torchscript, sparse
from oracle import cube


def convolve(coords, **bounds):
    return make_layer("Conv", 2, 2, cube(2, 2))(sparse(torch.tensor(coords, device=DEVICE), 2, **bounds))


@pytest.mark.parametrize(
    ("coords", "bounds", "message"),
    [
        ([[0, 1, 2, 8]], {"shape": (8, 8, 8)}, r"\(1, 2, 8\), outside shape \(8, 8, 8\)"),
        ([[0, -1, 2, 3]], {"shape": (8, 8, 8)}, r"from \(-1, 2, 3\).*outside shape"),
        ([[2, 1, 2, 3]], {"batch_size": 2}, "sample 2, outside batch_size 2"),
        ([[-1, 1, 2, 3]], {}, "sample and cannot be negative, got -1"),
        ([[0, 0, 0, 0], [0, 2**21, 2**21, 2**21]], {}, r"too large for 64-bit keys.*2097152.*2\^62"),
        ([[0, -(2**63), 0, 0], [0, 2**63 - 1, 5, 5]], {}, "too large for 64-bit keys"),
        ([[0, 2**62, 0, 0]], {}, r"4611686018427387904.*limit is \+-2\^61"),
        ([[0, 0, 0, 0]], {"shape": (1, 8, 8)}, r"kernel_size=\(2, 2, 2\).*does not fit a grid of shape \(1, 8, 8\)"),
        ([[0, 0, 0, 0]], {"shape": (8, 8)}, r"shape must have one value for each of 3 axes, got \(8, 8\)"),
        ([[0, 0, 0]], {}, "3-d layer needs coords of 4 columns.*got 3"),
        ([[0] * 6], {}, r"1 to 4 axes, got shape \(1, 6\)"),
    ],
)
def test_bad_coordinates(backend, coords, bounds, message):
    with pytest.raises(ValueError, match=message):
        convolve(coords, **bounds)


def test_a_transposed_layer_may_not_outgrow_the_keys(backend):
    x = sparse(torch.tensor([[0, 0, 0, 0], [0, 2**20, 2**20, 2**20]], device=DEVICE), 2)
    with pytest.raises(ValueError, match="too large for 64-bit keys"):
        make_layer("ConvTranspose", 2, 2, cube(2, 2))(x)


def test_mismatched_tensors():
    coords, features = cloud(5), torch.ones(5, 4, device=DEVICE)
    with pytest.raises(TypeError, match=r"integers.*torch\.float32"):
        sg.SparseTensor(features, coords.float())
    with pytest.raises(TypeError, match=r"integers.*torch\.float64"):
        kernel_maps.build(coords.double(), 3)
    with pytest.raises(TypeError, match=r"coords must be a torch\.Tensor, got ndarray"):
        sg.SparseTensor(features, coords.cpu().numpy())
    with pytest.raises(ValueError, match="4 rows but coords have 5"):
        sg.SparseTensor(features[:4], coords)
    with pytest.raises(ValueError, match="4 rows but coords have 5"):
        sg.SparseTensor(features, coords).with_features(features[:4])
    with pytest.raises(ValueError, match=r"\[rows, channels\], got shape \(5,\)"):
        sg.SparseTensor(features[:, 0], coords)
    with pytest.raises(ValueError, match=f"device meta but coords are on {DEVICE}"):
        sg.SparseTensor(features.to("meta"), coords)


def test_mismatched_layers():
    x, layer = sparse(cloud(5), 4), make_layer("SubMConv", 4, 4, cube(3))
    for wrong in (make_layer("SubMConv", 3, 4, cube(3)), sg.nn.BatchNorm(3), sg.nn.Linear(3, 4), sg.nn.GroupNorm(1, 3)):
        with pytest.raises(ValueError, match="takes 3 channels but the features have 4"):
            wrong(x)
    with pytest.raises(TypeError, match=r"dtype torch\.float16 but the weight has torch\.float32"):
        layer(x.to(torch.float16))
    with pytest.raises(TypeError, match=r"floating-point dtype, got torch\.int64"):
        layer(x.to(torch.int64))
    for wrong in (layer, sg.nn.ReLU(), sg.nn.MaxPool3d(2)):
        with pytest.raises(TypeError, match="takes a SparseTensor, got Tensor"):
            wrong(x.features)
    layer.weight.data = layer.weight.data[:, :2]
    with pytest.raises(ValueError, match=r"kernel \(3, 3, 3\).*got shape \(4, 2, 3, 3, 4\)"):
        layer(x)
    with pytest.raises(ValueError, match=f"device {DEVICE} but the weight is on meta"):
        sg.nn.SubMConv3d(4, 4, 3, device="meta")(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sg.nn.SubMConv3d(4, 4, 3, stride=2), r"stride must be 1, got \(2, 2, 2\)"),
        (lambda: sg.nn.SubMConv3d(4, 4, 3, padding=2), r"always centred.*\(1, 1, 1\), got \(2, 2, 2\)"),
        (lambda: sg.nn.SubMConv3d(4, 4, 3, floor=True), "not of a submanifold one"),
        (lambda: sg.nn.Conv3d(4, 4, 0), r"kernel_size must lie between 1 and.*\(0, 0, 0\)"),
        (lambda: sg.nn.Conv3d(4, 4, 21), "9261 offsets; the limit is 8192"),
        (lambda: sg.nn.Conv3d(4, 4, 2.5), "must be an integer or 3 integers, got 2.5"),
        (lambda: sg.nn.Conv3d(0, 4, 2), "in_channels must lie between 1"),
        (lambda: sg.nn.Conv3d(4, 6, 2, groups=4), "groups=4 must divide in_channels=4 and out_channels=6"),
        (lambda: sg.nn.ConvTranspose3d(4, 4, 2, 2, output_padding=2), "must be smaller than stride"),
        (lambda: sg.models.MinkUNet(4, 4, "51"), "34C.*got '51'"),
        (lambda: kernel_maps.build(cloud(3), 3, submanifold=True, transposed=True), "not both"),
        (lambda: kernel_maps.build(cloud(3), 3).pairs(27), "offset 27 is outside this map's 27"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        make()


def test_an_inverse_layer_needs_its_partner():
    x, up = sparse(cloud(9), 4), make_layer("InverseConv", 4, 4, cube(2, 2))
    with pytest.raises(ValueError, match="comes from given coordinates"):
        up(x)
    with pytest.raises(ValueError, match="comes from a transposed convolution"):
        up(make_layer("ConvTranspose", 4, 4, cube(2, 2))(x))
    with pytest.raises(ValueError, match=r"has kernel_size=\(2, 2, 2\).*had kernel_size=\(3, 3, 3\)"):
        up(make_layer("Conv", 4, 4, cube(3, 2))(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_edited_coordinates_never_meet_a_stale_map(mode):
    with mode():
        coords, layer = cloud(30), make_layer("SubMConv", 4, 4, cube(3))
        x = sparse(coords, 4)
        want = layer(x).features
        coords.zero_()
        assert torch.equal(layer(x).features, want)
        x.coords[:, 1] += 1
        with pytest.raises(RuntimeError, match="edited in place"):
            layer(x)


def test_an_edit_before_backward_leaves_the_gradient_right():
    x, layer = sparse(cloud(30), 4), make_layer("Conv", 4, 4, cube(2, 2))
    (want,) = torch.autograd.grad(layer(sg.SparseTensor(x.features, x.coords)).features.sum(), x.features)
    y = layer(x)
    x.coords.zero_()
    y.coords.zero_()
    assert torch.equal(torch.autograd.grad(y.features.sum(), x.features)[0], want)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_is_refused(backend):
    x, layer = sparse(cloud(9), 4), make_layer("SubMConv", 4, 4, cube(3)).requires_grad_(False)
    layer(x)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(
            lambda features, coords: layer(sg.SparseTensor(features, coords)).features, (x.features, x.coords)
        )
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda features: layer(x.with_features(features)).features, x.features)
