"""Time `spconv-gs segmentation predict` on ever larger clouds, made by laying copies of some scans side by side."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import spconv_gs as sg
from spconv_gs.benchmarks import measure
from spconv_gs.segmentation import checkpoint, features, files, folders, prediction
from spconv_gs.segmentation.network import Segmenter

_FIELDS = ("intensity", "return_number", "number_of_returns")


def tiled(scans: list[files.Cloud], points: int) -> sg.io.PointCloud:
    xyz = np.concatenate([scan.xyz for scan in scans])
    low, high = np.nanmin(xyz, 0), np.nanmax(xyz, 0)
    copies, rows = np.divmod(np.arange(points), len(xyz))
    places = np.divmod(copies, math.ceil(math.sqrt(points / len(xyz))))
    xyz = xyz[rows] + np.stack([*places, np.zeros(points)], 1) * (high - low)
    fields = zip(*((scan.intensity, scan.return_number, scan.returns) for scan in scans), strict=True)
    return sg.io.PointCloud(xyz, {name: np.concatenate(each)[rows] for name, each in zip(_FIELDS, fields, strict=True)})


def run_command(*arguments: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident MB of `predict` in a process of its own."""
    # The process reports its own peak, since `getrusage` would count this one's too.
    code = "from spconv_gs.segmentation import cli; cli.main(); print(open('/proc/self/status').read())"
    command, start = [sys.executable, "-c", code, "predict", *map(str, arguments)], os.times()
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    _, _, user, system, wall = np.subtract(os.times(), start)
    return wall, user + system, int(status.split("VmHWM:")[1].split()[0]) / 1024


@torch.no_grad()
def largest_block(model: Segmenter, cloud: files.Cloud, block_voxels: int) -> tuple[int, int, float]:
    """The number of blocks, and the voxels and the network's peak MB in the largest."""
    largest: dict[str, torch.Tensor] = {}
    sizes = []

    def keep(_: object, inputs: tuple[sg.SparseTensor]) -> None:
        sizes.append(len(inputs[0].features))
        if sizes[-1] == max(sizes):
            largest.update(features=inputs[0].features, coords=inputs[0].coords)

    with model.stem.register_forward_pre_hook(keep):
        prediction.predict(model, cloud, block_voxels)
    x = sg.SparseTensor(largest["features"], largest["coords"])
    return len(sizes), max(sizes), measure.peak_mb(lambda: model.context(x))


@torch.no_grad()
def agreement(model: Segmenter, cloud: files.Cloud, codes: np.ndarray | None) -> float:
    """With the labels of one run over the whole cloud."""
    xyz, described, _ = features.describe(cloud, model.voxel_size, len(cloud.xyz))
    whole = model.eval()(xyz.to(model.device), described.to(model.device)).argmax(1).cpu().numpy()
    return float((model.scheme.encode(whole) == codes).mean())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("spconv-gs benchmark predict", description=__doc__)
    parser.add_argument("model", type=Path, help="from `spconv-gs segmentation train`")
    parser.add_argument("scans", type=Path, help="a cloud, or a folder of adjoining tiles")
    parser.add_argument("--points", nargs="+", type=int, default=[2_000_000, 20_000_000])
    parser.add_argument("--block-voxels", type=int, default=prediction.BLOCK_VOXELS)
    args = parser.parse_args(argv)
    if sys.platform != "linux":
        sys.exit("error: it needs Linux, whose /proc tells a process's peak memory")
    model = checkpoint.load(args.model).to(measure.DEVICE)
    scans = [files.read(found.path) for found in folders.find([args.scans])]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "cloud.laz"), Path(folder, "labelled.laz")
        print("   points  wall s   CPU s  process MB  blocks  largest  network MB  labels equal to a whole run's")
        for points in args.points:
            sg.io.write_points(source, tiled(scans, points))
            wall, cpu, resident = run_command(
                args.model, source, target, "--block-voxels", args.block_voxels, "--overwrite"
            )
            cloud = files.read(target, labelled=True)
            blocks, voxels, network = largest_block(model, cloud, args.block_voxels)
            equal = agreement(model, cloud, cloud.codes)
            print(f"{points:9}{wall:8.1f}{cpu:8.1f}{resident:12.0f}{blocks:8}{voxels:9}{network:12.0f}  {equal:.5%}")
