"""A cloud's units, and its positions in metres."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spconv_gs.io import extras
from spconv_gs.io.crs import parse

LENGTHS = {"m": 1.0, "km": 1000.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937, "in": 0.0254}
DEGREES = "deg"
LAS = (".las", ".laz")
# GeoTIFF's ProjLinearUnitsGeoKey and VerticalUnitsGeoKey.
_ACROSS_KEY, _UP_KEY = 3076, 4099
# A metre of these is not a metre on the ground: at 60 degrees of latitude, it is half of one.
_STRETCHED = ("Mercator", "Popular Visualisation")


class Units(NamedTuple):
    # Metres in one unit of x and y, or radians if they are longitude and latitude; and metres in one unit of z.
    across: float = 1.0
    up: float = 1.0
    are_angles: bool = False
    # A `pyproj.CRS` that no factor turns into level metres.
    reprojected_from: Any = None
    are_assumed: bool = False

    @property
    def are_metres(self) -> bool:
        return self.across == self.up == 1 and self.reprojected_from is None

    def to_metres(self, xyz: np.ndarray) -> np.ndarray:
        if self.are_metres:
            return xyz
        if not self.are_angles and self.reprojected_from is None:
            return xyz * (self.across, self.across, self.up)
        pyproj = extras.load("pyproj", "Projecting a cloud")
        finite, result = np.isfinite(xyz).all(1), np.full_like(xyz, np.nan)
        if not finite.any():
            return result
        x, y, z = xyz[finite].T
        if self.are_angles:
            longitude, latitude, z = np.degrees(x * self.across), np.degrees(y * self.across), z * self.up
        else:
            transformer = pyproj.Transformer.from_crs(self.reprojected_from, "EPSG:4979", always_xy=True)
            longitude, latitude, height = transformer.transform(x, y, z)
            z = height if self.reprojected_from.is_geocentric else z * self.up
        if not (np.abs(longitude).max() <= 360 and np.abs(latitude).max() <= 90):
            raise ValueError("its x and y are no place on the globe, so its reference system or --units is wrong")
        # One of the points, since the mean of a cloud that straddles longitude 180 lies half a world away.
        middle = longitude.argpartition(len(x) // 2)[len(x) // 2]
        plane = pyproj.Proj(proj="sterea", lon_0=longitude[middle], lat_0=latitude[middle], ellps="WGS84")
        result[finite] = np.stack([*plane(longitude, latitude), z], 1)
        return result


def of_file(path: Path, crs: str | None, across_flag: str | None, up_flag: str | None) -> Units:
    """What the file states. The flags fill in what it does not, and z is otherwise in the unit of x and y."""
    across, up, system = None, None, _parse(crs, across_flag)
    for axis in system.axis_info if system else []:
        if axis.direction in ("up", "down"):
            up = axis.unit_conversion_factor * (-1 if axis.direction == "down" else 1)
        else:
            across = axis.unit_conversion_factor
    are_angles = system.is_geographic if across else across_flag == DEGREES
    keys = _geotiff_units(path) if path.suffix.lower() in LAS and (crs is None or are_angles) else {}
    across, up = across if are_angles else keys.get(_ACROSS_KEY, across), keys.get(_UP_KEY, up)
    across = _stated_or_given(across, across_flag, "--units")
    up = _stated_or_given(up, up_flag, "--z-units") or (None if are_angles else across)
    return Units(across or 1.0, up or 1.0, are_angles, system if _needs_reprojecting(system) else None, across is None)


def _stated_or_given(stated: float | None, given: str | None, flag: str) -> float | None:
    factor = math.radians(1) if given == DEGREES else LENGTHS.get(given or "")
    if stated and factor and not math.isclose(abs(stated), factor, rel_tol=1e-4):
        warnings.warn(f"{flag} {given} is not applied to the files that state another unit", stacklevel=1)
    return stated or factor


def _parse(crs: str | None, across_flag: str | None) -> Any:
    if crs is None:
        return None
    if (system := parse(crs)) is None and not across_flag:
        raise ValueError(f"its reference system {crs[:60]!r} cannot be read: give its units with --units")
    return system


def _needs_reprojecting(system: Any) -> bool:
    if system is None or system.is_geocentric:
        return system is not None
    level = system.to_2d()
    operation = (level.source_crs if level.is_bound else level).coordinate_operation
    return operation is not None and operation.method_name.startswith(_STRETCHED)


def _geotiff_units(path: Path) -> dict[int, float]:
    """Metres in a unit, by key, for the keys that `read_points` cannot make part of a reference system."""
    with extras.load("laspy", "LAS or LAZ").open(path, read_evlrs=False) as reader:
        records = reader.header.vlrs
    if reader.header.global_encoding.wkt or not (directories := records.get("GeoKeyDirectoryVlr")):
        return {}
    known = extras.load("pyproj", "Reading GeoTIFF keys").database.get_units_map("EPSG", "linear").values()
    factors = {int(unit.code): unit.conv_factor for unit in known}
    return {
        key.id: factors[key.value_offset]
        for key in directories[0].geo_keys
        if key.id in (_ACROSS_KEY, _UP_KEY) and key.value_offset in factors
    }
