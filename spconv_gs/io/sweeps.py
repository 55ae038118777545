"""The bare float32 rows of KITTI and nuScenes."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import companions, fields
from spconv_gs.io.cloud import PointCloud, from_fields

_KITTI = (*fields.AXES, "intensity")
_NUSCENES = (*_KITTI, "ring")
_NUSCENES_SUFFIX = ".pcd.bin"
_MOST_ROUNDING = 1e-3
_MOST_COLUMNS, _SAMPLE = 16, 4000


def read(path: Path, columns: Sequence[str] | None, **_: object) -> PointCloud:
    values = np.fromfile(path, "<f4")
    # Read as five, a KITTI scan has coordinates where the beam's number would be.
    has_rings = len(values) > 0 and len(values) % 5 == 0 and fields.fits(values[4::5], np.uint8)
    has_rings = has_rings and (len(values) % 4 > 0 or not fields.fits(values[::5], np.int32))
    names = columns or (_NUSCENES if path.name.lower().endswith(_NUSCENES_SUFFIX) or has_rings else _KITTI)
    if path.stat().st_size % (4 * len(names)):
        raise ValueError(
            f"it is cut short, or its points are not the float32 values {', '.join(names)}: its size is no multiple "
            f"of {4 * len(names)} bytes. Name other columns with `columns`"
        )
    rows = values.reshape(-1, len(names))
    _check_float32(rows[:_SAMPLE], np.isin(names, fields.axis_names(names)))
    if len(rows) and not columns:
        _check_layout(rows[:_SAMPLE], len(values), len(names) == 5 or path.absolute().parent.name == "velodyne")
    return from_fields(zip(names, rows.T.copy(), strict=True))


def _check_float32(rows: np.ndarray, is_axis: np.ndarray) -> None:
    """The lower half of a float64 is noise, or else is empty but for its top three bits."""
    low = rows.reshape(-1)[::2][np.tile(is_axis, len(rows))[::2]]
    sizes = np.abs(low[np.isfinite(low)])
    is_noise = ((sizes > 1e12) | ((sizes > 0) & (sizes < 1e-18))).sum() > len(low) / 8
    if is_noise or (len(low) > 8 and rows.any() and not (low.view("<u4") << 3).any()):
        raise ValueError("its values seem to be float64, and `columns` names float32 ones; save it as .npy instead")


def _check_layout(rows: np.ndarray, size: int, is_likely: bool) -> None:
    """With the right number of columns, each holds one kind of value, so its ranks among all values vary least."""
    width, remedy = rows.shape[1], "Name its float32 columns with `columns`"
    if (rows[:, 3] < 0).sum() > len(rows) / 100 or (rows[:, 3] > 1 << 16).any():
        raise ValueError(f"its fourth column does not look like intensity. {remedy}")
    ranks = np.searchsorted(np.sort(rows, None), rows.reshape(-1))

    def spread(count: int) -> float:
        variances = ranks[: len(ranks) // count * count].reshape(-1, count).var(0, ddof=1)
        return float(np.exp(np.log(variances + len(ranks) ** 2 / 400).mean()))

    for other in range(3, min(_MOST_COLUMNS, len(ranks) // 2) + 1) if len(rows) > 1 else ():
        # Chance alone gives a few rows a lower spread.
        bar = 0.6 if is_likely else max(0.6, 0.9 - 2 * other / len(rows))
        is_better = len(ranks) >= 8 * other and spread(other) < bar * spread(width)
        is_as_good = size % other == 0 and other % width and spread(width) >= 0.9 * spread(other)
        if is_better or (is_as_good and not is_likely):
            raise ValueError(f"its points may have {other} values each as well as {width}. {remedy}")


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    names = (_NUSCENES if path.name.lower().endswith(_NUSCENES_SUFFIX) else _KITTI)[3:]
    held = [next(iter(fields.matches(cloud.attributes, name)), None) for name in names]
    labels = companions.of_scan(path) if cloud.label_field and path.absolute().parent.name == "velodyne" else None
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
        companions.write_labels(labels, cloud, may_replace=False)
