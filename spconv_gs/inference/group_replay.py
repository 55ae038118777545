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
from spconv_gs.autograd.function import check_allocated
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


class _Backward:
    """A chain's backward pass, from a copy of its result's gradient to copies of those of its inputs."""

    # Only on a GPU.
    graph: torch.cuda.CUDAGraph

    def __init__(self, chain: Chain, sides: dict[Value, _Side], needs: Any, static_maps: Any) -> None:
        self._chain, self._sides, self._needs = chain, sides, needs
        self.load, self.unload = (static_maps.copies(most, chain.out.device) for most in (1, len(chain.inputs)))

    def differentiate(self, on: Pass, gradient: Tensor) -> list[Tensor]:
        """`load` was planned for `gradient`. Returns the buffers that `unload` reads."""
        self.load.launch()
        found = self._chain.backward(on, gradient, self._needs)
        self._found = {at: self._sides.get(self._chain.inputs[at]) for at, each in enumerate(found) if each is not None}
        return self.unload.plan([found[at].contiguous() for at in self._found])

    def new_gradients(self, maps: list[Any]) -> list[Any]:
        gradients = [None] * len(self._needs)
        rows = [side and maps[side[0]].rows[side[1]] for side in self._found.values()]
        for at, gradient in zip(self._found, self.unload.to_new_tensors(rows), strict=True):
            gradients[at] = gradient
        return gradients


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
        self._copies = static_maps.copies(len(chains), self._device)
        self._addresses: dict[Chain, tuple[list[int], list[int]]] = {}
        for chain in chains:
            places = [at for at, each in enumerate(chain.inputs) if each in weights]
            self._addresses[chain] = places, [weights[chain.inputs[at]].data_ptr() for at in places]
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
            if self._graph is None:
                self._forward(maps)
        results = self._copies.to_new_tensors([maps[number].rows[side] for number, side in self._result_sides])
        self._copies.launch() if self._graph is None else self._graph.replay()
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
        self._copies.launch()

    def _forward(self, maps: list[Any]) -> None:
        static, padded = dict(self._static), [each.padded() for each in maps]
        for chain in self._chains:
            inputs, statistics = ([static[value] for value in some] for some in (chain.inputs, chain.statistics))
            self.tensors[chain] = chain.forward(inputs, statistics, padded, True)
            static[chain.out] = self.tensors[chain][chain.last]
        self._copies.plan([static[chain.out] for chain in self._chains])

    def backward(self, chain: Chain, inputs: list[Tensor], gradient: Tensor, maps: Any, needs: Any) -> list[Any] | None:
        """Runs it, unless a weight has moved since the forward pass, as a sharded one may."""
        places, addresses = self._addresses[chain]
        if [inputs[at].data_ptr() for at in places] != addresses or _torch.dispatch_modes():
            return None
        check_allocated(gradient)
        if self._graph is None:
            return self._backward_in_a_loop(chain, gradient, maps, needs)
        if (chain, needs) not in self._backward:
            self._backward[chain, needs] = self._captured(chain, maps, needs)
        if (backward := self._backward[chain, needs]) is None:
            return None
        gradient, found = backward.load.from_tensor(gradient), backward.new_gradients(maps)
        backward.graph.replay()
        return found

    def _pass(self, chain: Chain, maps: list[Any], aside: torch.cuda.Stream | None) -> Pass:
        return Pass(list(self.tensors[chain]), [each.padded() for each in maps], True, aside=aside)

    def _backward_in_a_loop(self, chain: Chain, gradient: Tensor, maps: list[Any], needs: Any) -> list[Any]:
        backward = _Backward(chain, self.sides, needs, self._static_maps)
        (padded,) = backward.load.plan([torch.full_like(self.tensors[chain][chain.last], torch.nan)])
        gradient = backward.load.from_tensor(gradient)
        _buffers = backward.differentiate(self._pass(chain, maps, None), padded)
        found = backward.new_gradients(maps)
        backward.unload.launch()
        return found

    def _captured(self, chain: Chain, maps: list[Any], needs: Any) -> _Backward | None:
        """It keeps no buffer, so the next graph may take their memory."""
        backward = _Backward(chain, self.sides, needs, self._static_maps)

        def run(streams: Streams) -> None:
            (padded,) = backward.load.plan([torch.empty_like(self.tensors[chain][chain.last])])
            aside = streams.tables[0]
            aside.wait_stream(torch.cuda.current_stream())
            _buffers = backward.differentiate(self._pass(chain, maps, aside), padded)
            backward.unload.launch()

        try:
            backward.graph, _ = captured(run, self._device, self._graph)
        except (CaptureFailed, torch.OutOfMemoryError) as error:
            cause = str(error).partition(". ")[0]
            log.warning("optimize runs a backward pass without a CUDA graph, as its capture failed (%s)", cause)
            return None
        return backward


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
        return self.replay.backward(chain, inputs, gradient, self.maps, needs)

    def _real(self, value: Value | None, tensor: Tensor) -> Tensor:
        if value is None or (side := self.replay.sides.get(value)) is None:
            return tensor
        return tensor[: self.maps[side[0]].rows[side[1]]]
