"""Labelling a cloud of any size, with the network on one block at a time."""

import numpy as np
import torch
from torch import Tensor

import spconv_gs as sg
from spconv_gs.segmentation import features
from spconv_gs.segmentation.blocks import Columns, with_progress
from spconv_gs.segmentation.classes import IGNORED
from spconv_gs.segmentation.files import Cloud
from spconv_gs.segmentation.network import REACH, Segmenter

BLOCK_VOXELS = 500_000
# The steps before and after the network take about half as much memory for a point as it does for a voxel.
_POINTS_PER_VOXEL = 2
# Few enough for the head's activations to stay in a processor's cache.
_HEAD_POINTS = 1 << 15


@torch.no_grad()
def predict(model: Segmenter, cloud: Cloud, block_voxels: int = BLOCK_VOXELS) -> tuple[np.ndarray, np.ndarray]:
    """A class for each point of the cloud, and its probability. A non-finite point is ignored, and gets 0.

    A block's halo holds all that the network can see from its core, so the blocks leave no seams.
    """
    model.eval()
    block_points = block_voxels * _POINTS_PER_VOXEL
    xyz, described, finite = features.describe(cloud, model.voxel_size, block_points, model.chosen)
    labels, confidence = np.full(len(finite), IGNORED), np.zeros(len(finite), np.float32)
    if not len(xyz):
        return labels, confidence
    coords, means, inverse = _voxelize(model, xyz, described, block_points)
    context = _run_network(model, coords, means, block_voxels)
    found, probabilities = torch.empty(len(xyz), dtype=torch.int64), torch.empty(len(xyz))
    for start in range(0, len(xyz), step := min(block_points, _HEAD_POINTS)):
        part = slice(start, start + step)
        own = model.point_features(xyz[part].to(model.device), described[part].to(model.device))
        logits = model.classify(context[inverse[part]].to(model.device), own)
        found[part], probabilities[part] = logits.argmax(1).cpu(), logits.softmax(1).amax(1).cpu()
    labels[finite], confidence[finite] = found.numpy(), probabilities.numpy()
    return labels, confidence


def _voxelize(model: Segmenter, xyz: Tensor, described: Tensor, budget: int) -> tuple[Tensor, Tensor, Tensor]:
    """The voxels' coordinates and features, and each point's voxel. The network's blocks then count voxels."""
    columns, inverse = Columns.of_points(xyz.numpy(), model.voxel_size), torch.empty(len(xyz), dtype=torch.int64)
    coords, means, voxels = [], [], 0
    for block in with_progress(columns.split(0, budget), "voxelize"):
        rows = torch.from_numpy(columns.rows(block.core))
        points = xyz[rows].to(model.device)
        x, within = sg.voxelize(
            points, model.point_features(points, described[rows].to(model.device)), model.voxel_size
        )
        inverse[rows] = within.cpu() + voxels
        coords.append(x.coords.cpu())
        means.append(x.features.cpu())
        voxels += len(x.features)
    return torch.cat(coords), torch.cat(means), inverse


def _run_network(model: Segmenter, coords: Tensor, means: Tensor, budget: int) -> Tensor:
    columns, context = Columns(coords[:, 1:3].long().numpy()), torch.empty(len(coords), model.width)
    for block in with_progress(columns.split(REACH, budget), "network"):
        core = columns.rows(block.core)
        rows = np.r_[core, columns.rows(block.halo)]
        x = sg.SparseTensor(means[rows], coords[rows]).to(model.device)
        context[core] = model.context(x)[: len(core)].cpu()
    return context
