"""Reading what the network needs of a cloud."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

import spconv_gs as sg
from spconv_gs.io.extras import explained
from spconv_gs.io.fields import COLOURS
from spconv_gs.segmentation import units
from spconv_gs.segmentation.classes import NOISE, Scheme
from spconv_gs.segmentation.units import Units

_COLOUR_ARRAYS = ("rgb", "rgba", "color", "colors", "colour", "colours")


class Cloud(NamedTuple):
    # In metres. A point that stays out of the network is not finite.
    xyz: np.ndarray
    intensity: np.ndarray
    # Which of its pulse's returns each point is, and how many there were.
    return_number: np.ndarray
    returns: np.ndarray
    codes: np.ndarray | None
    # The other fields that were chosen as features, with a channel for each of a field's values.
    channels: Mapping[str, np.ndarray] = MappingProxyType({})
    units: Units = Units()

    @classmethod
    def of(cls, points: sg.io.PointCloud, labelled: bool = False) -> "Cloud":
        def field(name: str, default: int) -> np.ndarray:
            values = _numbers(points, name)
            if values is None:
                return np.full(len(points), default, np.uint8)
            if values.shape[1] != 1:
                raise ValueError(f"its field {name!r} must hold one number a point")
            return values[:, 0]

        usual = field("intensity", 0), field("return_number", 1), field("number_of_returns", 1)
        return cls(points.xyz, *usual, points.labels if labelled else None)


class Reader(NamedTuple):
    """How the files of one command are read."""

    # For `read_points`.
    options: Mapping[str, Any] = MappingProxyType({})
    units: str | None = None
    z_units: str | None = None
    # None while the classes are still to be found in the files.
    scheme: Scheme | None = None
    fields: tuple[str, ...] = ()

    def points(self, path: Path) -> sg.io.PointCloud:
        return sg.io.read_points(path, **self.options)

    def cloud(self, path: Path, points: sg.io.PointCloud, labelled: bool) -> Cloud:
        with explained(path):
            left_out, found = self.left_out(points), units.of_file(path, points.crs, self.units, self.z_units)
            xyz = found.to_metres(np.where(left_out[:, None], np.nan, points.xyz) if left_out.any() else points.xyz)
            channels = dict(pair for name in self.fields for pair in _channels(points, name))
            return Cloud.of(points, labelled)._replace(xyz=xyz, channels=channels, units=found)

    def left_out(self, points: sg.io.PointCloud) -> np.ndarray:
        """The points that are withheld or classed as noise. A code that is one of the model's classes is no noise."""
        noise = [code for code in NOISE if self.scheme is None or code not in self.scheme.codes]
        asprs_field = points.label_field if self.scheme and self.scheme.name == "asprs" else None
        marks = {"withheld": [1], "withheld_flag": [1], "classification": noise, asprs_field or "classification": noise}
        marked = np.zeros(len(points), bool)
        for name, codes in marks.items():
            if (values := points.attributes.get(name)) is not None and values.size == len(points):
                marked |= np.isin(values.reshape(-1), ["True", "true"] if values.dtype.kind in "OU" else codes)
        return marked


def read(path: Path, labelled: bool = False, reader: Reader | None = None) -> Cloud:
    reader = reader or Reader()
    return reader.cloud(path, reader.points(path), labelled)


def _numbers(points: sg.io.PointCloud, name: str) -> np.ndarray | None:
    """[points, values]"""
    # A LAS file holds what did not fit a standard field under the first of these names.
    values = points.attributes.get(f"source_{name}", points.attributes.get(name))
    if values is None:
        return None
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its field {name!r} must hold numbers")
    return values.reshape(len(points), int(np.prod(values.shape[1:])))


def _channels(points: sg.io.PointCloud, name: str) -> list[tuple[str, np.ndarray]]:
    values = _colours(points) if name in COLOURS else _numbers(points, name)
    if values is None:
        raise ValueError(f"the feature {name!r} is not among its fields {list(points.attributes)}")
    if name in (*COLOURS, "nir"):
        # Nothing in a file says whether colours run to 1, 255 or 65535: even LAS files often hold 8 bits.
        brightest = values.max(initial=0, where=np.isfinite(values))
        if len(values) and not brightest:
            raise ValueError(f"the feature {name!r} was never filled in: it is 0 for every point")
        white = np.float32(65535 if brightest > 255 else 255 if brightest > 1 else 1)
        return [(name, values[:, COLOURS.index(name) if name in COLOURS else 0] / white)]
    return [(name if values.shape[1] == 1 else f"{name}[{index}]", each) for index, each in enumerate(values.T)]


def _colours(points: sg.io.PointCloud) -> np.ndarray | None:
    for names in (COLOURS, *((name,) for name in _COLOUR_ARRAYS)):
        found = [values for name in names if (values := _numbers(points, name)) is not None]
        if sum(values.shape[1] for values in found) >= len(COLOURS):
            return np.hstack(found)[:, : len(COLOURS)]
    return None
