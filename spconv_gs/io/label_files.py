"""Labels that are kept in a file of their own."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import arrays, fields
from spconv_gs.io.cloud import PointCloud


def of_scan(scan: Path) -> Path:
    """Where SemanticKITTI keeps them."""
    return scan.absolute().parent.parent / "labels" / (scan.stem + ".label")


def find(path: Path) -> Path | None:
    """SemanticKITTI's file for a .bin, or Semantic3D's for any other."""
    usual = of_scan(path) if path.suffix.lower() == ".bin" else path.with_suffix(".labels")
    return usual if usual.is_file() else None


def attach(cloud: PointCloud, path: Path) -> PointCloud:
    suffix = path.suffix.lower()
    try:
        if suffix == ".label":
            values, count = np.fromfile(path, "<u4"), path.stat().st_size / 4
        else:
            values = _read_plain(path, suffix).reshape(-1)
            count = len(values)
    except ValueError as error:
        raise ValueError(f"its labels {path} cannot be read: {error}") from error
    if count != len(cloud):
        raise ValueError(f"{path} holds {count:.12g} labels but the cloud holds {len(cloud)} points")
    if suffix == ".label":
        cloud, values = cloud.with_attributes({"instance": (values >> 16).astype(np.uint16)}), values.astype(np.uint16)
    return cloud.with_labels(values, "label")


def _read_plain(path: Path, suffix: str) -> np.ndarray:
    if suffix == ".bin":  # nuScenes-lidarseg
        return np.fromfile(path, np.uint8)
    return arrays.load_npy(path) if suffix == ".npy" else np.loadtxt(path, encoding="utf-8-sig", ndmin=1)


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    """SemanticKITTI's layout: the class in the low 16 bits, and the instance in the high."""
    labels = cloud.labels
    if labels is None:
        raise ValueError("the cloud has no labels")
    instances = cloud.attributes.get("instance", np.zeros(len(cloud)))
    if not (fields.fits(labels, np.uint16) and fields.fits(instances, np.uint16)):
        raise ValueError("a .label file holds labels and instances from 0 to 65535")
    file.write(np.stack([labels, instances], 1).astype("<u2").tobytes())
