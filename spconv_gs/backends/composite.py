"""A back end that takes whole families of kernels from others."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

from kernel_maps.sites import Sites
from spconv_gs.backends.base import Backend, MapProblem, Norm, NormProblem


class Composite(Backend):
    """Whatever a layer calls is the other back end's own, so only the first use pays."""

    @abstractmethod
    def _for(self, family: str) -> Backend:
        """The back end of "map", "convolution", "channelwise" or "norm"."""

    @cached_property
    def has_static_maps(self) -> bool:  # type: ignore[override]
        return all(self._for(family).has_static_maps for family in ("map", "convolution", "channelwise"))

    @cached_property
    def sites(self) -> type[Sites]:  # type: ignore[override]
        return self._for("map").sites

    def expect_map(self, problem: MapProblem) -> None:
        self._for("map").expect_map(problem)

    def plan_norm(self, problem: NormProblem) -> Norm | None:
        return self._for("norm").plan_norm(problem)

    @cached_property
    def plan_elementwise(self) -> Any:
        return self._for("channelwise").plan_elementwise

    @cached_property
    def dense(self) -> Any:
        return self._for("channelwise").dense

    @cached_property
    def sum_pool(self) -> Any:
        return self._for("channelwise").sum_pool

    @cached_property
    def max_pool(self) -> Any:
        return self._for("channelwise").max_pool

    @cached_property
    def max_pool_gradient(self) -> Any:
        return self._for("channelwise").max_pool_gradient
