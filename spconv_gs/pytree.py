"""Lets torch.export, FSDP and whatever else walks nested arguments find the tensors inside a sparse tensor."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spconv_gs._torch import pytree, register_pytree_flatten_spec, transformed


class Bounds:
    """What is not a tensor. It also remembers its source, so that a round trip keeps maps and ancestry."""

    def __init__(self, shape: Any, batch_size: int | None, source: Any = None, coords: Tensor | None = None) -> None:
        self.shape = None if shape is None else tuple(int(size) for size in shape)
        self.batch_size = None if batch_size is None else int(batch_size)
        self.source: Any = None if torch.compiler.is_compiling() else source
        self.coords = None if self.source is None else coords

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bounds) and (self.shape, self.batch_size) == (other.shape, other.batch_size)

    def __hash__(self) -> int:
        return hash((self.shape, self.batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bounds, (self.shape, self.batch_size)

    def __repr__(self) -> str:
        return f"(shape={self.shape}, batch_size={self.batch_size})"


def _left_by_jvp(coords: Tensor, bounds: Bounds) -> bool:
    """`torch.func.jvp` gives its result a view of the coordinates, and that result's tangent zeros in their place."""
    if bounds.coords is None or not transformed() or coords.shape != bounds.coords.shape:
        return False
    return not coords.any() or coords.equal(bounds.coords)


def pass_for_a_dataclass(kind: type[Any], rest: str) -> None:
    """FSDP, DDP and Lightning look inside dataclasses alone, to cast features and to hook their gradients.

    They then assign the fields to a copy, or give them to the constructor. `rest` names a field that they cannot look
    into, which carries all but the features, so that maps and ancestry survive.
    """
    model = dataclasses.make_dataclass(kind.__name__, [rest, "features"], repr=False, eq=False)
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(kind, name, getattr(model, name))


def register(
    kind: type[Any],
    name: str,
    parts: Callable[[Any], tuple[Tensor, Tensor, Any, int | None]],
    with_features: Callable[[Any, Tensor], Any],
    coords_name: str,
) -> None:
    """`kind` is built from what `parts` returns. Exported programs store `name`."""

    def flatten(x: Any) -> tuple[list[Any], Bounds]:
        features, coords, shape, batch_size = parts(x)
        return [features, coords], Bounds(shape, batch_size, x, coords)

    def flatten_with_keys(x: Any) -> tuple[list[tuple[Any, Any]], Bounds]:
        leaves, bounds = flatten(x)
        return list(zip(map(pytree.GetAttrKey, ("features", coords_name)), leaves, strict=True)), bounds

    def unflatten(leaves: Any, bounds: Bounds) -> Any:
        features, coords = leaves
        if not (isinstance(features, Tensor) and isinstance(coords, Tensor)):
            return [features, coords]  # Torch also maps trees to other things, such as their dynamic shapes.
        if features.ndim > 2 and coords.ndim > 2:
            raise ValueError("a sparse tensor cannot be stacked or batched by vmap: take its features, or use collate")
        if coords is bounds.coords or _left_by_jvp(coords, bounds):
            return with_features(bounds.source, features)
        return kind(features, coords, bounds.shape, bounds.batch_size)

    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=lambda bounds: json.dumps([bounds.shape, bounds.batch_size]),
        from_dumpable_context=lambda text: Bounds(*json.loads(text)),
        flatten_with_keys_fn=flatten_with_keys,
    )
    if torch.__version__ < "2.7":  # Its exported programs take their arguments apart by a registry of their own.
        register_pytree_flatten_spec(kind, lambda x, _: flatten(x)[0])
