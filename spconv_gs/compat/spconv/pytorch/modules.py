"""spconv's containers, and the torch layers that it wraps."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from spconv_gs._torch import AnyBatchNorm, children, inner_module
from spconv_gs.autograd.batch_norm import AccurateStatistics, needs_accurate_statistics
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.nn import FusedBlock
from spconv_gs.nn.layouts import MarksLayout
from spconv_gs.nn.norm import batch_norm

_MAY_NORMALISE = (AnyBatchNorm, nn.Sequential)


class SparseModule(nn.Module):
    """Inside `SparseSequential`, a subclass gets the sparse tensor, and any other layer its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


class SparseSequential(SparseModule):
    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in [*(args[0].items() if named else enumerate(args)), *kwargs.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in children(self):
            raise ValueError(f"this SparseSequential already has a layer named {name!r}")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(children(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(children(self).values())

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def forward(self, input: Any) -> Any:
        for module in children(self).values():
            # Only a module with children can be a wrapper, and few layers here have any.
            takes_sparse = isinstance(module, _SPARSE) or (children(module) and is_spconv_module(module))
            if takes_sparse or not isinstance(input, SparseConvTensor):
                input = module(input)
            else:
                input = input.replace_feature(on_features(module, input._features))
        return input


def on_features(module: nn.Module, features: Tensor) -> Tensor:
    accurate = isinstance(module, _MAY_NORMALISE) and needs_accurate_statistics(features)
    return batch_norm(module, features) if accurate else module(features)


class _OnFeatures(nn.Module):
    """Runs the torch layer that follows it among a class's bases, on a sparse tensor or a plain one."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        if not needs_accurate_statistics(getattr(input, "features", input)):
            return super().forward(input)
        with AccurateStatistics():
            return super().forward(input)


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


class Identity(nn.Identity):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


_SPARSE = (SparseModule, SparseBatchNorm, SparseReLU, FusedBlock)


def is_spconv_module(module: object) -> bool:
    """Also inside a wrapper, such as FSDP's."""
    return isinstance(module, _SPARSE) or (isinstance(module, nn.Module) and isinstance(inner_module(module), _SPARSE))


def is_sparse_conv(module: object) -> bool:
    """Of spconv's layers, only convolutions have a weight to lay out."""
    return isinstance(module, SparseModule) and isinstance(module, MarksLayout)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name
