"""What the benchmarks take: their options, and a scan as voxels."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import spconv_gs as sg
from spconv_gs.benchmarks.measure import DEVICE
from spconv_gs.segmentation import synthetic


def parser_for(name: str, description: str) -> argparse.ArgumentParser:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    return argparse.ArgumentParser(f"spconv-gs benchmark {name}", description=description, formatter_class=defaults)


def read_points(path: Path | None) -> np.ndarray:
    return synthetic.scene(0).xyz if path is None else sg.io.read_points(path).xyz


def voxels(points: np.ndarray, voxel_size: float, batch: int) -> Tensor:
    xyz = torch.from_numpy(points[np.isfinite(points).all(1)])
    if not len(xyz):
        raise ValueError("the scan has no finite points")
    coords = sg.collate([sg.voxelize(xyz, xyz, voxel_size)[0]] * batch).coords
    return (coords - coords.amin(0)).to(DEVICE, torch.int32)
