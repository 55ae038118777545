"""Which libraries `install` stands in for, in a program and in the processes that it starts."""

import json
import os
import sys

import pytest

from processes import finish
from spconv_gs import compat
from spconv_gs.compat import aliasing


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages, and this process as it was afterwards."""
    loaded = dict(sys.modules)

    def foreign():
        return [
            name for name in sys.modules if name.startswith(("spconv.", "Minkowski", "flex_gemm")) or name == "spconv"
        ]

    for name in foreign():
        del sys.modules[name]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.setattr(aliasing._FINDER, "names", set())
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    yield tmp_path
    for name in foreign():
        del sys.modules[name]
    sys.modules.update(loaded)


def home_of(name):
    return __import__(name).__name__


def test_the_default_leaves_an_installed_library_but_not_a_mere_folder(site):
    (site / "flex_gemm.py").touch()
    (site / "MinkowskiEngine").mkdir()
    compat.install()
    compat.install()
    assert list(map(home_of, aliasing.DROP_INS)) == [
        "spconv_gs.compat.spconv",
        "spconv_gs.compat.minkowski",
        "flex_gemm",
    ]
    with pytest.raises(RuntimeError, match=r"flex_gemm is already imported, from .*flex_gemm\.py"):
        compat.install("flex_gemm")


def test_a_name_replaces_that_library_alone(site):
    for name in aliasing.DROP_INS:
        (site / f"{name}.py").touch()
    with pytest.raises(ValueError, match=r"no drop-in named 'flexgemm'.*'MinkowskiEngine', 'flex_gemm'"):
        compat.install("spconv", "flexgemm")
    compat.install("flex_gemm")
    sys.path.insert(0, str(site))
    assert list(map(home_of, aliasing.DROP_INS)) == ["spconv", "MinkowskiEngine", "spconv_gs.compat.flex_gemm"]


PROGRAM = """
import json, multiprocessing, sys
import torch
from torch import distributed, nn

def rank(number, store):
    from flex_gemm.ops.spconv.submanifold_conv3d import sparse_submanifold_conv3d
    from spconv.modules import SparseSequential
    import spconv

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.old = SparseSequential(spconv.SubMConv3d(2, 2, 3))
            self.weight = nn.Parameter(torch.randn(2, 3, 3, 3, 2))

        def forward(self, seed):
            torch.manual_seed(seed)
            coords = (torch.rand(1, 4, 4, 4) < 0.5).nonzero().int()
            x = self.old(spconv.SparseConvTensor(torch.randn(len(coords), 2), coords, [4, 4, 4], 1))
            return sparse_submanifold_conv3d(x.features, coords, (1, 2, 4, 4, 4), self.weight)[0].square().sum()

    distributed.init_process_group("gloo", f"file://{store}", rank=number, world_size=2)
    shared = nn.parallel.DistributedDataParallel(net := Net())
    want = torch.autograd.grad((net(0) + net(1)) / 2, [*net.parameters()])
    shared(number).backward()
    error = max(float((p.grad - w).norm() / w.norm()) for p, w in zip(net.parameters(), want))
    distributed.destroy_process_group()
    return error, "spconv_gs.compat.minkowski" in sys.modules

if __name__ == "__main__":
    unused = "spconv_gs.compat.flex_gemm" not in sys.modules
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        other = pool.apply_async(rank, (1, sys.argv[1]))
        print(json.dumps([unused, rank(0, sys.argv[1]), other.get()]))
"""


def test_a_spawned_rank_trains_on_drop_ins_that_load_at_their_import(tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "MinkowskiEngine.py").touch()
    printed = finish("-m", "spconv_gs.compat", script, tmp_path / "store", log=tmp_path / "log").splitlines()
    assert (
        printed[0] == "spconv_gs: leaving the installed MinkowskiEngine in use: --install MinkowskiEngine replaces it"
    )
    unused, *ranks = json.loads(printed[-1])
    assert unused and all(error < 1e-5 and not loaded for error, loaded in ranks)
