"""What the label codes in a file mean."""

from typing import NamedTuple

import numpy as np

IGNORED = -1


class Class(NamedTuple):
    name: str
    # Any of these is read as the class, and the first is written for it.
    codes: tuple[int, ...]
    colour: str


class Scheme(NamedTuple):
    name: str
    voxel_size: float
    suffixes: tuple[str, ...]
    classes: tuple[Class, ...]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        labels = np.full(len(codes), IGNORED, np.int64)
        for label, entry in enumerate(self.classes):
            labels[np.isin(codes, entry.codes)] = label
        return labels

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """An ignored point gets 0, which both formats read as unlabelled."""
        return np.array([*(entry.codes[0] for entry in self.classes), 0], np.uint32)[labels]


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
    "asprs": Scheme("asprs", 0.5, (".las", ".laz"), _ASPRS),
    "semantickitti": Scheme("semantickitti", 0.1, (".bin",), _SEMANTIC_KITTI),
}
