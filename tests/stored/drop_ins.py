"""Stores a model, its input and its result for the later APIs: `python tests/stored/drop_ins.py FILE`."""

import sys

import torch

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
import spconv_gs.compat.spconv as spconv_1


def cases():
    coords, features = (torch.rand(2, 4, 4, 4) < 0.2).nonzero().int(), lambda: torch.randn(len(coords), 2)
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    yield (
        torch.nn.Sequential(
            ME.MinkowskiConvolution(2, 3, kernel_generator=cross, bias=True, dimension=3),
            ME.MinkowskiBatchNorm(3),
            ME.MinkowskiMaxPooling(2, 2, dimension=3),
            ME.MinkowskiChannelwiseConvolution(3, 3, dimension=3),
            ME.MinkowskiConvolutionTranspose(3, 2, 2, 2, dimension=3),
            ME.MinkowskiReLU(),
        ),
        ME.SparseTensor(features(), coords),
    )
    yield (
        spconv_1.SparseSequential(spconv_1.SubMConv3d(2, 3, 3, indice_key="a"), spconv_1.SparseConv3d(3, 2, 2, 2)),
        spconv_1.SparseConvTensor(features(), coords, [4, 4, 4], 2),
    )
    yield (
        sg.nn.Sequential(sg.nn.SubMConv3d(2, 3, 3, taps="cross"), torch.nn.Tanh()),
        sg.SparseTensor(features(), coords),
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save([(model.eval(), x, model(x).features.detach()) for model, x in cases()], sys.argv[1])
