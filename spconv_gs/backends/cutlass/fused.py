"""The fused dataflow on Hopper."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.table import Table, View
from spconv_gs._torch import current_stream, is_capturing
from spconv_gs.backends.base import Epilogue, Kernel, Problem, Shortcut
from spconv_gs.backends.cutlass import abi, libraries, shapes
from spconv_gs.backends.cutlass.libraries import Unit, Variant, function_of
from spconv_gs.backends.gpu_maps.sorting import SortRule
from spconv_gs.backends.gpu_maps.tiles import addresses_in_batch, bundle_size
from spconv_gs.backends.gpu_shared.shares import Multiplier, over_shares
from spconv_gs.backends.gpu_shared.weights import OFFSETS_FIRST, USUAL, expect_preparer, offsets_first_strides, preparer
from spconv_gs.backends.jit.build import BuildError
from spconv_gs.backends.jit.launch import aligned, ceil_div, stream_of
from spconv_gs.backends.vendors import target_of

# Gives the kernel that runs in place of one that cannot be built.
Instead = Callable[[BuildError], Kernel]

_MOST_SHARES = 192
# The `SgTiles` of a table that a launch has read, as it is and mirrored: for light layers, and for heavy ones.
_SETTLED: tuple[View[tuple[bytes, bytes]], ...] = (View(), View())

# By stream. Its launches run in turn, so they can share one, and the host is spared an allocation in every layer.
_scratches: dict[tuple[int, int], tuple[Tensor, int, int]] = {}


class _Launch(NamedTuple):
    launch: abi.Function
    sharing: bytes
    scratch_size: int
    shares: int

    @classmethod
    def of(cls, problem: Problem, shape: shapes.Shape, variant: Variant) -> "_Launch":
        device, dtype, unit = problem.device, problem.input_dtype, Unit("fused_conv", shape, variant)
        library, (shares, blocks) = libraries.library(unit, dtype, device), _shares_and_blocks(problem, shape)
        scratch_size = library.sg_fused_scratch() * shares * blocks if shares > 1 else 0
        sharing = abi.sharing(shares, shapes.LEAST_STEPS, shapes.FINISH_STEPS)
        return cls(function_of(unit, dtype, device), sharing, scratch_size, shares)


def _shares_and_blocks(problem: Problem, shape: shapes.Shape) -> tuple[int, int]:
    blocks = problem.groups * ceil_div(problem.out_channels, shape.columns)
    return min(max(target_of(problem.device).processors // blocks, 1), _MOST_SHARES), blocks


def conv(problem: Problem, layout: int, instead: Instead, any_activation: bool = False) -> Kernel:
    device, dtype, index = problem.device, problem.input_dtype, problem.device.index
    channels, bundle = problem.groups * problem.out_channels, bundle_size(problem.offsets)
    large, small = shapes.conv_shapes(problem)
    prepare = preparer(problem, layout, interleaved=True)[0] if dtype is torch.float32 else None
    # Where a tile's sum is split depends on the order of the rows, so that must be the same in every call.
    rule, as_read = SortRule.of(problem, by_rows=False), layout if prepare is None else USUAL
    layer, key = abi.layer(problem, as_read), _SETTLED[rule.heavy]
    # With so many rows, three in four shares have a tile.
    many = _shares_and_blocks(problem, large)[0] * large.rows * 3 // 4
    variant: Variant = "transposed" if as_read != USUAL else "any_activation" if any_activation else None
    is_usual = prepare is None and variant is None
    # Activations beyond ReLU have libraries of their own.
    activated = None if variant else functools.cache(lambda: conv(problem, layout, instead, True))
    strides, as_it_lies = offsets_first_strides(problem, layout), layout == OFFSETS_FIRST
    offsets_first = functools.cache(lambda: conv(problem, OFFSETS_FIRST, instead, any_activation))
    # The first call settles what runs: both launches, or else the substitute.
    for_many: Any = None
    for_few: Any = None
    substitute: Kernel | None = None

    def expect(epilogue: Epilogue | None) -> None:
        if epilogue and activated and _is_beyond_relu(epilogue):
            return activated().expect(None)
        for shape in (large, small):
            libraries.expect(Unit("fused_conv", shape, variant), dtype, device)
        rule.expect(problem)
        if prepare is not None:
            expect_preparer(problem, layout, interleaved=True)

    def for_offsets_first(epilogue: Epilogue | None) -> Kernel | None:
        """In half precision that is the input gradient's library, which has no such epilogue."""
        return offsets_first() if strides and (epilogue is None or prepare is not None) else None

    def settle() -> None:
        nonlocal for_many, for_few, substitute
        if substitute is None and for_many is None:
            try:
                expect(None)
                for_few, for_many = (_Launch.of(problem, shape, variant) for shape in (small, large))
            except BuildError as error:
                substitute = instead(error)

    def takes_shortcut(epilogue: Epilogue) -> bool:
        if not is_usual or problem.groups > 1 or _is_beyond_relu(epilogue):
            return False
        if epilogue.shortcut is None or epilogue.shortcut.weight.shape[1] % 8:
            return False
        settle()
        return substitute is None

    def first(*operands: Any) -> Tensor:
        settle()
        return run(*operands) if substitute is None else substitute.run(*operands[:5])

    def run(
        features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None, sums: Any = None
    ) -> Tensor:
        if epilogue is not None and activated and _is_beyond_relu(epilogue):
            return activated().run(features, weight, table, mirrored, epilogue)
        at_features, at_weight = features.data_ptr(), weight.data_ptr()
        if (at_features | at_weight) & 15 or not (features.is_contiguous() and (weight.is_contiguous() or as_it_lies)):
            if weight.stride() == strides and not at_weight & 15 and (kernel := for_offsets_first(epilogue)):
                return kernel.run(features, weight, table, mirrored, epilogue)
            return run(aligned(features), weight if as_it_lies else aligned(weight), table, mirrored, epilogue, sums)
        if for_many is None:
            return first(features, weight, table, mirrored, epilogue, sums)
        stream = current_stream(index)
        launch, sharing, scratch_size, shares = for_many if table.rows > many else for_few
        scratch = _scratches.get((index, stream))
        if scratch is None or scratch[2] < scratch_size or is_capturing():
            scratch = _new_scratch(device, stream, scratch_size)
        if prepare is not None:
            prepared = prepare(at_weight, stream_of(index))
            at_weight = prepared.data_ptr()
        into, at_sums = None if epilogue is None else epilogue.into, 0
        out = features.new_empty(table.rows, channels) if into is None else into
        if sums is not None:
            sums.append(features.new_empty(shares, 2, channels, dtype=torch.float32))
            at_sums = sums[0].data_ptr()
        operands = abi.operands(at_features, at_weight, out.data_ptr(), scratch[1], stream, at_sums)
        finish, shortcut, _held = (None, None, None) if epilogue is None else _packed(epilogue, dtype)
        if settled := table.views.get(key):
            tiles = settled[mirrored]
        else:
            sorts = bool(rule.sorts(table, features.shape[0]))
            found = (*addresses_in_batch(table, sorts), table.rows, table.pitch, bundle)
            tiles = abi.tiles(*found, mirrored, False)
        if error := launch(layer, sharing, tiles, operands, finish, shortcut):
            abi.fail(error)
        if not settled:
            table.views[key] = abi.tiles(*found, False, True), abi.tiles(*found, True, True)
        return out

    description = f"cutlass fused_conv, {large}" + f", or {small} up to {many} rows" * (small != large)
    return Kernel(run, description, expect, for_offsets_first, is_usual, takes_shortcut=takes_shortcut)


