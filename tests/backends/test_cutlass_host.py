"""The host's side of Hopper's kernels, against a library that reads the packed structs as csrc/cuda/api.h says."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

from hardware import pretending
from helpers import DEVICE, TOLERANCE, assert_close, cloud
from kernel_maps.geometry import Geometry
from spconv_gs.backends import vendors
from spconv_gs.backends.base import Activation, Epilogue, Pass, Plan, Problem, Shortcut
from spconv_gs.backends.cutlass import abi, backend, fused, libraries, shapes
from spconv_gs.backends.cutlass.backend import Cutlass
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites
from spconv_gs.backends.gpu_maps.tiles import tiles_of
from spconv_gs.backends.jit.build import BuildError
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.triton.backend import Triton

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the stand-in reads the host's memory")
HALF, PROCESSORS, SCRATCH = torch.float16, 4, 1000


def unpacked(name, packed):
    fields = abi.FIELDS[name].split()
    values = struct.unpack("".join("d" if field in abi.DOUBLES else "q" for field in fields), packed)
    return SimpleNamespace(**dict(zip(fields, values, strict=True)))


def at(address, dtype, *size):
    assert address % 16 == 0 or dtype is torch.int32
    memory = (ctypes.c_char * (torch.Size(size).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(size)


class Library:
    """It computes what the kernels would, for one group, and keeps what each launch was given."""

    def __init__(self):
        self.calls, self.stream, self.capturing, self.error = [], 7, False, None
        self.units, self.fault = [], None

    def sg_fused_scratch(self):
        return SCRATCH

    def function_of(self, unit, dtype, device):
        if self.fault:
            raise BuildError(self.fault)
        self.units.append(unit)
        return lambda *structs: self.error or getattr(self, unit.source)(unit.shape, dtype, *structs)

    def fused_conv(self, shape, dtype, *structs):
        names = ("SgLayer", "SgSharing", "SgTiles", "SgOperands", "SgEpilogue", "SgShortcut")
        layer, sharing, tiles, operands, epilogue, shortcut = (
            packed and unpacked(name, packed) for name, packed in zip(names, structs, strict=True)
        )
        self.calls.append(SimpleNamespace(shape=shape[:2], shares=sharing.shares, tiles=tiles, operands=operands))
        entries = at(tiles.entries, torch.int32, layer.offsets, tiles.pitch).long()
        if tiles.schedule:
            entries = self._scheduled(entries, tiles)
        features = at(operands.features, dtype, int(entries.max()) + 1, layer.in_channels).float()
        weight = self._weight(layer, operands.factor, dtype)
        gathered = torch.nn.functional.pad(features, (0, 0, 0, 1))[entries]
        sums = torch.einsum("kri,oki->ro", gathered, weight.flip(1) if tiles.mirrored else weight)
        if tiles.order:
            sums = sums[at(tiles.order, torch.int32, tiles.pitch).argsort()]
        if operands.column_sums:
            parts = [torch.stack([part.sum(0), part.square().sum(0)]) for part in sums.tensor_split(sharing.shares)]
            at(operands.column_sums, torch.float32, sharing.shares, 2, layer.out_channels).copy_(torch.stack(parts))
        pitch = layer.out_channels + (epilogue.gap if epilogue else 0)
        out = at(operands.out, dtype, (tiles.rows - 1) * pitch + layer.out_channels).unfold(
            0, layer.out_channels, pitch
        )
        out.copy_(self._finished(sums[: tiles.rows], epilogue, shortcut, dtype) if epilogue else sums[: tiles.rows])

    def _scheduled(self, entries, tiles):
        kept = torch.full_like(entries, -1)
        for block, mask in at(tiles.schedule, torch.int32, tiles.pitch // 128, 2).tolist():
            used = [offset for offset in range(len(entries)) if mask >> offset // tiles.bundle & 1]
            kept[used, block * 128 : block * 128 + 128] = entries[used, block * 128 : block * 128 + 128]
        return kept

    def _weight(self, layer, address, dtype):
        if layer.transposed == 2:
            return at(address, dtype, layer.offsets, layer.in_channels, layer.out_channels).float().permute(2, 0, 1)
        if layer.transposed:
            return at(address, dtype, layer.in_channels, layer.offsets, layer.out_channels).float().transpose(0, 2)
        if dtype is not torch.float32:
            return at(address, dtype, layer.out_channels, layer.offsets, layer.in_channels).float()
        # Each 32 channels are two bfloat16 parts, in the order of split_sums.cuh.
        parts = at(address, torch.bfloat16, layer.out_channels, layer.offsets, -(-layer.in_channels // 32), 2, 4, 4, 2)
        return parts.float().sum(3).transpose(3, 4).flatten(2)[..., : layer.in_channels]

    def _finished(self, sums, epilogue, shortcut, dtype):
        scale, bias = (
            at(address, torch.float32 if wide else dtype, sums.shape[1]) if address else None
            for address, wide in ((epilogue.scale, epilogue.wide_scale), (epilogue.bias, epilogue.wide_bias))
        )
        residual = at(epilogue.residual, dtype, *sums.shape) if epilogue.residual else None
        if shortcut:
            features = at(shortcut.features, dtype, len(sums), shortcut.channels).float()
            weight = at(shortcut.weight, dtype, sums.shape[1], shortcut.channels).float()
            terms = (at(each, torch.float32, len(weight)) if each else None for each in (shortcut.scale, shortcut.bias))
            residual = Epilogue(*terms).apply(features @ weight.T)
        name = (None, "relu", "leaky_relu", "gelu", "silu")[epilogue.activation]
        return Epilogue(scale, bias, residual, name and Activation(name, epilogue.slope)).apply(sums)

    def fused_wgrad(self, shape, dtype, layer, pairs, operands, count, columns):
        layer, pairs, operands = map(unpacked, ("SgLayer", "SgPairs", "SgOperands"), (layer, pairs, operands))
        self.calls.append(SimpleNamespace(shape=(128, columns), shares=count, operands=operands))
        first_shares = at(operands.scratch, torch.int32, layer.offsets + 1).tolist()
        sums = at(operands.out, torch.float32, count, layer.out_channels, layer.in_channels).zero_()
        for offset, length in enumerate(at(pairs.counts, torch.int32, layer.offsets).tolist()):
            sides = (
                (pairs.targets, operands.factor, layer.out_channels),
                (pairs.sources, operands.features, layer.in_channels),
            )
            gathered = []
            for lines, address, channels in sides:
                rows = at(lines, torch.int32, layer.offsets, pairs.pitch)[offset, :length].long()
                gathered.append(at(address, dtype, int(rows.max()) + 1, channels)[rows].float())
            sums[first_shares[offset]] = gathered[0].T @ gathered[1]


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(libraries, "library", lambda *_: library)
    monkeypatch.setattr(libraries, "expect", lambda *_: None)
    monkeypatch.setattr(fused, "function_of", library.function_of)
    monkeypatch.setattr(fused, "current_stream", lambda index: library.stream)
    monkeypatch.setattr(fused, "is_capturing", lambda: library.capturing)
    monkeypatch.setattr(fused, "_scratches", {})
    monkeypatch.setattr(backend, "_faults", {})
    monkeypatch.setattr(abi, "_layer", lambda index, *rest, pack=abi._layer: pack(0, *rest))
    with pretending(vendors.Target(vendors.HOPPER, "sm_90", PROCESSORS)):
        yield library


def table_of(rows, size=(3, 3)):
    sites = HashedSites.index(cloud(rows, (int(rows**0.5) + 2,) * 2), None, None)
    return sites.search(sites, Geometry.of("submanifold", 2, size), True)


class Layer:
    def __init__(self, table, in_channels=16, out_channels=24, dtype=HALF, automatic=False):
        mode = "bf16x3" if dtype is torch.float32 else "ieee"
        problem = Problem.uniform(DEVICE, dtype, table.offsets, 1, in_channels, out_channels, mode)
        self.plans = Plan(Cutlass("fused", dtype, Triton(), automatic), problem), Plan(Reference(), problem)
        self.table, self.dtype, self.weight = (
            table,
            dtype,
            torch.randn(out_channels, table.offsets, in_channels).to(dtype),
        )
        self.x, self.gradient = (torch.randn(table.rows, count).to(dtype) for count in problem.channels)

    def __call__(self, epilogue=None):
        return self.plans[0].conv(self.x, self.weight, self.table, False, epilogue)

    def check(self, kernel, *operands):
        got, want = (getattr(plan, kernel)(*operands) for plan in self.plans)
        assert_close(got, want, max(TOLERANCE[self.dtype], 1e-5))


@pytest.mark.parametrize("size", [(1, 3), (3, 3), (5, 7)], ids=["unsorted", "sorted", "bundles"])
@pytest.mark.parametrize(("dtype", "channels"), [(HALF, (13, 24)), (torch.float32, (40, 16))], ids=str)
def test_each_pass_gives_the_references_result(library, size, dtype, channels):
    layer = Layer(table_of(200, size), *channels, dtype)
    for _ in range(2):  # The second time, from the structs that the table keeps.
        layer.check("transposed_conv", layer.gradient, layer.weight, layer.table, True, None)
        layer.check("conv", layer.x, layer.weight, layer.table, False, None)
    assert [bool(call.tiles.order) for call in library.calls] == [size != (1, 3)] * 4
    if dtype is HALF and size != (5, 7):
        for swapped in (False, True):
            layer.check("wgrad", layer.x, layer.gradient, layer.table, swapped, layer.weight.float())
            assert library.calls[-1].shape == (128, 96) and library.calls[-1].operands.stream == 7


def test_the_first_call_sums_columns_as_later_ones_do(library):
    layer = Layer(table_of(200))
    for weight in (layer.weight, layer.weight, layer.weight.repeat(1, 1, 2)[..., :16]):
        out = layer.plans[0].conv(layer.x, weight, layer.table, False, None, sums := []).float()
        assert_close(sums[0].sum(0), torch.stack([out.sum(0), out.square().sum(0)]), TOLERANCE[HALF])
    others = Layer(layer.table, 13), Layer(layer.table, dtype=torch.float32)
    assert layer.plans[0].sums_columns and not any(other.plans[0].sums_columns for other in others)


def test_a_later_table_of_a_batch_has_its_own_tiles(library):
    halving, cube = Geometry.of("regular", 2, 2, 2), Geometry.of("submanifold", 2, 3)
    for _ in range(3):
        fine = HashedSites.index(cloud(300, (30, 30)), None, None)
        _, table = (sites.search(sites, cube, True) for sites in (fine, fine.generate(halving, None)))
    layer = Layer(table)
    layer.check("conv", layer.x, layer.weight, table, False, None)
    assert table.first_block == 3


def test_a_small_level_takes_the_narrower_tile(library):
    for rows in (384, 385):
        Layer(table_of(rows, (1, 3)), 8, 256)()
    assert [(call.shape, call.shares) for call in library.calls] == [((128, 128), 2), ((128, 256), 4)]


def test_scratch_is_kept_for_each_stream_and_grows_but_a_graph_has_its_own(library):
    def scratch(layer, stream, capturing=False):
        library.stream, library.capturing = stream, capturing
        layer()
        assert library.calls[-1].operands.stream == stream
        return library.calls[-1].operands.scratch

    table = table_of(40, (1, 3))
    # With a block of columns for each processor, nothing is shared.
    unshared, layer = Layer(table, 8, 128 * PROCESSORS), Layer(table)
    scratch(unshared, 1)
    assert fused._scratches[None, 1][0].numel() == 0
    first, second = scratch(layer, 1), scratch(layer, 2)
    assert first != second and fused._scratches[None, 1][0].numel() == PROCESSORS * SCRATCH
    assert scratch(layer, 1, capturing=True) not in (first, second)
    assert scratch(layer, 1) == scratch(unshared, 1) == first


def test_tiles_are_settled_only_after_a_launch_has_read_them(library):
    layer = Layer(table_of(40))
    library.error = b"out of luck"
    with pytest.raises(RuntimeError, match="could not launch a kernel: out of luck"):
        layer()
    library.error = None
    layer(), layer(), Layer(layer.table, 8, 8)(), Layer(table_of(40))()
    assert [call.tiles.settled for call in library.calls] == [0, 1, 1, 0]


def test_a_light_layer_takes_tiles_that_exist_and_a_heavy_one_makes_them(library):
    first, second = table_of(40, (1, 3)), table_of(40, (1, 3))
    tiles_of(second)
    Layer(first)(), Layer(first, 264, 256)(), Layer(second)()
    assert [(bool(call.tiles.order), call.tiles.settled) for call in library.calls] == [
        (False, 0),
        (True, 0),
        (True, 0),
    ]


def test_a_table_between_levels_is_sorted_from_its_first_use(library):
    """Or the last bits would change between calls."""
    layer = Layer(table_of(40))
    layer.x = torch.cat([layer.x, layer.x])
    layer()
    assert library.calls[-1].tiles.order


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def strided(tensor):
    return torch.stack([tensor, -tensor], -1)[..., 0]


@pytest.mark.parametrize("spoil", [shifted, strided])
def test_only_operands_that_are_not_aligned_are_copied(library, spoil):
    layer = Layer(table_of(40, (1, 3)))
    x, weight, table = layer.x, layer.weight, layer.table
    terms = (torch.randn(24).half(), torch.randn(24), layer.gradient)
    layer.check("conv", spoil(x), weight, table, False, Epilogue(*map(spoil, terms)))
    assert library.calls[-1].operands.factor == weight.data_ptr()
    layer.check("conv", x, spoil(weight), table, False, None)
    assert library.calls[-1].operands.features == x.data_ptr()
    layer.check("wgrad", spoil(x), spoil(layer.gradient), table, False, weight)


def test_every_epilogue(library):
    layer, (scale, bias) = Layer(table_of(40, (1, 3))), torch.randn(2, 24)
    for epilogue in [
        Epilogue(scale, bias.half(), layer.gradient, Activation("relu")),
        Epilogue(scale.half(), bias.double(), None, Activation("leaky_relu", 0.3)),
        Epilogue(None, None, layer.gradient.float(), Activation("gelu")),
        Epilogue(scale.bfloat16(), activation=Activation("silu")),
        Epilogue(None, bias),
    ]:
        layer.check("conv", layer.x, layer.weight, layer.table, False, epilogue)


def test_a_shortcut(library):
    layer, (scale, bias) = Layer(table_of(40, (1, 3))), torch.randn(2, 24)
    features, weight = torch.randn(8, layer.table.rows).half().T, torch.randn(24, 8).half()
    for terms in [(scale, bias), (None, bias.half()), ()]:
        epilogue = Epilogue(bias, scale, None, Activation("relu"), shortcut=Shortcut(features, weight, *terms))
        assert layer.plans[0].kernels[Pass.FORWARD].takes_shortcut(epilogue)
        plain = epilogue._replace(residual=Epilogue(*terms).apply(features.float() @ weight.float().T), shortcut=None)
        assert_close(layer(epilogue), layer.plans[1].conv(layer.x, layer.weight, layer.table, False, plain), 1e-3)


@pytest.mark.filterwarnings("ignore:spconv_gs uses Triton in place")
def test_a_padded_or_split_or_unbuilt_kernel_takes_no_shortcut(library):
    table = table_of(40, (1, 3))
    layers = Layer(table, 13), Layer(table, dtype=torch.float32), Layer(table, 72, 72, automatic=True)
    for layer, library.fault in zip(layers, (None, None, "nvcc failed"), strict=True):
        epilogue = Epilogue(shortcut=Shortcut(torch.randn(table.rows, 8), torch.randn(len(layer.weight), 8)))
        assert not layer.plans[0].kernels[Pass.FORWARD].takes_shortcut(epilogue)


@pytest.mark.parametrize(("processors", "groups", "shares"), [(132, 1, 66), (132, 3, 22), (4, 3, 1), (1000, 1, 192)])
def test_groups_and_blocks_of_columns_divide_the_processors(library, processors, groups, shares):
    problem = Problem.uniform(DEVICE, HALF, 3, groups, 8, 256)
    with pretending(vendors.Target(vendors.HOPPER, "sm_90", processors)):
        launch = fused._Launch.of(problem, shapes.Shape(128, 128), None)
    assert unpacked("SgSharing", launch.sharing).shares == shares
    assert launch.scratch_size == (shares > 1) * shares * groups * 2 * SCRATCH


def test_a_weight_gradients_blocks_divide_the_processors(library):
    layer = Layer(table_of(40, (1, 3)), 8, 136)
    with pretending(vendors.Target(vendors.HOPPER, "sm_90", 40)):
        fused.wgrad(layer.plans[0].problem, None).run(layer.x, layer.gradient, layer.table, False, layer.weight)
    assert library.calls[-1].shares == 20


@pytest.mark.parametrize("biased", [False, True])
def test_a_weight_that_lies_offsets_first_is_copied_only_for_an_epilogue(library, biased):
    layer, epilogue = Layer(table_of(40, (1, 3))), Epilogue(None, torch.randn(24)) if biased else None
    weight = layer.weight.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    layer.check("conv", layer.x, weight, layer.table, True, epilogue)
    assert (library.calls[-1].operands.factor == weight.data_ptr()) != biased
    assert {unit.variant for unit in library.units} == {None if biased else "transposed"}


def passes_of(layer):
    return [
        ("conv", layer.x, layer.weight, layer.table, False, None),
        ("transposed_conv", layer.gradient, layer.weight, layer.table, True, None),
        ("wgrad", layer.x, layer.gradient, layer.table, False, layer.weight),
    ]


def test_each_pass_asks_for_its_own_library_at_its_first_call(library):
    layer, shape = Layer(table_of(40, (1, 3)), 72, 72), shapes.Shape(256, 96)
    units = [("fused_conv", shape, variant) for variant in ("any_activation", None, "transposed")]
    units.append(("fused_wgrad", None, None))
    activated = ("conv", layer.x, layer.weight, layer.table, False, Epilogue(activation=Activation("silu")))
    for call, unit in zip([activated, *passes_of(layer)], units, strict=True):
        assert not library.units
        layer.check(*call)
        assert set(library.units) == {unit}
        library.units.clear()
        layer.check(*call)


def test_triton_runs_for_good_in_place_of_a_kernel_that_cannot_be_built(library):
    layer, library.fault = Layer(table_of(40, (1, 3)), 72, 72, automatic=True), "nvcc failed"
    with pytest.warns(UserWarning, match="uses Triton in place of its cutlass back end .*: nvcc failed") as caught:
        for call in passes_of(layer):
            layer.check(*call)
    library.fault = None
    for call in passes_of(layer):
        layer.check(*call)
    assert len(caught) == 1 and not library.calls
    assert "cutlass declined: nvcc failed" in repr(Layer(layer.table, 72, 80, automatic=True).plans[0])


def test_a_forced_kernel_that_cannot_be_built_raises(library):
    layer, library.fault = Layer(table_of(40, (1, 3))), "nvcc failed"
    for call in passes_of(layer):
        with pytest.raises(RuntimeError, match=r"the cutlass back end cannot run .*: nvcc failed"):
            layer.check(*call)
