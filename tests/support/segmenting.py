"""Running the segmentation example, and small inputs for it."""

import lzma
import re
from pathlib import Path

import numpy as np
import pytest

laspy = pytest.importorskip("laspy", reason="the example needs laspy")

import spconv_gs as sg  # noqa: E402
from spconv_gs.segmentation import cli, synthetic  # noqa: E402

STORED = Path(__file__).parents[1] / "stored/segmentation"
SCENE = STORED / "scene.laz"


def run(*arguments):
    cli.main([str(argument) for argument in arguments])


def refused(message, *arguments):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)


def training(data, out, *options, steps=2):
    return "train", "--train", data, "--out", out, "--steps", steps, "--points", 2000, *options


def stored_model(path, version=1):
    """A model file that an earlier release wrote, trained on `SCENE`."""
    path.write_bytes(lzma.decompress((STORED / f"v{version}.pt.xz").read_bytes()))
    return path


def small_scene(path, points=2000, seed=0, **conversion):
    las = synthetic.scene(seed)
    las.points = las.points[:points]
    las = laspy.convert(las, **conversion)
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return las


def predicted(model, folder, cloud, *options, suffix=".npz"):
    sg.io.write_points(folder / f"in{suffix}", cloud)
    run("predict", model, folder / f"in{suffix}", folder / f"out{suffix}", "--overwrite", *options)
    return sg.io.read_points(folder / f"out{suffix}")


def scores(printed):
    """The IoU column of a table of scores."""
    return np.array(re.findall(r"^\S+ +\d+ +(\d\.\d+)$", printed, re.MULTILINE), float)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
