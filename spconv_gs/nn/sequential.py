"""Sparse layers and plain torch modules, one after another."""

from typing import Any

from torch import nn

from spconv_gs._torch import AnyBatchNorm, children, inner_module
from spconv_gs.conversions import Conversions
from spconv_gs.nn.norm import batch_norm


class SparseModule(nn.Module):
    """A base that gets a module the sparse tensor itself in a `Sequential`, though it holds no sparse layer."""


class Sequential(nn.Sequential):
    """As torch's, but a module that is not sparse gets the features [rows, channels], and must keep their rows.

    A module is sparse if it, or any module within it, derives from a class of this package.
    """

    def forward(self, x: Any) -> Any:
        for module in self:
            x = applied(module, x) if isinstance(x, Conversions) else module(x)
        return x


def applied(module: nn.Module, x: Any) -> Any:
    """The module's result on a sparse tensor, or else on its features."""
    inner = inner_module(module)
    if _is_sparse(inner):
        return module(x)
    return x._with_features(batch_norm(module, x.features) if isinstance(inner, AnyBatchNorm) else module(x.features))


def _is_sparse(module: nn.Module) -> bool:
    # Not `object`, whose module torch 2.7 cannot trace.
    for kind in type(module).__mro__[:-1]:
        if kind.__module__.startswith("spconv_gs."):
            return True
    return any(child is not None and _is_sparse(child) for child in children(module).values())
