"""Follows what a model computes from its numbers of voxels, for every number that a level can have."""

import functools
import operator

import numpy as np

from spconv_gs.exporting.network import Level
from spconv_gs.inference.calls import Call
from spconv_gs.inference.values import Value, Values, resolved


class Counts:
    """It holds only those that vary. So `len(x) > 0` is a constant, and `len(x) > 100` is not."""

    def __init__(self) -> None:
        self._held: dict[Value, tuple[Level, np.ndarray]] = {}
        self._every_count = functools.cache(lambda most: np.arange(1, most + 1))

    def __contains__(self, value: Value) -> bool:
        return value in self._held

    def add(self, tensor: Value, level: Level) -> None:
        """The trace's tensor has that level's rows."""
        if tensor.rows is not None:
            self._held[tensor.rows.count] = level, self._every_count(level.capacity)

    def follow(self, call: Call, values: Values) -> bool:
        """A call that has run, on counts and constants. It fails if they are those of two levels."""
        read = {value: self._held[value] for value in call.reads if value in self._held}
        levels = {level for level, _ in read.values()}
        if len(levels) > 1 or call.kwargs:
            return False
        operands = resolved(call.args, values | {value: numbers for value, (_, numbers) in read.items()})
        takes_arrays = call.function in vars(operator).values()
        results = (call.function if takes_arrays else np.frompyfunc(call.function, len(operands), 1))(*operands)
        if (results != values[call.outs[0]]).any():
            self._held[call.outs[0]] = levels.pop(), results
        return True
