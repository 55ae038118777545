"""Starts a U-Net's maps before the call is matched to a trace, which takes the host as long as a third of them."""

import contextlib
from collections.abc import Callable
from typing import Any

from spconv_gs.inference.adapters import TYPES
from spconv_gs.inference.graphs import Graph
from spconv_gs.inference.replay import Replay
from spconv_gs.inference.values import Value, Values


class EarlyStart:
    """For one call. It guesses that this is like the last: a replay that gets other values builds its maps again."""

    def __init__(self, graph: Graph, kind: type, peek: Callable[[Any], Any], places: dict[Value, int]) -> None:
        self._graph, self._kind, self._peek, self._places = graph, kind, peek, places
        self._replay: Replay | None = None

    @classmethod
    def after(cls, graph: Graph | None, args: tuple[Any, ...], values: Values) -> "EarlyStart | None":
        """For a call whose first argument held all that the graph's maps read."""
        adapter = TYPES.get(type(args[0])) if args else None
        if graph is None or not graph.reads_ahead or adapter is None or adapter.peek is None:
            return None
        held = {id(part): at for at, part in enumerate(adapter.peek(args[0]))}
        if not all(id(values.get(value)) in held for value in graph.reads_ahead):
            return None
        places = {value: held[id(values[value])] for value in graph.reads_ahead}
        return cls(graph, type(args[0]), adapter.peek, places)

    def start(self, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is self._kind:
            # Whatever is wrong with the argument, the call goes on to say so.
            with contextlib.suppress(Exception):
                parts = self._peek(args[0])
                values = {value: parts[at] for value, at in self._places.items()}
                self._replay = self._graph.ready_for(values)
                if self._replay is not None:
                    self._replay.start(values)

    def end(self) -> None:
        if self._replay is not None:
            self._replay.drop_start()
