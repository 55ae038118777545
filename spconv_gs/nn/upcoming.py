"""When a kernel is missing, tells the back ends what the rest of the model will launch, so that all compile at once.

A wrong guess costs time alone: each launch still asks for its own kernel.
"""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from kernel_maps.geometry import Geometry
from spconv_gs import backends, planning
from spconv_gs._torch import no_dispatch_modes, parameters, running_modules, running_node
from spconv_gs.autograd.norm import Step
from spconv_gs.backends.base import Backend, Epilogue, Kernel, MapProblem, Pass, Plan, Problem
from spconv_gs.backends.jit import expected
from spconv_gs.tensor import SparseTensor


class Upcoming:
    """A model's forward pass, under this thread's settings. Layers describe themselves in `_announce(upcoming)`."""

    def __init__(self, model: nn.Module, device_type: str, coords: Tensor | None) -> None:
        """`coords` are those of a native input. Other libraries' are int32."""
        self.modules, self._device_type = list(model.modules()), device_type
        self._coords = torch.int32 if coords is None else coords.dtype
        self._seen: dict[tuple[Any, ...], Kernel] = {}
        # The layers so far whose kernels can sum their columns for a norm.
        self.summing: set[nn.Module] = set()

    def operands_of(self, layer: nn.Module) -> tuple[Backend, torch.device, torch.dtype] | None:
        """The dtype is the one to compute in. It reads no `weight`, which would run a parametrization."""
        held = next(layer.parameters(), None)
        if held is None or held.device.type != self._device_type or held.dtype not in backends.DTYPES:
            return None
        kind = self._device_type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else held.dtype
        return backends.choose(held.device, dtype).ahead(), held.device, dtype

    def convolution(
        self,
        layer: nn.Module,
        geometry: Geometry | None,
        channels: tuple[int, int],
        groups: int = 1,
        inverse: bool = False,
        generates: Geometry | None = None,
        offsets_first: bool = False,
    ) -> None:
        """A pointwise layer has no `geometry`. `generates` is the window that chooses the outputs, if not its own.

        With `offsets_first`, the weight lies as [offsets, in, out].
        """
        if not (operands := self.operands_of(layer)):
            return
        (backend, device, dtype), bias = operands, parameters(layer).get("bias")
        precision = planning.fp32_precision() if dtype is torch.float32 else "ieee"
        offsets = 1 if geometry is None else math.prod(geometry.kernel_shape)
        sizes = (offsets, groups, channels[0] // groups, channels[1] // groups)
        problem = Problem.uniform(device, dtype, *sizes, precision)
        if (key := (problem, bias is None, geometry, inverse, offsets_first)) not in self._seen:
            self._seen[key] = kernel = backend.kernel(problem, Pass.FORWARD)
            if geometry is not None:
                keeps_sites = inverse or geometry.kind == "submanifold"
                window = None if keeps_sites else (generates or geometry).reach
                backend.expect_map(MapProblem(device, self._coords, geometry, inverse, window))
            epilogue = None if bias is None else Epilogue(None, bias)
            # Autocast's copy has the usual layout.
            in_place = offsets_first and next(layer.parameters()).dtype is dtype
            ((in_place and kernel.for_offsets_first(epilogue)) or kernel).expect(epilogue)
        if bias is None and self._seen[key].sums_columns:
            self.summing.add(layer)


def announce(device_type: str = "cuda") -> None:
    with no_dispatch_modes():
        _announce_forward(device_type)
        _announce_backward()


def _announce_forward(device_type: str) -> None:
    """Of the outermost module that is running."""
    if not (running := list(running_modules())):
        return
    grids = [each._grid for _, arguments in running for each in arguments if isinstance(each, SparseTensor)]
    upcoming = Upcoming(running[-1][0], device_type, grids[0].level.coords if grids else None)
    for module in upcoming.modules:
        if describe := getattr(type(module), "_announce", None):
            # A layer that cannot run says so in its own call.
            with contextlib.suppress(ValueError, RuntimeError):
                describe(module, upcoming)


def _announce_backward() -> None:
    """Of every step that the running one leads to."""
    seen, pending = set(), [running_node()]
    # Most layers repeat another, and naming a kernel reads files.
    once = functools.cache(lambda expect, *arguments: expect(*arguments))
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        call = getattr(node, "call", None)
        if isinstance(step := getattr(node, "step", None), Step):
            once(step.kernels.expect, node.needs_input_grad[5], True)
            call = step.call
        if type(call) is tuple and call and isinstance(call[0], Plan):
            once(_announce_gradients, call, *node.needs_input_grad[:2])


def _announce_gradients(call: Any, needs_features: bool, needs_weight: bool) -> None:
    plan, tables, reverse, transposed = call
    if needs_features:
        plan.kernels[Pass.FORWARD if transposed else Pass.INPUT_GRADIENT].expect(None)
    if needs_weight:
        plan.kernels[Pass.WEIGHT_GRADIENT].expect(None)
    # A layer and its inverse share the pairs of the forward table.
    if (needs_features or (needs_weight and reverse)) and (sites := getattr(tables, "inputs", None)):
        coords: Tensor = sites.coords
        plan.backend.expect_map(MapProblem(coords.device, coords.dtype, tables.geometry, not reverse, None))


expected.predictors.append(announce)
