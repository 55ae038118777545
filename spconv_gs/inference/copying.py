"""A copy of a model that shares nothing with it."""

import copy
import functools
import itertools
import weakref
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from torch import Tensor, nn

from spconv_gs.inference.state import State

_HELD_BY_FUNCTIONS = ("__defaults__", "__kwdefaults__", "__dict__")


def independent_copy(model: nn.Module) -> nn.Module:
    """`deepcopy` fails on a tensor that has a gradient function, and leaves closures pointing at the original."""
    held = State([model], for_copy=True)
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in held.found(Tensor) if not each.is_leaf}
    parts = dict(itertools.chain(model.named_modules(), model.named_parameters(), model.named_buffers()))
    attributes = [each for module in model.modules() for each in vars(module).values()]
    ids = {*map(id, parts.values()), *(id(each) for each in attributes if isinstance(each, list | dict | set))}

    def leads_to_model(thing: Any) -> bool:
        return id(thing) in ids or not ids.isdisjoint(State([thing], for_copy=True).ids)

    cells = {id(cell): (cell, CellType()) for cell in held.found(CellType) if leads_to_model(cell)}
    functions = list(filter(leads_to_model, held.found(FunctionType)))
    for function in functions:
        closure = tuple(cells.get(id(cell), (None, cell))[1] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=closure)
    # These cannot be made before the copy of their object, so a partial stands for each and is filled later.
    bound = [
        *(each for each in held.found(weakref.ref) if type(each) is weakref.ref and id(each()) in ids),
        *(each for each in held.found(MethodType) if id(each.__func__) in memo),
        *(each for each in held.found(BuiltinMethodType | MethodWrapperType) if id(each.__self__) in ids),
    ]
    memo |= {id(each): functools.partial(each) for each in bound}
    # The copy of a proxy would be a second module, which `eval` does not reach.
    memo |= {id(each): each for each in held.found(weakref.CallableProxyType)}
    copied = copy.deepcopy(model, memo)
    for cell, twin_cell in cells.values():
        twin_cell.cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for function, name in itertools.product(functions, _HELD_BY_FUNCTIONS):
        value = getattr(function, name)
        setattr(memo[id(function)], name, copy.deepcopy(value, memo) if leads_to_model(value) else copy.copy(value))
    for each in bound:
        memo[id(each)].__setstate__((_bound_to_copy(each, memo), (), {}, None))
    _refuse_shared(copied, parts)
    return copied


def _bound_to_copy(bound: Any, memo: dict[int, Any]) -> Any:
    if type(bound) is weakref.ref:
        return weakref.ref(copy.deepcopy(bound(), memo))
    owner = copy.deepcopy(bound.__self__, memo)
    return MethodType(memo[id(bound.__func__)], owner) if type(bound) is MethodType else getattr(owner, bound.__name__)


def _refuse_shared(copied: nn.Module, originals: dict[str, Any]) -> None:
    reached = State([copied], for_copy=True)
    for name, part in originals.items():
        if reached.holds(part):
            raise ValueError(
                f"a copy of this {type(copied).__name__} would still use {name or 'the root'} of the original, through "
                "what cannot be copied, such as a cache, a proxy or a class that a function made: "
                "hold it as a plain attribute, or use optimize(model, inplace=True)"
            )
