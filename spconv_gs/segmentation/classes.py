"""What the label codes in a file mean."""

import colorsys
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgba_array

IGNORED = -1
AUTO = "auto"
OWN_VOXEL_SIZE = 0.5
# Low and high noise, among the ASPRS codes.
NOISE = (7, 18)
_MOST_CLASSES = 256
_LARGEST_CODE = 2**32 - 2


class Class(NamedTuple):
    name: str
    # Any of these is read as the class, and the first is written for it.
    codes: tuple[int, ...]
    colour: str


class Scheme(NamedTuple):
    name: str
    voxel_size: float
    classes: tuple[Class, ...]

    @property
    def codes(self) -> set[int]:
        return {code for entry in self.classes for code in entry.codes}

    def decode(self, codes: np.ndarray) -> np.ndarray:
        labels = np.full(len(codes), IGNORED, np.int64)
        for label, entry in enumerate(self.classes):
            labels[np.isin(codes, entry.codes)] = label
        return labels

    def colours(self) -> np.ndarray:
        """Red, green and blue from 0 to 1, by label. The last row is for ignored points."""
        return to_rgba_array([*(entry.colour for entry in self.classes), "lightgrey"])[:, :3]

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """An ignored point gets the lowest code that is no class: 0, unless that is one."""
        codes = [*(entry.codes[0] for entry in self.classes), min(set(range(len(self.codes) + 1)) - self.codes)]
        return np.array(codes, np.min_scalar_type(max(codes)))[labels]


_ASPRS = (
    Class("ground", (2,), "burlywood"),
    Class("vegetation", (5, 3, 4), "forestgreen"),
    Class("building", (6,), "firebrick"),
)
# The 19 classes of the single-scan benchmark, in which moving objects join their standing kind.
_SEMANTIC_KITTI = (
    Class("car", (10, 252), "cornflowerblue"),
    Class("bicycle", (11,), "cyan"),
    Class("motorcycle", (15,), "navy"),
    Class("truck", (18, 258), "rebeccapurple"),
    Class("other-vehicle", (20, 13, 16, 256, 257, 259), "blue"),
    Class("person", (30, 254), "red"),
    Class("bicyclist", (31, 253), "deeppink"),
    Class("motorcyclist", (32, 255), "maroon"),
    Class("road", (40, 60), "orchid"),
    Class("parking", (44,), "pink"),
    Class("sidewalk", (48,), "indigo"),
    Class("other-ground", (49,), "crimson"),
    Class("building", (50,), "gold"),
    Class("fence", (51,), "darkorange"),
    Class("vegetation", (70,), "forestgreen"),
    Class("trunk", (71,), "saddlebrown"),
    Class("terrain", (72,), "yellowgreen"),
    Class("pole", (80,), "khaki"),
    Class("traffic-sign", (81,), "black"),
)
SCHEMES = {
    "asprs": Scheme("asprs", 0.5, _ASPRS),
    "semantickitti": Scheme("semantickitti", 0.1, _SEMANTIC_KITTI),
}


def parse(text: str) -> Scheme:
    """A scheme's name, or classes of the user's own, such as "ground=2,vegetation=5+3+4,9"."""
    if text in SCHEMES:
        return SCHEMES[text]
    classes: list[Class] = []
    for index, item in enumerate(text.split(",")):
        if not (match := re.fullmatch(r"(?:([^=]+)=)?\s*(\d+(?:\+\d+)*)", item.strip())):
            raise ValueError(f"--classes must be {', '.join(SCHEMES)}, {AUTO} or like ground=2,trees=5+4; got {item!r}")
        # The golden ratio keeps any number of hues apart.
        shade = colorsys.hsv_to_rgb((0.08 + index * 0.618) % 1, 0.75, (0.9, 0.65, 0.8)[index % 3])
        colour = "#" + bytes(round(255 * part) for part in shade).hex()
        classes.append(Class((match[1] or match[2]).strip(), tuple(map(int, match[2].split("+"))), colour))
    codes = [code for entry in classes for code in entry.codes]
    if len(set(codes)) < len(codes) or max(codes) > _LARGEST_CODE:
        raise ValueError(f"--classes must give each code once, and none above {_LARGEST_CODE}; got {text}")
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise ValueError(f"a model has 2 to {_MOST_CLASSES} classes, but --classes gives {len(classes)}: {text[:60]}")
    return Scheme(text, OWN_VOXEL_SIZE, tuple(classes))


def of_codes(codes: Iterable[int]) -> Scheme:
    """A class for each code. Negative ones mark points without a label."""
    if not (text := ",".join(str(code) for code in codes if code >= 0)):
        raise ValueError("no training point has a label")
    return parse(text)
