"""Coordinate systems, through pyproj."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from spconv_gs.io import extras

# A degree is 111 km, so terrain in degrees is thousands of times higher than wide.
_TOO_STEEP = 50
# GeoTIFF's keys.
_MODEL, _GEOGRAPHIC, _PROJECTED, _UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_UNKNOWN_HEIGHT = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'


def parse(crs: str | int | None) -> Any:
    """None for what pyproj does not know."""
    pyproj = extras.load("pyproj", "A coordinate system")
    try:
        return pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        return None


def from_keys(keys: Mapping[int, int], may_be_degrees: bool) -> tuple[str | None, bool]:
    """GeoTIFF keys as WKT, and whether that says all that they do."""
    # Beneath a projection that has no code lies a geographic system that has one.
    level = parse(keys.get(_PROJECTED) or (keys.get(_GEOGRAPHIC) if may_be_degrees and keys.get(_MODEL) != 1 else None))
    if level is None or level.is_compound:
        return level and level.to_wkt(), level is not None or max(keys) < _GEOGRAPHIC
    pyproj = extras.load("pyproj", "A coordinate system")
    units = {int(unit.code): unit for unit in pyproj.database.get_units_map("EPSG", "linear").values()}
    level = _in_unit(level, units.get(keys.get(_UNIT, 0))) if level.is_projected else level
    height, up = parse(keys.get(_VERTICAL)), units.get(keys.get(_VERTICAL_UNIT, 0))
    if not (is_known := height is not None and height.is_vertical):
        height = parse(_UNKNOWN_HEIGHT) if level.is_projected and _in_unit(level, up) is not level else None
    if height is not None and len(level.axis_info) == 2:
        level = pyproj.crs.CompoundCRS(f"{level.name} + {height.name}", [level, _in_unit(height, up)])
    return level.to_wkt(), is_known or not keys.get(_VERTICAL)


def _in_unit(system: Any, unit: Any) -> Any:
    """A key for the unit overrides the code's own, as in the many tiles that have NAVD88 in feet."""
    if unit is None or np.isclose(system.axis_info[0].unit_conversion_factor, unit.conv_factor, 1e-9):
        return system
    described = {key: value for key, value in system.to_json_dict().items() if key != "id"}
    for axis in described["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.conv_factor}
    return system.from_json_dict(described | {"name": f"{system.name} ({unit.name})"})


def sign_of_degrees(xyz: np.ndarray, crs: str | None) -> str | None:
    """Why x and y seem to be longitude and latitude, if they do."""
    sample = xyz[:: len(xyz) // 100_000 + 1]
    sample = sample[np.isfinite(sample).all(1)]
    if len(sample) < 2 or np.abs(sample[:, :2]).max() > 360:
        return None
    if crs and importlib.util.find_spec("pyproj") and (system := parse(crs)) and system.is_geographic:
        return "its coordinate system is geographic"
    width, depth, height = np.ptp(sample, axis=0)
    across = max(width, depth)
    if min(width, depth) > 0 and across < 5 and height > _TOO_STEEP * across:
        return f"it is {across:.2g} across and {height:.3g} high"
    return None
