"""The layers whose pickles and state dicts are stored, and how each is called."""

import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv


def native():
    """Each takes 2 channels, and a tensor with the axes that its name ends in, or 3."""
    layers = {}
    for axes in range(1, 5):

        def layer(kind, *args, axes=axes, **kwargs):
            return getattr(sg.nn, f"{kind}{axes}d")(*args, **kwargs)

        of_axes = {
            "SubMConv": layer("SubMConv", 2, 2, 3, dilation=2, groups=2),
            "Conv": layer("Conv", 2, 3, 2, 2, 1, bias=False),
            "floored Conv": layer("Conv", 2, 1, 3, 2, 1, floor=True),
            "ConvTranspose": layer("ConvTranspose", 2, 1, 2, 2, 1, 1),
            "InverseConv": nn.Sequential(layer("Conv", 2, 1, 2, 2), layer("InverseConv", 1, 2, 2, 2)),
            "MaxPool": layer("MaxPool", 2, 2, 1, 2),
            "AvgPool": layer("AvgPool", 2, 2, dilation=2),
            "SumPool": layer("SumPool", 3, 2, 1, floor=True),
            "Unpool": nn.Sequential(layer("AvgPool", 3, 2, 1), layer("Unpool", 3, 2, 1)),
        }
        layers |= {f"{name}{axes}d": module for name, module in of_axes.items()}
    plain = ["GlobalMaxPool", "GlobalAvgPool", "GlobalSumPool", "Dropout", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU"]
    layers |= {name: getattr(sg.nn, name)() for name in [*plain, "Sigmoid", "Tanh"]}
    return layers | {
        "BatchNorm": sg.nn.BatchNorm(2, 1e-3),
        "GroupNorm": sg.nn.GroupNorm(1, 2),
        "InstanceNorm": sg.nn.InstanceNorm(2, affine=True),
        "LayerNorm": sg.nn.LayerNorm(2, eps=0.1),
        "Linear": sg.nn.Linear(2, 3),
        "size 1": sg.nn.SubMConv3d(2, 3, 1),
        "FusedBlock": sg.nn.FusedBlock(sg.nn.SubMConv3d(2, 2, 3, bias=False), sg.nn.BatchNorm(2), sg.nn.SiLU()),
        "network": nn.Sequential(
            sg.nn.FusedBlock(sg.nn.SubMConv3d(2, 2, 3, bias=False), sg.nn.BatchNorm(2), sg.nn.SiLU()),
            sg.nn.Conv3d(2, 3, 2, 2),
            sg.nn.InverseConv3d(3, 2, 2, 2),
            sg.nn.Linear(2, 3),
        ),
    }


def compat():
    layers = {}
    for axes in range(1, 5):

        def layer(kind, *args, axes=axes, **kwargs):
            return getattr(spconv, f"{kind}{axes}d")(*args, **kwargs)

        of_axes = {
            "SubMConv": layer("SubMConv", 2, 1, 3, indice_key="same", algo=spconv.ConvAlgo.Native),
            "SparseConv": layer("SparseConv", 2, 2, 2, 2, 1, record_voxel_count=True),
            "SparseConvTranspose": layer("SparseConvTranspose", 2, 1, 2, 2, dilation=2),
            "SparseInverseConv": spconv.SparseSequential(
                layer("SparseConv", 2, 1, 2, 2, indice_key="down"), layer("SparseInverseConv", 1, 2, 2, "down")
            ),
            "SparseMaxPool": layer("SparseMaxPool", 2),
            "SparseAvgPool": layer("SparseAvgPool", 3, 2, 1),
        }
        layers |= {f"{name}{axes}d": module for name, module in of_axes.items()}
    plain = ["SparseGlobalMaxPool", "SparseGlobalAvgPool", "SparseReLU", "SparseIdentity", "Identity", "ToDense"]
    layers |= {name: getattr(spconv, name)() for name in [*plain, "RemoveGrid"]}
    for name in ("JoinTable", "AddTable"):
        branches = spconv.ConcatTable().add(spconv.SubMConv3d(2, 2, 3)).add(spconv.Identity())
        layers[name] = spconv.SparseSequential(branches, getattr(spconv, name)())
    return layers | {
        "SparseBatchNorm": spconv.SparseBatchNorm(2),
        "SparseSyncBatchNorm": spconv.modules.SparseSyncBatchNorm(2),
        "size 1": spconv.SubMConv3d(2, 3, 1),
        "network": spconv.SparseSequential(
            spconv.SubMConv3d(2, 2, 3, bias=False, indice_key="same"),
            nn.BatchNorm1d(2),
            nn.SiLU(),
            spconv.SparseConv3d(2, 3, 2, 2, indice_key="down"),
            spconv.SparseInverseConv3d(3, 2, 2, "down"),
            nn.Linear(2, 3),
        ),
    }


APIS = {"native": native, "compat": compat}


def input_for(api, name, clouds):
    features, coords = clouds[int(name[-2]) if name[-2].isdigit() else 3]
    kind = sg.SparseTensor if api == "native" else spconv.SparseConvTensor
    return kind(features, coords, [16 if name == "MinkUNet" else 4] * (coords.shape[1] - 1), 2)


def parts(result):
    """A result as plain values."""
    if isinstance(result, torch.Tensor):
        return result.detach(), None, None
    if isinstance(result, sg.SparseTensor):
        return result.features.detach(), result.coords, (result.shape, result.batch_size)
    return result.features.detach(), result.indices, (tuple(result.spatial_shape), result.batch_size)
