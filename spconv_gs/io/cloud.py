"""Points with their fields."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spconv_gs.io import fields

# The one extra that setting `crs` replaces.
OWN_KEYS = "GeoTIFF keys that have no EPSG code"


class PointCloud:
    """Positions `xyz` [n, 3] in float64, and `attributes` with a row for each point.

    `crs` is the coordinate system as WKT or as a code like "EPSG:2154". `label_field` names the attribute that holds
    the labels; without it, they are looked for under their usual names.
    """

    def __init__(
        self,
        xyz: ArrayLike,
        attributes: Mapping[str, ArrayLike] | None = None,
        crs: str | None = None,
        label_field: str | None = None,
    ) -> None:
        self.xyz = np.ascontiguousarray(xyz, np.float64)
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise ValueError(f"xyz must have shape [points, 3], got {self.xyz.shape}")
        arrays = {name: np.asarray(values) for name, values in (attributes or {}).items()}
        for name, values in arrays.items():
            if name in fields.AXES:
                raise ValueError(f"an attribute cannot be named {name!r}, which is a column of xyz")
            if values.shape[:1] != (len(self),):
                raise ValueError(f"the field {name!r} has shape {values.shape}, but there are {len(self)} points")
        found = fields.matches(arrays, label_field or "label")
        if label_field and not found:
            raise ValueError(f"there is no field {label_field!r} for the labels, only {list(arrays)}")
        self.attributes: Mapping[str, np.ndarray] = fields.Fields(arrays)
        self.label_field = found[0] if found else None
        self.crs = crs
        # What else the file held, by format, for a writer of the same format to put back.
        self._kept: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points, attributes={self.attributes}, label_field={self.label_field!r})"

    @property
    def extras(self) -> list[str]:
        """What its file held that only a file of the same format can, such as a mesh's faces."""
        return [each for each in self._kept.get("extras", []) if each != OWN_KEYS or self.crs == self._kept["crs"]]

    @property
    def labels(self) -> np.ndarray | None:
        """As int64, with -1 where the file has NaN or a blank."""
        if self.label_field is None:
            return None
        values = self.attributes[self.label_field]
        if values.size != len(self):
            raise ValueError(f"the field {self.label_field!r} has several values a point, so it cannot be the labels")
        if values.dtype.kind == "U" and all(cell.isdecimal() and len(cell) < 19 for cell in values.flat):
            values = values.astype(np.int64)
        values = (np.where(np.isnan(values), -1, values) if values.dtype.kind == "f" else values).reshape(-1)
        if len(values) and not fields.fits(values, np.int64):
            example = values.item(int(np.argmax(values % 1 != 0)) if values.dtype.kind == "f" else 0)
            raise ValueError(f"labels must be whole numbers, but the field {self.label_field!r} holds {example!r}")
        return values.astype(np.int64)

    def with_attributes(self, attributes: Mapping[str, ArrayLike]) -> "PointCloud":
        """A copy that has these fields too, in place of any of the same names."""
        return self._with(attributes, self.label_field)

    def with_labels(self, labels: ArrayLike, field: str | None = None) -> "PointCloud":
        """A copy with these labels in `field`, which defaults to the field of its labels, or else to "label"."""
        field = field or self.label_field or "label"
        values = np.asarray(labels)
        if field in list(self.attributes) and fields.fits(values, self.attributes[field].dtype):
            values = values.astype(self.attributes[field].dtype)
        return self._with({field: values}, field)

    def _with(self, attributes: Mapping[str, ArrayLike], label_field: str | None) -> "PointCloud":
        other = PointCloud(self.xyz, {**self.attributes, **attributes}, self.crs, label_field)
        other._kept = self._kept
        return other


def from_fields(pairs: Iterable[tuple[str, np.ndarray]], crs: str | None = None, **kept: Any) -> PointCloud:
    """From named columns, three of which are the position."""
    axes = fields.axis_names(columns := fields.named(pairs))
    for axis in axes:
        if columns[axis].dtype.kind not in "iuf" or columns[axis].ndim != 1:
            raise ValueError(f"its field {axis!r} must hold one number a point, and holds {columns[axis][:1].tolist()}")
    xyz = np.stack([columns[axis] for axis in axes], 1, dtype=np.float64)
    cloud = PointCloud(xyz, {name: values for name, values in columns.items() if name not in axes}, crs)
    cloud._kept = kept
    return cloud


def all_fields(cloud: PointCloud) -> dict[str, np.ndarray]:
    return {**dict(zip(fields.AXES, cloud.xyz.T, strict=True)), **cloud.attributes}


def check_count(promised: int, held: int, source: str = "header") -> None:
    if held != promised:
        cut = "it is cut short: " * (held < promised)
        raise ValueError(f"{cut}its {source} promises {promised} points, but it holds {held}")
