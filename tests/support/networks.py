"""Small networks written as users write them, in both APIs."""

import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud

SHAPE = (21, 18)


class NativeBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (sg.nn.SubMConv2d(channels, channels, 3, bias=bias) for bias in (True, False))
        self.first_norm, self.second_norm = sg.nn.BatchNorm(channels), nn.BatchNorm1d(channels)

    def forward(self, x):
        y = self.first_norm(self.first(x))
        y = self.second(y.with_features(nn.functional.leaky_relu(y.features, 0.1)))
        return y.with_features((self.second_norm(y.features) + x.features).relu())


class NativeUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(sg.nn.SubMConv2d(4, 16, 3), sg.nn.BatchNorm(16), sg.nn.ReLU())
        self.deep = nn.Sequential(
            sg.nn.Conv2d(16, 16, 2, stride=2),
            NativeBlock(16),
            sg.nn.Conv2d(16, 16, 3, stride=2, padding=1),
            sg.nn.GELU(),
            sg.nn.InverseConv2d(16, 16, 3, stride=2, padding=1),
            sg.nn.InverseConv2d(16, 16, 2, stride=2),
        )
        self.head = nn.Sequential(sg.nn.Linear(32, 16, bias=False), sg.nn.BatchNorm(16), sg.nn.Linear(16, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(sg.cat([self.deep(x) + x, x]))


class CompatBlock(spconv.SparseModule):
    def __init__(self, channels, key):
        super().__init__()
        self.conv, self.norm = spconv.SubMConv2d(channels, channels, 3, indice_key=key), nn.BatchNorm1d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv(x)
        features = self.norm(y.features)
        features += x.features
        return y.replace_feature(self.relu(features))


class CompatUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(spconv.SubMConv2d(4, 16, 3, indice_key="a"), nn.BatchNorm1d(16), nn.ReLU())
        self.deep = spconv.SparseSequential(
            spconv.SparseConv2d(16, 16, 2, 2, indice_key="half"),
            CompatBlock(16, "b"),
            spconv.SparseConv2d(16, 16, 2, 2, indice_key="quarter"),
            CompatBlock(16, "c"),
            spconv.SparseInverseConv2d(16, 16, 2, indice_key="quarter"),
            spconv.SparseInverseConv2d(16, 16, 2, indice_key="half"),
        )
        self.head = spconv.SubMConv2d(16, 5, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.deep(x) + x)


def settled(net):
    """With running statistics and affine terms that a wrong fold would show."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d):
            for tensor in (module.running_var, module.weight.data):
                tensor.uniform_(0.5, 2)
            for tensor in (module.running_mean, module.bias.data):
                tensor.normal_(0, 0.3)
    return net.to(DEVICE).eval()


def scene(api, rows, shape=SHAPE, batch=2, **options):
    coords = cloud(rows, shape, batch, seed=rows, **options)
    features = torch.randn(len(coords), 4, device=DEVICE)
    if api == "compat":
        return spconv.SparseConvTensor(features, coords, shape, batch)
    return sg.SparseTensor(features, coords, shape)


U_NETS = {"native": NativeUNet, "compat": CompatUNet}
