"""The conversions of `torch.Tensor` that training frameworks call on whatever a model takes and returns."""

from abc import abstractmethod
from typing import Any, TypeVar

import torch

Sparse = TypeVar("Sparse", bound="Conversions")


class Conversions:
    __slots__ = ()
    _features: torch.Tensor

    @abstractmethod
    def to(self: Sparse, *args: Any, **kwargs: Any) -> Sparse: ...

    @abstractmethod
    def _with_features(self: Sparse, features: torch.Tensor, /) -> Sparse: ...

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    def float(self: Sparse) -> Sparse:
        return self.to(torch.float32)

    def double(self: Sparse) -> Sparse:
        return self.to(torch.float64)

    def half(self: Sparse) -> Sparse:
        return self.to(torch.float16)

    def bfloat16(self: Sparse) -> Sparse:
        return self.to(torch.bfloat16)

    def cpu(self: Sparse) -> Sparse:
        return self.to("cpu")

    def cuda(self: Sparse, device: torch.device | str | int | None = None, non_blocking: bool = False) -> Sparse:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def detach(self: Sparse) -> Sparse:
        return self._with_features(self._features.detach())
