"""What `export` refuses, and how it lays out memory. None of it needs the runtime itself."""

import itertools
import re

import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE, cloud
from processes import ROOT
from spconv_gs.exporting.file import Kind
from spconv_gs.exporting.gpu.commands import Recording
from spconv_gs.exporting.memory import Buffer, lay_out


class Model(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.first, self.down, self.then = sg.nn.SubMConv3d(4, 4, 3), sg.nn.Conv3d(4, 4, 2, 2), then

    def forward(self, x):
        return self.then(self, self.first(x))


def export(model, path, example=None, **options):
    example = example or sg.SparseTensor(torch.randn(40, 4, device=DEVICE), cloud(40))
    sg.export(model.to(DEVICE), example, path, **{"max_voxels": 100, "target": "cpu"} | options)


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (lambda _, y: y.features.softmax(1), r"test_export.py:\d+: the runtime has no `softmax`"),
        (lambda _, y: torch.cat([y.features, y.features]), "the runtime has no `cat`"),
        (lambda _, y: y.features * y.features, "the runtime has no `mul`"),
        (lambda _, y: torch.add(y.features, y.features, alpha=2), "the runtime has no `add`"),
        (lambda _, y: 2 / y.features, "the runtime has no `div`"),
        (lambda _, y: y.features - y.features.relu(), "the runtime has no `sub`"),
        (lambda _, y: y.features + y.features.new_ones(len(y.features), 4), "the runtime has no `new_ones`"),
        (lambda _, y: (y.features.detach().sub_(1), y.features), "`sub_` edits a tensor in place"),
        (lambda _, y: y.features.new_ones(3, 40) @ y.features, "the runtime has no `matmul`"),
        (lambda _, y: y.features[:, :2], "the runtime has no `getitem`"),
        (lambda _, y: y.features - y.features.mean(0), "the runtime has no `mean`"),
        (lambda _, y: y if len(y.features) < 90 else y * 2, r"test_export.py:\d+: it branches on what differs"),
        (lambda _, y: y.features * len(y.features), "the runtime has no `mul`"),
        (lambda m, y: y if len(m.down(y).features) <= len(y.features) else None, "voxels of two levels"),
        (lambda m, y: m.down(sg.SparseTensor(y.features, y.coords * 2)), "a second sparse tensor"),
        (lambda m, y: {"x": (z := m.down(y)).features, "part": z.coords[:, 1:]}, "`part` must have each of"),
        (lambda m, y: (z := m.down(y), z.coords[:99]), "the runtime has no `getitem`"),
        (lambda m, y: (y, m.first.bias * 2), "its output `1` does not depend on the cloud"),
        (lambda _, y: y.features.double(), "the runtime has no `double`"),
        (lambda _, y: y.features + torch.rand(4, device=DEVICE), "draws random numbers"),
        (lambda _, y: y.coords, "its outputs come from no sparse convolution"),
    ],
)
def test_refusals_name_the_model_and_the_cause(then, cause, tmp_path):
    (path := tmp_path / "a.sg").write_text("earlier")
    with pytest.raises(ValueError, match=f"^cannot export this Model: .*{cause}"):
        export(Model(then), path)
    assert path.read_text() == "earlier"


def test_a_layer_of_the_library_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Sequential: .*SubMConv3d.* whole boxes"):
        export(nn.Sequential(sg.nn.SubMConv3d(4, 4, 3, taps="cross")), tmp_path / "a.sg")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_voxels": 0}, "max_voxels must lie between 1 and"),
        ({"max_voxels": [9, 9, 9]}, "it has 2 levels, and max_voxels lists 3"),
        ({"target": "gfx90a"}, "target must be cpu, cuda or one of sm_"),
        ({"outputs": lambda y: y.features.half()}, "on a CPU the runtime computes in float32"),
        ({"outputs": lambda y: y.features.bfloat16(), "target": "sm_75"}, "sm_75: it has no bfloat16"),
        ({"voxelizer": sg.Voxelizer(0, 9)}, "voxel_size must be one positive number or 3"),
        ({"voxelizer": sg.Voxelizer(1, 9, columns=3)}, "points of 3 columns cannot hold"),
        ({"voxelizer": sg.Voxelizer(1, 9, (0, 0, 9, 9))}, "point_range must hold 3 lower bounds"),
        ({"voxelizer": sg.Voxelizer(1, 9, (0, 0, 0, 9, 9, 0))}, "do not fit the point_range"),
        ({"voxelizer": sg.Voxelizer(0.1, 9, (0, 0, 5e6, 9, 9, 5e6 + 9))}, "too coarse"),
    ],
)
def test_bad_options(options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        export(Model(lambda m, y: m.down(y)), tmp_path / "a.sg", **options)
    assert not list(tmp_path.iterdir())


def test_the_model_stays_as_it_is_and_an_optimized_one_gives_the_same_file(tmp_path):
    model = nn.Sequential(sg.nn.SubMConv3d(4, 4, 3), sg.nn.BatchNorm(4), sg.nn.SubMConv3d(4, 4, 3)).to(DEVICE)
    export(model, tmp_path / "plain.sg")
    assert model.training and model[0].weight.requires_grad and model[1].num_batches_tracked == 0
    export(sg.optimize(model), tmp_path / "copy.sg")
    export(sg.optimize(model, inplace=True), tmp_path / "in place.sg")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_buffers_share_memory_only_in_an_order_that_the_streams_keep():
    recording = Recording()
    main, side = recording.current, recording.new_stream()
    buffers = {name: Buffer(1000, lasts=name == "kept") for name in ("early", "beside", "late", "kept")}

    def use(name, stream):
        buffers[name].use(stream, stream.clock)
        stream.add(Kind.FILL, (), [])

    use("kept", main)
    use("early", main)
    use("beside", side)
    main.wait_stream(side)
    use("late", main)
    assert lay_out(list(buffers.values())) == 3 * 1024
    shared = [{a, b} for a, b in itertools.combinations(buffers, 2) if buffers[a].offset == buffers[b].offset]
    assert shared in ([{"early", "late"}], [{"beside", "late"}])


def test_the_writer_the_reader_and_the_manual_have_the_same_records():
    own = {kind.name.replace("_", "").lower(): kind.value for kind in Kind}
    read = re.findall(r"k(\w+) = (\d+),", (ROOT / "csrc/runtime/file.h").read_text())
    told = re.findall(r"^\| (\d+) \| ([\w ]+) \|", (ROOT / "docs/runtime.md").read_text(), re.MULTILINE)
    assert {name.lower(): int(number) for name, number in read} == own
    assert {name.replace(" ", "").lower(): int(number) for number, name in told} == own
