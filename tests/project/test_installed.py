"""The package as a stranger gets it: built, installed elsewhere, and run from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from processes import ROOT
from segmenting import SCENE, scores, stored_model

pytest.importorskip("hatchling", reason="building needs the extra `dev`")

CHECK = """
import sys, torch, kernel_maps, spconv_gs as sg
from spconv_gs import compat
from spconv_gs.backends.jit.build import sources_of

assert all(str(path).startswith(sys.argv[1]) for path in (sg.__file__, kernel_maps.__file__, sources_of("cpu")))
x, _ = sg.voxelize(torch.rand(300, 3), torch.randn(300, 4), 0.05)
model = sg.models.MinkUNet(4, 5, "14A").eval()
with sg.use_backend("reference"):
    want = model(x).features
with sg.use_backend("cpu"):
    torch.testing.assert_close(model(x).features, want)
compat.install()
import spconv.pytorch

assert spconv.pytorch.SubMConv3d.__module__.startswith("spconv_gs")
"""


def python(*arguments, cwd, first=(), **variables):
    """Without the checkout on its path. The rest of PYTHONPATH stays, as some stacks lie there."""
    others = [each for each in os.getenv("PYTHONPATH", "").split(os.pathsep) if each and Path(each).resolve() != ROOT]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([*first, *others])} | variables
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, folder):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", folder, source, cwd=ROOT)
    return files_in(folder)


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    found = (path for path in found if "__pycache__" not in path.parts and path.parts[0] != "bin")
    return {path.as_posix() for path in found if "dist-info" not in path.parts[0]}


def test_a_wheel_built_from_the_sdist_runs_a_network_natively_and_has_the_commands(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*-py3-none-any.whl")
    places = {"kernel_maps": "kernel_maps", "spconv_gs": "spconv_gs", "csrc": "spconv_gs/csrc"}
    sources = {f"{place}/{name}" for folder, place in places.items() for name in files_in(ROOT / folder)}
    assert install(wheel, site) == sources > {"spconv_gs/py.typed", "kernel_maps/py.typed"}
    installed = {"cwd": tmp_path, "first": [str(site)], "SPCONV_GS_CACHE": str(tmp_path / "cache")}
    python("-c", CHECK, site, **installed)
    assert list((tmp_path / "cache").rglob("*.so"))
    released = stored_model(tmp_path / "released.pt")
    assert scores(python(site / "bin/spconv-gs", "segmentation", "score", released, SCENE, **installed)).size


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_the_native_sources(tmp_path):
    assert {"spconv_gs/py.typed", "spconv_gs/csrc/cpu/api.h"} < install(f"git+{ROOT.as_uri()}", tmp_path)
