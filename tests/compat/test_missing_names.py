"""A name that a drop-in lacks says so, and still looks absent to Python's own tools."""

import importlib.util
import inspect
import pickle
import sys

import pytest

from spconv_gs.compat import aliasing, spconv
from spconv_gs.compat.missing import Missing


def test_an_attribute_names_the_nearest():
    with pytest.raises(AttributeError, match=r"not provide spconv.pytorch.SubmConv3D. .* spconv.pytorch.SubMConv3d$"):
        _ = spconv.pytorch.SubmConv3D
    with pytest.raises(AttributeError, match=r"nearest is spconv.pytorch.utils.PointToVoxel$"):
        _ = spconv.pytorch.PointToVoxel


def test_what_is_known_to_be_absent_has_advice():
    with pytest.raises(AttributeError, match=r"not provide spconv.pytorch.ops.implicit_gemm. Use the layers"):
        _ = spconv.pytorch.ops.implicit_gemm


def test_an_import_of_a_name_keeps_the_message():
    with pytest.raises(ImportError, match=r"not provide spconv.pytorch.conv.SubMConv5d. The nearest is .*SubMConv\dd"):
        from spconv_gs.compat.spconv.pytorch.conv import SubMConv5d  # noqa: F401
    with pytest.raises(ImportError, match=r"not provide spconv.pytorch.SparseSequence. .*SparseSequential"):
        from spconv_gs.compat.pytorch import SparseSequence  # noqa: F401


def test_a_module_names_the_nearest(monkeypatch):
    finder = aliasing._Finder()
    finder.names.add("spconv")
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    monkeypatch.setitem(sys.modules, "spconv", spconv)
    with pytest.raises(ModuleNotFoundError, match=r"not provide spconv.util. The nearest is spconv.utils$") as caught:
        importlib.import_module("spconv.util")
    assert caught.value.name == "spconv.util" and importlib.util.find_spec("spconv.util") is None


def test_tools_see_a_plain_absence():
    class Tensor:
        maps = Missing("Use keys")

    layers = spconv.pytorch
    assert not any(hasattr(owner, name) for owner in (layers, Tensor()) for name in ("maps", "__wrapped__"))
    assert dict(inspect.getmembers(layers))["SubMConv3d"] is pickle.loads(pickle.dumps(layers.SubMConv3d))
    assert inspect.unwrap(layers) is inspect.getmodule(layers) is layers
    with pytest.raises(AttributeError, match=r"not provide Tensor.maps. Use keys"):
        _ = Tensor().maps
