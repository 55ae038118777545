"""Layers take the arguments of torch's, in torch's order and with torch's meaning, or refuse them."""

import inspect
import itertools

import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close, cloud, sparse


def agree(ours, theirs, dense):
    """On a full grid, in values and in the gradient."""
    dense = dense.to(DEVICE).requires_grad_()
    got, want = ours.to(DEVICE)(sg.SparseTensor.from_dense(dense)).dense(), theirs.double()(dense.cpu().double())
    assert_close(got, want, 1e-5, repr(theirs))
    assert_close(*(torch.autograd.grad(y.square().sum(), dense)[0] for y in (got, want)), 1e-5, repr(theirs))


@pytest.mark.parametrize("name", [name for name in sg.nn.__all__ if hasattr(nn, name) and name != "AvgPool1d"], ids=str)
def test_the_order_of_arguments(name):
    ours, theirs = (
        [each.name for each in inspect.signature(kind).parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        for kind in (getattr(sg.nn, name), getattr(nn, name))
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", ["MaxPool1d", "AvgPool1d"])
def test_ceil_mode(kind):
    for size, stride, padding, length in itertools.product((1, 2, 3), (1, 2, 4), (0, 1), (4, 5, 7)):
        if 2 * padding <= size:
            arguments = (size, stride, padding, *((1, False, True) if kind == "MaxPool1d" else (True, False)))
            with sg.use_backend("reference"):
                agree(getattr(sg.nn, kind)(*arguments), getattr(nn, kind)(*arguments), torch.randn(2, 2, length))


def test_ceil_mode_on_each_back_end_and_back_up(backend):
    agree(sg.nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(2, ceil_mode=True), torch.randn(1, 2, 5, 4))
    x = sg.SparseTensor.from_dense(torch.ones(1, 1, 5, device=DEVICE))
    assert sg.nn.Unpool1d(2)(sg.nn.SumPool1d(2, ceil_mode=True)(x)).features[:, 0].tolist() == [2, 2, 2, 2, 1]


def test_the_divisors_of_an_average():
    for arguments in ((3, 2, 1, True, True, 7), (2, 2, 0, True, True), (3, 2, 1, False, False)):
        agree(sg.nn.AvgPool2d(*arguments), nn.AvgPool2d(*arguments), torch.randn(2, 2, 5, 6))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize(
    ("kind", "size", "dilation", "padding"),
    [
        ("Conv", (3, 4), (2, 3), "same"),
        ("Conv", 2, 2, "same"),
        ("Conv", 3, 1, "valid"),
        ("SubMConv", (3, 4), (2, 1), "same"),
    ],
)
def test_named_padding(kind, size, dilation, padding):
    arguments = (2, 3, size, 1, padding, dilation, 1, False, "zeros", "cpu", torch.float32)
    ours, theirs = getattr(sg.nn, f"{kind}2d")(*arguments), nn.Conv2d(*arguments)
    ours.torch_weight.data.copy_(theirs.weight)
    agree(ours, theirs, torch.randn(2, 2, 6, 7))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sg.nn.AvgPool1d(2, 2, 0, 2), "ceil_mode must be True or False, got 2"),
        (lambda: sg.nn.AvgPool2d(3, 2, 1, False, True), "pass divisor_override=9"),
        (lambda: sg.nn.SumPool1d(2, 2, 0, True), "dilation takes integers, got True"),
        (lambda: sg.nn.MaxPool3d(2, 2, 0, 1, True), "return_indices is not offered"),
        (lambda: sg.nn.SubMConv3d(2, 2, 3, 1, 1, 1, True), "groups takes integers"),
        (lambda: sg.nn.Conv3d(2, 2, 3, padding_mode="reflect"), "padding_mode is 'zeros', got 'reflect'"),
        (lambda: sg.nn.Conv3d(2, 2, 3, 2, "same"), "needs a stride of 1"),
        (lambda: sg.nn.Conv3d(2, 2, 3, 1, "full"), "'same' or 'valid', got 'full'"),
        (lambda: sg.nn.ConvTranspose3d(2, 2, 3, 1, "same"), "must be integers, got 'same'"),
        (lambda: sg.nn.SubMConv1d(2, 2, 3, 1, "valid"), "not torch's 'valid'"),
        (lambda: sg.nn.SubMConv1d(2, 2, 2, 1, "same", 2), "not torch's 'same'"),
        (lambda: setattr(sg.nn.Conv3d(2, 2, 3, 2), "stride", 1), "make a new layer with stride=1"),
        (lambda: setattr(spconv.SubMConv3d(2, 2, 3), "act_type", 1), "act_type is not offered"),
        (lambda: sg.nn.ConvTranspose3d(4, 4, 2, groups=2).torch_weight, "use layer.init_weight"),
    ],
)
def test_what_is_not_offered_is_refused(make, cause):
    with pytest.raises((ValueError, TypeError, AttributeError), match=cause):
        make()


def test_compat_layers_follow_an_assigned_window():
    x = sparse(cloud(40), 2)
    x = spconv.SparseConvTensor(x.features, x.coords, [8] * 3, 2)
    for kind, arguments in ((spconv.SparseConv3d, (2, 2, 3)), (spconv.SparseMaxPool3d, (3,))):
        edited, made = kind(*arguments, 2).to(DEVICE), kind(*arguments, 1, 2, 2).to(DEVICE)
        made.load_state_dict(edited.state_dict())
        edited.stride, edited.padding, edited.dilation = [1] * 3, [2] * 3, [2] * 3
        assert torch.equal(edited(x).dense(), made(x).dense())


@pytest.mark.parametrize(("kind", "groups"), list(itertools.product(("Conv2d", "ConvTranspose2d"), (1, 2, 4))))
def test_initialising_gives_torchs_layer(kind, groups):
    ours, theirs = (getattr(module, kind)(4, 8, (3, 2), groups=groups, bias=False) for module in (sg.nn, nn))
    assert ours.weight.abs().max().item() == pytest.approx(theirs.weight.abs().max().item(), rel=0.15)
    for initialiser in (nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_):
        for fill in (ours.init_weight, lambda initialiser: initialiser(theirs.weight)):
            torch.manual_seed(1)
            fill(initialiser)
        agree(ours, theirs, torch.randn(1, 4, 4, 4))
        ours.cpu(), theirs.float()
    if kind == "Conv2d" or groups != 2:
        for weight in (ours.torch_weight, theirs.weight):
            nn.init.dirac_(weight, groups)
        agree(ours, theirs, torch.randn(1, 4, 4, 4))


def test_the_view_has_torchs_fans():
    layer = sg.nn.SubMConv3d(16, 64, 3)
    nn.init.kaiming_normal_(layer.torch_weight, mode="fan_out")
    assert layer.weight.std().item() == pytest.approx(0.034, rel=0.02)


def test_norms_take_a_momentum():
    dense = torch.randn(2, 3, 5) + 2
    agree(sg.nn.InstanceNorm(3, 0.5, 0.3, True), nn.InstanceNorm1d(3, 0.5, 0.3, True), dense)
    ours, theirs = sg.nn.BatchNorm(3, 0.5, 0.3), nn.BatchNorm1d(3, 0.5, 0.3)
    for momentum in (0.3, 0.9):
        ours.momentum = theirs.momentum = momentum
        agree(ours, theirs, dense)
        assert_close(ours.running_mean, theirs.running_mean, 1e-6)
