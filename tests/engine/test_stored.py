"""What earlier releases stored still opens, and gives the results that it gave. `stored/make.py` made the files."""

from pathlib import Path

import pytest
import torch

import spconv_gs as sg
from helpers import assert_close
from stored.layers import APIS, input_for, parts

RELEASES = ["ec72b75", "ed09846"]
each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture(scope="module", params=RELEASES)
def folder(request):
    return Path(__file__).parents[1] / "stored" / request.param


@pytest.fixture(scope="module")
def expected(folder):
    return torch.load(folder / "expected.pt")


def unpickled(path):
    return torch.load(path, weights_only=False)


def check(result, want, what=""):
    features, coords, bounds = parts(result)
    assert_close(features, want[0], 1e-5, what)
    assert bounds == want[2] and (coords is None or torch.equal(coords, want[1])), what


@each_api
def test_pickled_modules(api, folder, expected):
    layers = unpickled(folder / f"{api}_modules.pt")
    assert layers.keys() == expected[api].keys()
    for name, layer in layers.items():
        check(layer(input_for(api, name, expected["clouds"])), expected[api][name], name)


@each_api
def test_pickled_modules_print_reload_and_train(api, folder, expected):
    for name, layer in unpickled(folder / f"{api}_modules.pt").items():
        assert type(layer).__name__ in repr(layer)
        layer.load_state_dict(layer.state_dict())
        for part in layer.modules():
            getattr(part, "reset_parameters", lambda: None)()
        if list(layer.parameters()):
            layer.train()(input_for(api, name, expected["clouds"])).features.square().sum().backward()
            assert all(parameter.grad is not None for parameter in layer.parameters()), name


@each_api
def test_state_dicts(api, folder, expected):
    layers = APIS[api]()
    for name, state in torch.load(folder / f"{api}_states.pt").items():
        layers[name].eval().load_state_dict(state)
        check(layers[name](input_for(api, name, expected["clouds"])), expected[api][name], name)


def test_the_state_of_minkunet(expected):
    with torch.device("meta"):
        state = sg.models.MinkUNet(2, 3, "14A").state_dict()
    assert {name: tuple(values.shape) for name, values in state.items()} == expected["MinkUNet shapes"]


@each_api
def test_pickled_tensors_can_be_inverted(api, folder, expected):
    tensors, layers = unpickled(folder / f"{api}_tensors.pt"), unpickled(folder / f"{api}_modules.pt")
    check(layers["network"](tensors["input"]), expected[api]["network"])
    check(tensors["coarse"], expected[f"{api} coarse"])
    name = "InverseConv3d" if api == "native" else "SparseInverseConv3d"
    check(layers[name][1](tensors["coarse"]), expected[api][name])


@each_api
def test_optimized_models(api, folder, expected):
    optimized = unpickled(folder / f"{api}_optimized.pt")
    check(optimized(input_for(api, "network", expected["clouds"])), expected[api]["network"])


@each_api
def test_exported_programs(api, folder, expected, caplog):
    if torch.__version__ < tuple(map(int, expected["torch"].split(".")[:2])):
        pytest.skip(f"torch {expected['torch']} exported it, and torch does not promise to read later formats")
    # Torch logs that it unpickled the example inputs, in a malformed record on which pytest would raise.
    caplog.set_level("ERROR", "torch._export.serde.serialize")
    run = torch.export.load(folder / f"{api}_program.pt2").module()
    check(run(input_for(api, "network", expected["clouds"])), expected[api]["network"])


def test_a_pickled_voxeliser(folder, expected):
    points, want = expected["voxeliser"]
    torch.testing.assert_close(unpickled(folder / "voxeliser.pt")(points), want, rtol=0, atol=0)
