"""Stores what users store, with its results: `python tests/stored/make.py FOLDER`, once for each release."""

import sys
from pathlib import Path
from unittest import mock

import torch
from layers import APIS, input_for, parts

import spconv_gs as sg
from spconv_gs.compat.pytorch.utils import PointToVoxel
from spconv_gs.models import minkunet


def cloud(axes):
    cells = torch.randperm(2 * 4**axes)[: 3 + 3 * axes]
    return torch.randn(len(cells), 2), torch.stack(torch.unravel_index(cells, (2, *[4] * axes)), 1).int()


def as_if_trained(module):
    for name, values in module.state_dict().items():
        if values.is_floating_point() and values.ndim == 1:
            values.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.2, 0.5)))
    return module.eval()


def narrow_minkunet():
    widths = {"_STEM_WIDTH": 1, "_ENCODER_WIDTHS": (1, 2, 3, 4), "_DECODER_WIDTHS": {"14A": (2, 2, 2, 2)}}
    with mock.patch.multiple(minkunet, **widths):
        return as_if_trained(sg.models.MinkUNet(2, 3, "14A"))


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    clouds = {axes: cloud(axes) for axes in range(1, 5)}
    expected = {"clouds": clouds, "torch": str(torch.__version__)}
    for api, make_layers in APIS.items():
        layers = {name: as_if_trained(layer) for name, layer in make_layers().items()}
        torch.save({name: layer.state_dict() for name, layer in layers.items()}, folder / f"{api}_states.pt")
        if api == "native":
            layers["MinkUNet"] = narrow_minkunet()
        expected[api] = {name: parts(layer(input_for(api, name, clouds))) for name, layer in layers.items()}
        torch.save(layers, folder / f"{api}_modules.pt")

        x, network = input_for(api, "network", clouds), layers["network"]
        with torch.no_grad():
            coarse = layers["InverseConv3d" if api == "native" else "SparseInverseConv3d"][0](x)
        torch.save({"input": x, "coarse": coarse}, folder / f"{api}_tensors.pt")
        expected[f"{api} coarse"] = parts(coarse)

        optimized = sg.optimize(network)
        optimized(x)
        torch.save(optimized, folder / f"{api}_optimized.pt")

        rows = torch.export.Dim("rows", min=2)
        program = torch.export.export(network, (x,), dynamic_shapes=([{0: rows}, {0: rows}],), strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths of the checkout.
        torch.export.save(program, folder / f"{api}_program.pt2")

    voxeliser, points = PointToVoxel([0.5, 0.5], [0, 0, 1, 1], 3, 3, 2), torch.rand(9, 3)
    torch.save(voxeliser, folder / "voxeliser.pt")
    expected["voxeliser"] = points, voxeliser(points)
    state = sg.models.MinkUNet(2, 3, "14A").state_dict()
    expected["MinkUNet shapes"] = {name: tuple(values.shape) for name, values in state.items()}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
