"""What a back end must offer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps.sites import Sites
from kernel_maps.table import Table


class Epilogue(NamedTuple):
    """`relu(sums * scale + bias + residual)`, applied before the sums are rounded."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    relu: bool = False

    def apply(self, sums: Tensor) -> Tensor:
        if self.scale is not None:
            sums.mul_(self.scale)
        for term in (self.bias, self.residual):
            if term is not None:
                sums.add_(term)
        return sums.relu_() if self.relu else sums


class Backend(ABC):
    """Two kernels over a `Table`, and a way to build tables. Sums are kept in at least fp32."""

    name: str
    sites: type[Sites]
    default_dataflow: str

    def __init__(self, dataflow: str | None = None) -> None:
        self.dataflow = dataflow or self.default_dataflow

    @abstractmethod
    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run such tensors, or None if it can."""

    @abstractmethod
    def conv(
        self,
        features: Tensor,
        weight: Tensor,
        table: Table,
        mirrored: bool,
        transposed: bool,
        groups: int,
        epilogue: Epilogue | None,
    ) -> Tensor:
        """`out[row] = sum over k of features[table[k, row]] @ weight[:, k].T`, for [out, *kernel, in / groups].

        `mirrored` takes the weight's offsets last to first. `transposed` maps its `out` side to its `in` side.
        """

    @abstractmethod
    def wgrad(
        self, features: Tensor, gradient: Tensor, table: Table, swapped: bool, groups: int, dtype: torch.dtype
    ) -> Tensor:
        """[out, offsets, in / groups]: each offset's sum over its pairs of `outer(gradient, features)`.

        The table's rows are the gradient's and its entries the features', or the other way if `swapped`.
        """
