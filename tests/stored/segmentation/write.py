"""Writes this folder's files. Run it in a checkout of the commit that introduced a format version:

PYTHONPATH=.:examples python path/to/write.py VERSION

Version 1 is of 058e03a6, and version 2 of e52d7185. The model is trained briefly. Its large tensors are then made
coarse, so that the file compresses. The checkout's own code saves it again, and gives the expected logits.
"""

import lzma
import sys
import tempfile
from pathlib import Path
from unittest import mock

import laspy
import numpy as np
import torch
from segmenter import checkpoint, features, files

import segmentation

HERE = Path(__file__).parent


def write_scene(path):
    """Ground everywhere, and no stray point, under a roof and a tree."""
    rng = np.random.default_rng(0)
    las = laspy.create(point_format=6, file_version="1.4")
    xy = rng.uniform(0, 8, (1200, 2))
    codes = np.where(rng.random(1200) < 0.65, 2, np.where(xy[:, 0] < 4, 5, 6))
    las.x, las.y = xy.T
    las.z = rng.uniform(0, 0.1, 1200) + (codes == 5) * rng.uniform(1, 6, 1200) + (codes == 6) * 3
    las.intensity, las.classification = rng.integers(900, size=1200), codes
    las.return_number, las.number_of_returns = np.ones(1200, np.uint8), 1 + (codes == 5)
    las.write(path)


def coarsen(tensor):
    if tensor.numel() > 3000:
        tensor.copy_(tensor.sign() * (tensor.abs() > 2 * tensor.std()) * 4 * tensor.std())


def main(version):
    scene, out = HERE / "scene.laz", Path(tempfile.mkdtemp()) / "m.pt"
    if not scene.exists():
        write_scene(scene)
    command = ["train", "--train", str(scene), "--out", str(out), "--steps", "24", "--points", "1200"]
    if version == 1:
        segmentation.main(command)
        model, extra = checkpoint.load(out), []
    else:
        # An unfinished run with a list of classes has all that version 2 adds.
        with mock.patch.object(Path, "unlink"):
            segmentation.main([*command, "--save-every", "20", "--classes", "low=2,trees=5+4,6"])
        model, training = checkpoint._read(out.with_name("m_unfinished.pt"))
        for state in training["optimizer"]["state"].values():
            if state["exp_avg"].numel() > 3000:
                state["exp_avg"].zero_()
                state["exp_avg_sq"].fill_(state["exp_avg_sq"].mean())
        extra = [training]
    for tensor in model.state_dict().values():
        coarsen(tensor)
    checkpoint.save(model, out, *extra)
    assert torch.load(out)["format_version"] == version
    (HERE / f"v{version}.pt.xz").write_bytes(lzma.compress(out.read_bytes()))
    logits = model.eval()(*features.describe(files.read(scene), model.voxel_size)[:2])
    np.save(HERE / f"v{version}_logits.npy", logits.detach().numpy())


if __name__ == "__main__":
    main(int(sys.argv[1]))
