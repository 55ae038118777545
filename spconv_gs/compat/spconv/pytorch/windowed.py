"""What spconv's convolutions and pools share."""

from typing import Any

import torch

from kernel_maps.geometry import Geometry, PerAxis, per_axis
from spconv_gs._torch import buffers
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, Voxels
from spconv_gs.convert import VOXEL_COUNT
from spconv_gs.grid import Grid

_WINDOW = {"kernel_size", "stride", "padding", "dilation", "output_padding", "subm", "transposed"}


class WindowedModule(SparseModule):
    _geometry: Geometry

    def __init__(
        self,
        ndim: int,
        window: tuple[PerAxis, PerAxis, PerAxis, PerAxis],
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.indice_key, self.algo, self.record_voxel_count = ndim, indice_key, algo, record_voxel_count
        self.kernel_size, self.stride, self.padding, self.dilation = (
            list(per_axis(label, value, ndim, least))
            for label, value, least in zip(
                ("kernel_size", "stride", "padding", "dilation"), window, (1, 1, 0, 1), strict=True
            )
        )
        if record_voxel_count:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def _place_window(self) -> None:
        self._geometry = Geometry.of("regular", self.ndim, self.kernel_size, self.stride, self.padding, self.dilation)

    def __setattr__(self, name: str, value: Any) -> None:
        """spconv reads its window at each call, so programs may assign it."""
        if name == "act_type" and getattr(value, "name", None) != "None_":
            raise ValueError("act_type is not offered: keep the activation as a layer, which sg.optimize will fuse")
        super().__setattr__(name, value)
        if name in _WINDOW and "_geometry" in vars(self):
            self._place_window()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_geometry" not in state:
            raise TypeError(
                f"this {type(self).__name__} was pickled by spconv itself. Save the model's state_dict() there, "
                "and load that here"
            )
        super().__setstate__(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if VOXEL_COUNT in buffers(self):
            state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return buffers(self).get(VOXEL_COUNT)

    def _output(self, x: SparseConvTensor, source: Grid, features: torch.Tensor, grid: Grid) -> SparseConvTensor:
        """The result of taking `x`, which lies on `source`, to other voxels."""
        if self.record_voxel_count and (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=grid.rows)
        y = x._moved(features, grid, Voxels(None, grid))
        if self.indice_key is not None:
            y.indice_dict[self.indice_key] = IndiceData(x._voxels, source, self._geometry)
        return y
