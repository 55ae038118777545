"""What earlier releases stored still opens, and gives the results that it gave. `stored/make.py` made the files."""

import copy
import io
import pickle
import pickletools
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import assert_close
from processes import finish
from spconv_gs.compat.utils import Point2VoxelCPU2d, VoxelGeneratorV2
from stored.layers import APIS, input_for, parts

STORED = Path(__file__).parents[1] / "stored"
RELEASES = ["ec72b75", "ed09846"]
ENTRY = "spconv_gs.serialization rebuild"
each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture(scope="module", params=RELEASES)
def folder(request):
    return STORED / request.param


@pytest.fixture(scope="module")
def expected(folder):
    return torch.load(folder / "expected.pt")


def unpickled(path):
    return torch.load(path, weights_only=False)


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def names_in(thing):
    """The classes and functions that its pickle looks up, besides those of torch, NumPy and Python."""
    steps = pickletools.genops(zipfile.ZipFile(saved(thing)).read("archive/data.pkl"))
    others = ("torch", "numpy", "collections", "__builtin__", "_codecs")
    return {name for step, name, _ in steps if step.name == "GLOBAL" and not name.startswith(others)}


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


def test_models_and_tensors_of_the_later_apis():
    stored = unpickled(STORED / "drop_ins.pt")
    assert len(stored) == 3 and names_in(stored) == {ENTRY}
    for model, x, want in stored:
        assert_close(model(x).features, want, 1e-5)


def test_a_pickled_voxeliser(folder, expected):
    points, want = expected["voxeliser"]
    torch.testing.assert_close(unpickled(folder / "voxeliser.pt")(points), want, rtol=0, atol=0)


def test_a_process_that_has_not_imported_the_package_opens_them(tmp_path):
    files = [str(STORED / "ec72b75" / f"compat_{name}.pt") for name in ("modules", "optimized", "tensors")]
    code = f"import torch; print([len(str(torch.load(path, weights_only=False))) > 0 for path in {files}])"
    assert "[True, True, True]" in finish("-c", code, log=tmp_path / "log")


def test_every_public_class_is_stored_by_its_kind():
    modules = [module for name, module in sys.modules.items() if name.startswith("spconv_gs.")]
    classes = {cls for module in modules for cls in vars(module).values() if isinstance(cls, type)}
    # The commands store state dicts alone.
    library = re.compile(r"spconv_gs\.(?!segmentation|benchmarks)")
    layers = {cls for cls in classes if issubclass(cls, nn.Module) and library.match(cls.__module__)}
    # What has subclasses of ours is a base, which nobody makes.
    made = [cls for cls in layers if not layers & set(cls.__subclasses__()) and cls.__name__[0] != "_"]
    assert len(made) > 80 and [cls for cls in made if names_in(cls.__new__(cls)) != {ENTRY}] == []


@pytest.mark.parametrize("make", [lambda *box: VoxelGeneratorV2(*box, 2), lambda *box: Point2VoxelCPU2d(*box, 2, 3, 2)])
def test_the_voxelisers_for_arrays(make):
    voxeliser = make([0.5, 0.5], [0, 0, 1, 2])
    assert names_in(voxeliser) == {ENTRY}
    np.testing.assert_equal(unpickled(saved(voxeliser)).grid_size, voxeliser.grid_size)


class OwnConv(sg.nn.SubMConv3d):
    pass


class OwnCompatConv(spconv.SparseConv3d):
    pass


class OwnTensor(spconv.SparseConvTensor):
    pass


def doubled(layer, inputs, y):
    return y.with_features(y.features * 2)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda thing: unpickled(saved(thing)), lambda thing: pickle.loads(pickle.dumps(thing))]
)
def test_subclasses_cycles_shared_parameters_and_hooks(clone):
    model = nn.Sequential(sg.nn.SubMConv3d(2, 2, 3), OwnConv(2, 2, 3), sg.nn.ReLU())
    model[1].weight = model[0].weight
    model[0].register_forward_hook(doubled)
    model[0].around = [model, model[0]]
    other = clone(model[0]).around[0]
    assert [type(layer) for layer in other] == [type(layer) for layer in model] and other[0].around[1] is other[0]
    assert other[1].weight is other[0].weight is not model[0].weight
    x = sg.SparseTensor(torch.randn(2, 2), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]))
    assert torch.equal(other[:2](x).features, model[:2](x).features)


def test_a_parametrized_layer_is_copied_and_stored_as_torchs_are():
    layer = parametrize.register_parametrization(sg.nn.SubMConv3d(2, 2, 3), "weight", nn.Tanh())
    other = copy.deepcopy(layer)
    assert parametrize.is_parametrized(other) and torch.equal(other.weight, layer.weight)
    with pytest.raises(RuntimeError, match="Serialization of parametrized modules is only supported through state"):
        saved(layer)
    assert names_in(parametrize.remove_parametrizations(layer, "weight")) == {ENTRY}


def test_a_kind_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"holds a nn\.Attention, which this spconv_gs does not have: upgrade it"):
        sg.serialization.rebuild(1, "nn.Attention")
