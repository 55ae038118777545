"""Lets torch.func and forward-mode gradients through kernels that take plain tensors by address."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from spconv_gs import _torch
from spconv_gs._torch import transforms_active

# No offset into a storage comes near a terabyte, and most addresses lie above that.
OFFSET_BITS = 40
_NO_CONTEXT = contextlib.nullcontext()


def untransformed() -> Any:
    """A context whose results are plain tensors, as maps must be: kernels read them, and they outlive a transform."""
    return _torch.no_transforms() if transforms_active() else _NO_CONTEXT


def unwrapped_coords(coords: Tensor) -> Tensor:
    while isinstance(coords, Tensor) and _torch.is_wrapped(coords):
        if _torch.is_batched(coords):
            raise RuntimeError(
                "vmap can run over features and weights, but not over coordinates, as each cloud has maps of its own. "
                "Join the clouds into one batch with collate"
            )
        coords = _torch.unwrapped(coords)
    return coords


def materialized(tensor: Tensor) -> Tensor:
    """Torch gives some derivatives, such as the second of `abs`, as zeros without memory."""
    return tensor.clone() if _torch.is_zero_tensor(tensor) else tensor


def check_allocated(*tensors: Tensor | None) -> None:
    """Sharding and offloading free a tensor's memory but leave its shape. Its address is then its offset alone."""
    try:
        for tensor in tensors:
            if tensor is not None and not tensor.data_ptr() >> OFFSET_BITS and _is_freed(tensor):
                break
        else:
            return
    except RuntimeError as error:
        raise RuntimeError(
            "sparse layers need tensors with memory of their own. For batched gradients (is_grads_batched, "
            "vectorize=True), use torch.func.vmap or jacrev"
        ) from error
    raise RuntimeError(
        f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory: it was freed, sharded or offloaded. "
        "Call a sharded module itself, not its parts or its forward, and have it return tensors or sparse tensors, in "
        "plain containers if any"
    )


def _is_freed(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size()


class Function(torch.autograd.Function):
    """A step with `setup_context` and `jvp`. Under vmap it runs once for each entry."""

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """`apply`, whose Python wrapper costs 20 us and only torch.func needs."""
        if transforms_active():
            return cls.apply(*arguments)
        return _torch.bare_apply(cls)(*_torch.unwrap_dead_wrappers(arguments))

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        def entry(index: int) -> list[Any]:
            pairs = zip(arguments, in_dims, strict=True)
            return [value.select(dim, index) if isinstance(dim, int) else value for value, dim in pairs]

        results = [cls.call(*entry(index)) for index in range(info.batch_size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def release(ctx: Any, *names: str) -> None:
    """Lets maps go with the saved tensors, whose error a second backward pass must meet first."""
    if not _torch.graph_is_kept():
        for name in names:
            setattr(ctx, name, None)


def outer_tangents() -> Any:
    """A context for `jvp`, where torch turns tangents off, and would drop those of an outer transform."""
    return _torch.tangents_enabled(True)


def product_rule(product: Callable[..., Tensor], factors: Sequence[Tensor], tangents: Sequence[Any]) -> Tensor:
    """The tangent of a product that is linear in each of its two factors. A constant factor's tangent is None."""
    with outer_tangents():
        first, second = (forward_ad.unpack_dual(factor).primal for factor in factors)
        pairs = (tangents[0], second), (first, tangents[1])
        terms = [product(left, right) for left, right in pairs if left is not None and right is not None]
        return sum(terms[1:], terms[0])


class LinearMap(Function):
    """`apply(values, *constants)`, which is linear in `values`. It and its `adjoint` are each other's gradients."""

    @staticmethod
    def forward(
        values: Tensor, apply: Callable[..., Tensor], adjoint: Callable[..., Tensor], *constants: Any
    ) -> Tensor:
        return apply(materialized(values), *constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.map, ctx.adjoint, *constants = inputs
        save(ctx, *constants)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        constants, maps = ctx.saved_tensors, (ctx.adjoint, ctx.map)
        release(ctx, "adjoint", "map")
        return LinearMap.call(gradient, *maps, *constants), *[None] * (2 + len(constants))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return LinearMap.call(tangent, ctx.map, ctx.adjoint, *ctx.saved_tensors)
