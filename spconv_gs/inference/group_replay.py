"""A group's passes on padded rows: one graph for the forward pass, and one for each chain's backward pass.

The graphs own the activations. What goes to autograd or to the user is a copy, of the real rows. Without a GPU the
same steps run in a loop.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs import _torch, backends
from spconv_gs.inference.blocks import Pass
from spconv_gs.inference.capture import CaptureFailed, Streams, captured, free, reserve
from spconv_gs.inference.chains import Chain
from spconv_gs.inference.layout import has_rows
from spconv_gs.inference.padding import rows_of
from spconv_gs.inference.values import Rows, Value, Values, log

# The results that a backward pass holds at once: the gradient of a chain and those of a block. A residual adds one.
_GRADIENTS = 3
# The map that counts a tensor's rows, and whether those are its outputs.
_Side = tuple[int, int]


class _Gradients:
    """Of parameters of one dtype, by their places."""

    def __init__(self, held: dict[int, Tensor]) -> None:
        self._shapes = [(place, each.shape if each.ndim != 1 else None) for place, each in held.items()]
        self._flat, self._sizes = [each.view(-1) for each in held.values()], [each.numel() for each in held.values()]

    def copy_to(self, found: list[Any]) -> None:
        """With one allocation. `cat` would give a large weight no more threads than a bias."""
        copies = self._flat[0].new_empty(sum(self._sizes)).split_with_sizes(self._sizes)
        _torch.foreach_copy_(copies, self._flat)
        for (place, shape), copy in zip(self._shapes, copies, strict=True):
            found[place] = copy if shape is None else copy.view(shape)


class _Backward:
    """Where a backward pass takes the gradient of a chain's result, and leaves those of its inputs."""

    def __init__(self, gradient: Tensor, found: list[Any], sides: list[_Side | None], static_maps: Any) -> None:
        self.load, self._inputs = static_maps.loader(gradient), len(found)
        self._sides = {place: side for place, side in enumerate(sides) if side and found[place] is not None}
        self._unload = static_maps.unloader([found[place] for place in self._sides], gradient.device)
        fixed = {place: each for place, each in enumerate(found) if each is not None and not sides[place]}
        # Mixed dtypes would make torch copy them one by one.
        dtypes = dict.fromkeys(each.dtype for each in fixed.values())
        self._by_dtype = [
            _Gradients({place: each for place, each in fixed.items() if each.dtype is dtype}) for dtype in dtypes
        ]
        self.graph: torch.cuda.CUDAGraph | None = None

    def copies(self, maps: list[Any]) -> list[Any]:
        found: list[Any] = [None] * self._inputs
        rows = [maps[number].rows[side] for number, side in self._sides.values()]
        for place, copy in zip(self._sides, self._unload(rows), strict=True):
            found[place] = copy
        for some in self._by_dtype:
            some.copy_to(found)
        return found


