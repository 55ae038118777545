"""Compares a model that is optimized in place with its plain twin, in training."""

import copy

import torch

import spconv_gs as sg
from helpers import DEVICE, assert_close
from networks import settled
from optimizing import assert_same


def pair(net):
    net = settled(net).train()
    return net, sg.optimize(copy.deepcopy(net), inplace=True)


def loss_of(result):
    features = getattr(result, "features", result).float()
    return (features * torch.linspace(1, 2, features.numel(), device=DEVICE).view_as(features)).sin().sum()


def assert_trained_alike(net, fast, train, tolerance=2e-4):
    torch.manual_seed(1)
    with sg.use_backend("reference"):
        want = train(net)
    torch.manual_seed(1)
    assert_close(train(fast), want, tolerance, "the loss")
    gradients = [[p.grad.flatten() for p in each.parameters() if p.grad is not None] for each in (fast, net)]
    assert_close(*map(torch.cat, gradients), tolerance, "the gradient")
    assert_same(list(fast.buffers()), list(net.buffers()), tolerance)


def step_on(*xs, **others):
    """All forward passes come before the backward one."""

    def train(net):
        loss = sum(loss_of(net(x, **others)) for x in xs)
        loss.backward()
        return loss

    return train


def features_on(x):
    """The loss is a sum that nearly cancels, so it would magnify rounding."""

    def train(net):
        loss_of(y := net(x)).backward()
        return getattr(y, "features", y)

    return train
