"""The bare float32 rows of KITTI and nuScenes."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import fields, label_files
from spconv_gs.io.atomic import replacing
from spconv_gs.io.cloud import PointCloud, from_fields
from spconv_gs.io.options import Options

_KITTI = (*fields.AXES, "intensity")
_NUSCENES = (*_KITTI, "ring")
_MOST_ROUNDING = 1e-3


def _is_named_nuscenes(path: Path) -> bool:
    return path.name.lower().endswith(".pcd.bin")


def _has_rings(values: np.ndarray) -> bool:
    """A size may suit both layouts. Read as five, a KITTI scan has coordinates where the beam's number would be."""
    if not len(values) or len(values) % len(_NUSCENES):
        return False
    rows = values.reshape(-1, len(_NUSCENES))
    return fields.fits(rows[:, 4], np.uint8) and (
        len(values) % len(_KITTI) > 0 or not fields.fits(rows[:, 0], np.int32)
    )


def read(path: Path, options: Options) -> PointCloud:
    values = np.fromfile(path, "<f4")
    names = options.columns or (_NUSCENES if _is_named_nuscenes(path) or _has_rings(values) else _KITTI)
    if path.stat().st_size % (4 * len(names)):
        raise ValueError(
            f"it is cut short, or its points are not the float32 values {', '.join(names)}: its size is no multiple "
            f"of {4 * len(names)} bytes. Name other columns with `columns`"
        )
    rows = values.reshape(-1, len(names))
    if not options.columns and ((rows[:, 3] < 0).sum() > len(rows) / 100 or (rows[:, 3] > 1 << 16).any()):
        raise ValueError(
            f"its fourth column does not look like intensity, so its points may not be {', '.join(names)}. "
            "Name its float32 columns with `columns`"
        )
    return from_fields(fields.named(list(names), rows.T.copy()))


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    names = (_NUSCENES if _is_named_nuscenes(path) else _KITTI)[3:]
    held = [next(iter(fields.matches(cloud.attributes, name)), None) for name in names]
    labels = label_files.of_scan(path) if cloud.label_field and path.absolute().parent.name == "velodyne" else None
    if lost := set(cloud.attributes) - {*held, *([cloud.label_field, "instance"] if labels else [])}:
        raise ValueError(
            f"this kind of .bin holds x, y, z and {' and '.join(names)}, with labels only from a folder `velodyne`, so "
            f"it would lose {sorted(lost)}; .ply and .npz keep every field"
        )
    rows = np.column_stack([cloud.xyz, *(cloud.attributes[name] if name else np.zeros(len(cloud)) for name in held)])
    rounded, finite = rows.astype("<f4"), np.isfinite(cloud.xyz)
    if (moved := np.abs(rounded[:, :3][finite] - cloud.xyz[finite]).max(initial=0)) > _MOST_ROUNDING:
        raise ValueError(f"a .bin holds float32, which would move points by up to {moved:.2g}; .laz and .ply do not")
    file.write(rounded.tobytes())
    file.flush()
    if labels:
        with replacing(labels) as beside:
            label_files.write(beside, labels, cloud)