class GroupReplay:
    def __init__(
        self, chains: list[Chain], sides: dict[Rows, _Side], weights: Values, values: Values, maps: list[Any]
    ) -> None:
        self._chains, self._device = chains, chains[0].out.device
        static_maps: Any = backends.choose(self._device, chains[0].out.dtype).static_maps
        self._static_maps = static_maps
        self._memories = [weakref.ref(each.memory) for each in maps]
        named = {value for chain in chains for value in chain.values.values()}
        self.sides = {value: sides[rows_of(value)] for value in named if has_rows(value) and rows_of(value) in sides}
        given = {value for chain in chains for value in (*chain.inputs, *chain.statistics)}
        self._static = {value: weights[value] for value in given if value in weights}
        inputs = given - self._static.keys() - {chain.out for chain in chains}
        self._static |= {value: values[value].new_zeros(self._padded_size(value, maps)) for value in inputs}
        self._loaders = [(value, static_maps.loader(self._static[value])) for value in inputs]
        self._result_sides = [sides[rows_of(chain.out)] for chain in chains]
        self._addresses = {
            chain: [(at, weights[each].data_ptr()) for at, each in enumerate(chain.inputs) if each in weights]
            for chain in chains
        }
        # Each chain's list, after the forward pass. No backward pass may reuse these, as chains can run in any order.
        self.tensors: dict[Chain, list[Any]] = {}
        self._backward: dict[Any, _Backward | None] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        if self._device.type == "cuda":
            with torch.no_grad():
                self._graph = captured(lambda streams: self._first_forward(values, maps, streams), self._device)[0]

    def __del__(self) -> None:
        free(vars(self))

    def reads(self, maps: list[Any]) -> bool:
        return all(memory() is each.memory for memory, each in zip(self._memories, maps, strict=True))

    def run(self, values: Values, maps: list[Any]) -> "Replayed":
        with torch.no_grad():
            for value, load in self._loaders:
                load(values[value])
            self._forward(maps) if self._graph is None else self._graph.replay()
        results = self._unload([maps[number].rows[side] for number, side in self._result_sides])
        return Replayed(self, maps, dict(zip(self._chains, results, strict=True)))

    def _padded_size(self, value: Value, maps: list[Any]) -> tuple[int, ...]:
        if value not in self.sides:
            return value.shape
        number, side = self.sides[value]
        return maps[number].padded().rows[side], *value.shape[1:]

    def _first_forward(self, values: Values, maps: list[Any], streams: Streams) -> None:
        """Each stream reserves memory for the backward passes too."""
        sizes = [
            math.prod(self._padded_size(value, maps)) * value.dtype.itemsize
            for chain in self._chains
            for value in chain.kept
        ]
        blocks = [block for chain in self._chains for block in chain.blocks]
        gradients = _GRADIENTS + any(block.step.residual for block in blocks)
        reserve(sum(sizes) + gradients * max(sizes), self._device)
        if trained := [block for block in blocks if values[block.step.weight].requires_grad]:
            main, aside = torch.cuda.current_stream(), streams.tables[0]
            pairs = max(maps[block.map].pair_bytes for block in trained)
            size = pairs + max(sizes) + max(block.step.scratch_bytes for block in trained)
            aside.wait_stream(main)
            with torch.cuda.stream(aside):
                reserve(size, self._device)
            main.wait_stream(aside)
        self._forward(maps)

    def _forward(self, maps: list[Any]) -> None:
        static, padded = dict(self._static), [each.padded() for each in maps]
        for chain in self._chains:
            inputs, statistics = ([static[value] for value in some] for some in (chain.inputs, chain.statistics))
            self.tensors[chain] = chain.forward(inputs, statistics, padded, True)
            static[chain.out] = self.tensors[chain][chain.last]
        self._unload = self._static_maps.unloader([static[chain.out] for chain in self._chains], self._device)

    def backward(self, chain: Chain, inputs: list[Tensor], gradient: Tensor, maps: Any, needs: Any) -> _Backward | None:
        """Runs it, unless a weight has moved since the forward pass, as a sharded one may."""
        if any(inputs[at].data_ptr() != address for at, address in self._addresses[chain]) or _torch.dispatch_modes():
            return None
        if self._graph is None:
            padded = torch.full_like(self.tensors[chain][chain.last], torch.nan)
            padded[: gradient.shape[0]] = gradient
            return self._backward_on(chain, padded, maps, needs, None)
        if (chain, needs) not in self._backward:
            self._backward[chain, needs] = self._captured(chain, maps, needs)
        if (backward := self._backward[chain, needs]) and backward.graph:
            backward.load(gradient)
            backward.graph.replay()
        return backward

    def _backward_on(self, chain: Chain, gradient: Tensor, maps: list[Any], needs: Any, aside: Any) -> _Backward:
        on = Pass(list(self.tensors[chain]), [each.padded() for each in maps], True, aside=aside)
        buffers = [gradient, *chain.backward(on, gradient, needs)]
        if aside is not None:  # They are read before another graph runs, so the next may take their memory.
            buffers = [None if each is None else _unowned(each) for each in buffers]
        return _Backward(buffers[0], buffers[1:], list(map(self.sides.get, chain.inputs)), self._static_maps)

    def _captured(self, chain: Chain, maps: list[Any], needs: Any) -> _Backward | None:
        made: list[_Backward] = []

        def run(streams: Streams) -> None:
            gradient, aside = torch.empty_like(self.tensors[chain][chain.last]), streams.tables[0]
            aside.wait_stream(torch.cuda.current_stream())
            made.append(self._backward_on(chain, gradient, maps, needs, aside))

        try:
            graph, _ = captured(run, self._device, self._graph)
        except (CaptureFailed, torch.OutOfMemoryError) as error:
            cause = str(error).partition(". ")[0]
            log.warning("optimize runs a backward pass without a CUDA graph, as its capture failed (%s)", cause)
            return None
        made[0].graph = graph
        return made[0]


class Replayed(NamedTuple):
    """One call. Its maps keep the replay from serving another."""

    replay: GroupReplay
    maps: list[Any]
    results: dict[Chain, Tensor]

    def result(self, chain: Chain) -> Tensor:
        """Only once, as the result will hold this."""
        return self.results.pop(chain)

    def tensors(self, chain: Chain) -> list[Any]:
        held = enumerate(self.replay.tensors[chain])
        return [None if each is None else self._real(chain.values.get(place), each) for place, each in held]

    def gradients(self, chain: Chain, inputs: list[Tensor], gradient: Tensor, needs: Any) -> list[Any] | None:
        backward = self.replay.backward(chain, inputs, gradient, self.maps, needs)
        return None if backward is None else backward.copies(self.maps)

    def _real(self, value: Value | None, tensor: Tensor) -> Tensor:
        if value is None or (side := self.replay.sides.get(value)) is None:
            return tensor
        return tensor[: self.maps[side[0]].rows[side[1]]]


def _unowned(tensor: Tensor) -> Tensor:
    storage = _torch.storage_at(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage).view(tensor.shape)