def wgrad(problem: Problem, instead: Instead) -> Kernel:
    shape, layer, index = shapes.wgrad_shape(problem), abi.layer(problem), problem.device.index
    library = Unit("fused_wgrad"), problem.input_dtype, problem.device
    columns = shape.columns
    launch: Any = None

    def multiply(shares: int, _: int | None, features: int, gradient: int, sums: int, *tables: int) -> None:
        sources, targets, counts, plan, line_steps, _ = tables
        operands = abi.operands(features, gradient, sums, plan, current_stream(index), 0)
        pairs = abi.pairs(sources, targets, counts, line_steps * shapes.STEP)
        if error := launch(layer, pairs, operands, shares, columns):
            abi.fail(error)

    blocks = problem.groups * ceil_div(problem.out_channels, shape.rows) * ceil_div(problem.in_channels, shape.columns)
    shares = target_of(problem.device).processors // blocks
    multiplier = Multiplier(multiply, 1, shares, shapes.STEP, lambda: libraries.expect(*library))
    kernel = over_shares(problem, multiplier, f"cutlass fused_wgrad, {shape}")
    chosen: Callable[..., Tensor]

    def first(*operands: Any) -> Tensor:
        nonlocal launch, chosen
        try:
            launch, chosen = function_of(*library), kernel.run
        except BuildError as error:
            chosen = instead(error).run
        return chosen(*operands)

    chosen = first
    return kernel._replace(run=lambda *operands: chosen(*operands))


def _is_beyond_relu(epilogue: Epilogue) -> bool:
    return epilogue.activation is not None and epilogue.activation.name != "relu"


def _new_scratch(device: torch.device, stream: int, size: int) -> tuple[Tensor, int, int]:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    scratch = memory, memory.data_ptr(), size
    # A graph may be replayed on any stream, so it has memory of its own.
    if not is_capturing():
        _scratches[device.index, stream] = scratch
    return scratch


def _packed(epilogue: Epilogue, dtype: torch.dtype) -> tuple[bytes, bytes | None, list[Tensor]]:
    """Also returns its shortcut, and the tensors that both point to, which may be copies."""
    held, addresses, wide = [], [], []
    for place, term in enumerate(epilogue[:3]):
        if term is not None:
            if term.dtype is not dtype:
                term = term.to(torch.float32 if place < 2 else dtype)
            held.append(term := aligned(term))
        addresses.append(0 if term is None else term.data_ptr())
        wide.append(term is not None and term.dtype is not dtype)
    name, slope = epilogue.activation or (None, 0.0)
    gap = 0 if epilogue.into is None else epilogue.into.stride(0) - epilogue.into.shape[1]
    shortcut = None if epilogue.shortcut is None else _packed_shortcut(epilogue.shortcut, held)
    return abi.epilogue(*addresses, *wide[:2], abi.ACTIVATIONS[name], gap, slope), shortcut, held


def _packed_shortcut(shortcut: Shortcut, held: list[Tensor]) -> bytes:
    terms = [None if term is None else aligned(term.float()) for term in shortcut[2:]]
    tensors = [aligned(shortcut.features), aligned(shortcut.weight), *terms]
    held += [each for each in tensors if each is not None]
    return abi.shortcut(*(0 if each is None else each.data_ptr() for each in tensors), shortcut.weight.shape[1])
