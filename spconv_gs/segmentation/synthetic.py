"""Generated airborne scenes: rolling ground, gabled houses and trees."""

from pathlib import Path
from typing import Any

import numpy as np

import spconv_gs as sg
from spconv_gs.io import extras
from spconv_gs.io.atomic import replacing

_SIDE = 48.0
_PULSES = 30_000
_GROUND, _VEGETATION, _BUILDING = 2, 5, 6


def paths(folder: Path) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files."""
    return [folder / f"train_{index}.laz" for index in range(6)], [folder / "val.laz"]


def missing(folder: Path) -> dict[Path, Any]:
    """The scenes that the folder does not hold yet. Those of an earlier run serve again."""
    train, val = paths(folder)
    scenes = {path: scene(seed) for seed, path in enumerate(train + val)}
    return {path: las for path, las in scenes.items() if not _holds(path, las)}


def _holds(path: Path, las: Any) -> bool:
    try:
        points = sg.io.read_points(path)
    except (ValueError, OSError):
        return False
    return np.array_equal(points.xyz, las.xyz) and np.array_equal(np.asarray(points.labels), las.classification)


def write(scenes: dict[Path, Any]) -> None:
    for path, las in scenes.items():
        with replacing(path) as file:
            las.write(file, do_compress=True)


def scene(seed: int) -> Any:
    """A `laspy.LasData`. Each pulse comes from above and stops at the highest surface, unless it passes foliage."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, _SIDE, (_PULSES, 2))
    waves = rng.normal(0, 0.08, (2, 3))

    def terrain(at: np.ndarray) -> np.ndarray:
        return np.sin(at @ waves + np.arange(3)).sum(-1)

    z, codes = terrain(xy), np.full(_PULSES, _GROUND, np.uint8)

    def cover(where: np.ndarray, height: np.ndarray, code: int) -> None:
        where = where & (height > z)
        z[where], codes[where] = height[where], code

    for centre in rng.uniform(4, _SIDE - 4, (5, 2)):
        angle, half_length, half_width, eaves, slope = rng.uniform([0, 4, 3, 3, 0], [np.pi, 8, 5, 9, 0.8])
        along, across = np.abs((xy - centre) @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).T
        roof = terrain(centre) + eaves + slope * (half_width - across)
        cover((along < half_length) & (across < half_width), roof, _BUILDING)
    for centre in rng.uniform(0, _SIDE, (22, 2)):
        radius = rng.uniform(1, 4)
        dome = np.sqrt((radius**2 - ((xy - centre) ** 2).sum(1)).clip(min=0))
        crown = terrain(centre) + radius * rng.uniform(1, 3) + dome * rng.uniform(-0.6, 1, _PULSES)
        cover((dome > 0) & (rng.random(_PULSES) < 0.75), crown, _VEGETATION)

    laspy = extras.load("laspy", "Generating scenes")
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.system_identifier = np.full(3, 0.01), "synthetic"
    las = laspy.LasData(header)
    las.x, las.y, las.z = xy[:, 0], xy[:, 1], z + rng.normal(0, 0.03, _PULSES)
    las.intensity = rng.integers(200, 1400, _PULSES)
    las.classification = codes
    las.synthetic = las.return_number = las.number_of_returns = np.ones(_PULSES, np.uint8)
    return las
