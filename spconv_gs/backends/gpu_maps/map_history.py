"""Guesses which maps a new grid will need, from those that the grids before it needed.

A network asks for its maps one at a time, but building them together takes one read-back and a few launches
instead of dozens. A wrong guess costs time alone: the maps are the same however they are built.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from kernel_maps.geometry import Geometry

MOST_HALVINGS = 5

# (geometry, toward_fine, the source's level less the query's)
Search = tuple[Geometry, bool, int]


@functools.cache
def halving(axes: int) -> Geometry:
    return Geometry.of("regular", axes, 2, 2)


class Usage:
    """How often a grid was halved, and for each search the levels that asked for it, as bits."""

    def __init__(self) -> None:
        self.halvings = 0
        self.searches: dict[Search, int] = {}

    def note(self, search: Search, level: int) -> None:
        self.searches[search] = self.searches.get(search, 0) | 1 << level


class MapPrediction(NamedTuple):
    """What both of two earlier grids needed, so that grids with different uses, taken in turn, waste nothing."""

    older: Usage
    newer: Usage

    @property
    def halvings(self) -> int:
        return min(self.older.halvings, self.newer.halvings)

    def levels(self, search: Search) -> int:
        return self.older.searches.get(search, 0) & self.newer.searches.get(search, 0)


NOTHING = MapPrediction(Usage(), Usage())
_predictions: dict[Hashable, MapPrediction] = {}


def predict(kind: Hashable) -> tuple[MapPrediction, Usage]:
    """The prediction for a new grid of this kind, and the record to keep of it."""
    prediction, usage = _predictions.get(kind, NOTHING), Usage()
    _predictions[kind] = MapPrediction(prediction.newer, usage)
    return prediction, usage
