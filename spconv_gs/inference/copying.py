"""A copy of a model that shares nothing with it."""

import copy
import itertools
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from spconv_gs.inference.state import State


def independent_copy(model: nn.Module) -> nn.Module:
    """`deepcopy` fails on a tensor that has a gradient function, and leaves closures pointing at the original."""
    held = State([model], for_copy=True)
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in held.found(Tensor) if not each.is_leaf}
    parts = list(itertools.chain(model.modules(), model.parameters(), model.buffers()))

    def leads_to_model(thing: Any) -> bool:
        return any(map(State([thing], for_copy=True).holds, parts))

    cells = {id(cell): (cell, CellType()) for cell in held.found(CellType) if leads_to_model(cell)}
    functions = []
    for function in held.found(FunctionType):
        closure = function.__closure__ or ()
        if any(id(cell) in cells for cell in closure) or (
            function.__defaults__ and leads_to_model(function.__defaults__)
        ):
            closure = tuple(cells.get(id(cell), (None, cell))[1] for cell in closure)
            twin = memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=closure)
            twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
            functions.append((function, twin))
    copied = copy.deepcopy(model, memo)
    for cell, twin_cell in cells.values():
        twin_cell.cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for function, twin in functions:
        twin.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    return copied
