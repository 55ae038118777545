"""The segmentation example, through its command line."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import spconv_gs as sg
from clouds import WKT, library
from segmenting import laspy, run, small_scene, stored_model, training

# isort: split
from spconv_gs.benchmarks import predict as benchmark_predict
from spconv_gs.io.atomic import replacing
from spconv_gs.segmentation import checkpoint
from spconv_gs.segmentation.classes import SCHEMES
from spconv_gs.segmentation.report import Scores


def train(data, out, *options, steps=2):
    """And score the model on the same files."""
    run(*training(data, out, *options, steps=steps))
    run("score", out, data, *(options[:2] if "--label-field" in options else ()))


@pytest.fixture
def model(tmp_path):
    return stored_model(tmp_path / "model.pt")


def test_it_learns_generated_scenes_and_labels_a_copy(tmp_path, capsys):
    run("train", "--out", tmp_path / "m.pt", "--steps", 50, "--points", 6000)
    printed = capsys.readouterr().out
    assert "SYNTHETIC" in printed and float(re.search(r"mIoU (\S+) over 30000 synthetic", printed)[1]) > 0.75
    assert (tmp_path / "m_val.png").read_bytes().startswith(b"\x89PNG")
    assert torch.load(tmp_path / "m.pt", weights_only=True)["format_version"] == 3
    run("predict", tmp_path / "m.pt", tmp_path / "m_synthetic/val.laz", tmp_path / "out.las")
    before, after = laspy.read(tmp_path / "m_synthetic/val.laz"), laspy.read(tmp_path / "out.las")
    assert (np.array(before.classification) == np.array(after.classification)).mean() > 0.85


@pytest.mark.parametrize(
    ("name", "point_format", "points"), [("A.LAS", 1, 500), ("b.laz", 8, 500), ("one.las", 3, 1), ("none.laz", 6, 0)]
)
def test_predict_keeps_every_other_field(tmp_path, model, name, point_format, points):
    (tmp_path / "in/deep").mkdir(parents=True)
    las = small_scene(tmp_path / "in/deep" / name, points, point_format_id=point_format)
    las.add_extra_dim(laspy.ExtraBytesParams("range", np.float32))
    las.range = np.arange(points)
    las.vlrs.append(laspy.VLR("surveyor", 7, record_data=b"kept"))
    las.write(tmp_path / "in/deep" / name)
    run("predict", model, tmp_path / "in", tmp_path / "out")
    after = laspy.read(tmp_path / "out/deep" / name)
    assert set(after.classification) <= {2, 5, 6} and after.vlrs.get_by_id("surveyor")[0].record_data == b"kept"
    for field in set(las.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(las[field], after[field]), field


def kitti(root, points=3000):
    scan = np.random.default_rng(0).uniform(0, 3, (points, 4)).astype("<f4")
    scan[0, 0] = np.nan
    for folder in ("velodyne", "labels", "voxels"):
        (root / "sequences/00" / folder).mkdir(parents=True)
    scan.tofile(root / "sequences/00/velodyne/000000.bin")
    np.savetxt(root / "poses.txt", np.ones((3, 12)))
    (root / "sequences/00/voxels/000000.bin").write_bytes(b"not a scan")
    (np.where(scan[:, 2] > 1, 252, 60) | 7 << 16).astype("<u4").tofile(root / "sequences/00/labels/000000.label")
    return root


def test_the_semantickitti_layout(tmp_path, capsys):
    root = kitti(tmp_path / "kitti")
    train(root, tmp_path / "m.pt", "--classes", "semantickitti")
    counts = dict(re.findall(r"^(car|road) +(\d+)", capsys.readouterr().out, re.MULTILINE))
    assert int(counts["car"]) + int(counts["road"]) == 2999
    run("predict", tmp_path / "m.pt", root, tmp_path / "out")
    codes = np.fromfile(tmp_path / "out/sequences/00/predictions/000000.label", "<u4")
    assert [path.name for path in (tmp_path / "out").rglob("*.*")] == ["000000.label"]
    assert len(codes) == 3000 and codes[0] == 0 and codes[1:].all()
    with pytest.raises(SystemExit, match="would replace the labels"):
        run("predict", tmp_path / "m.pt", root / "sequences/00/velodyne", root / "sequences/00/labels", "--overwrite")
    (root / "sequences/00/labels/000000.label").write_bytes(bytes(40))
    (tmp_path / "m.pt").unlink()
    with pytest.raises(SystemExit, match=r"holds 10 labels but .* holds 3000 points"):
        train(root, tmp_path / "m.pt", "--classes", "semantickitti")
    with pytest.raises(SystemExit, match="not `asprs` codes; pass --classes semantickitti"):
        train(root, tmp_path / "m.pt")


def own_scans(folder):
    """Two kinds of point, coded 0 and 12, in files of several formats."""
    rng = np.random.default_rng(0)
    for name in ("a.csv", "deep/b.npz", "c.laz"):
        high = rng.random(1500) < 0.5
        xyz = rng.uniform(0, (8, 8, 0.1), (1500, 3)) + np.outer(high, [0, 0, 3]) + [5e5, 5e6, 0]
        xyz[0] = xyz[0] if name == "c.laz" else np.nan
        sg.io.write_points(folder / name, sg.io.PointCloud(xyz, {"Label": 12 * high, "tag": np.arange(1500)}, WKT))
    (folder / "notes.txt").write_text("Flown in May.\n")
    return folder


def test_a_folder_of_ones_own_formats_and_classes(tmp_path, capsys):
    scans, out = own_scans(tmp_path / "scans"), tmp_path / "scans/out"
    with pytest.raises(SystemExit, match="have the codes 0, 12: to learn those, pass --classes auto"):
        train(scans, tmp_path / "m.pt")
    train(scans, tmp_path / "m.pt", "--classes", "auto", steps=25)
    printed = capsys.readouterr()
    assert "notes.txt" in printed.err and "mIoU 1.0000 over 4498 labelled points" in printed.out
    for _ in range(2):  # The second time, the outputs are not taken for inputs.
        run("predict", tmp_path / "m.pt", scans, out, "--overwrite")
    assert {path.name for path in out.rglob("*.*")} == {"a.csv", "a.csv.prj", "b.npz", "c.laz"}
    for name in ("a.csv", "deep/b.npz", "c.laz"):
        before, after = sg.io.read_points(scans / name), sg.io.read_points(out / name)
        finite = np.isfinite(before.xyz).all(1)
        assert np.array_equal(after.xyz, before.xyz, equal_nan=True) and after.crs == WKT
        assert np.array_equal(after.labels, np.where(finite, before.labels, 1))
        assert np.array_equal(after.attributes["tag"], np.arange(1500))
        assert np.array_equal(after.attributes[f"original_{before.label_field}"], before.labels)
    (scans / "c.laz").write_bytes((scans / "c.laz").read_bytes()[:3000])
    with pytest.raises(SystemExit, match=r"1 file.* could not be labelled"):
        run("predict", tmp_path / "m.pt", scans, out, "--format", "npy", "--label-field", "guess")
    assert {"Label", "guess"} < set(np.load(out / "deep/b.npy").dtype.names) and "cut short" in capsys.readouterr().err


def test_columns_and_named_classes(tmp_path, capsys):
    np.savetxt(tmp_path / "a.xyz", np.c_[np.random.default_rng(0).random((300, 3)) * 3, np.arange(300) % 4])
    with pytest.raises(SystemExit, match=r"no labels among its fields \['column_4'\].*--columns"):
        train(tmp_path / "a.xyz", tmp_path / "m.pt")
    with pytest.raises(SystemExit, match="--columns has 2 names, but it has 4 columns"):
        train(tmp_path / "a.xyz", tmp_path / "m.pt", "--columns", "x,y")
    for classes, message in [("a=1,b=1", "each code once"), ("a=1", "2 to 256 classes"), ("kitti", "must be asprs")]:
        with pytest.raises(SystemExit, match=message):
            train(tmp_path / "a.xyz", tmp_path / "m.pt", "--classes", classes)
    train(tmp_path / "a.xyz", tmp_path / "m.pt", "--label-field", "column_4", "--classes", "low=1,high=3+2")
    assert re.search(r"^low +75 .*^high +150 ", capsys.readouterr().out, re.MULTILINE | re.DOTALL)
    assert [entry[:2] for entry in checkpoint.load(tmp_path / "m.pt").scheme.classes] == [
        ("low", (1,)),
        ("high", (3, 2)),
    ]


def test_painting_keeps_the_earlier_colours(tmp_path, model):
    las = small_scene(tmp_path / "a.las", point_format_id=7)
    las.red = np.arange(2000)
    las.write(tmp_path / "a.las")
    run("predict", model, tmp_path / "a.las", tmp_path / "b.npz", "--paint")
    after, reds = np.load(tmp_path / "b.npz"), {2: 222, 5: 34, 6: 178}
    assert after["red"].tolist() == [reds[code] for code in after["classification"]]
    assert np.array_equal(after["original_red"], las.red)
    with pytest.raises(SystemExit, match=r"--paint is not for \.laz"):
        run("predict", model, tmp_path / "a.las", tmp_path / "b.laz", "--paint")


def test_show(tmp_path, model, monkeypatch):
    las = small_scene(tmp_path / "a.las")
    arguments = "predict", model, tmp_path / "a.las", tmp_path / "b.las", "--show"
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit, match="needs a screen"):
        run(*arguments)
    assert not (tmp_path / "b.las").exists()
    monkeypatch.setenv("DISPLAY", "unused")
    window = mock.Mock()
    monkeypatch.setattr(library("open3d").visualization, "Visualizer", lambda: window)
    run(*arguments)
    (points,) = window.add_geometry.call_args.args
    assert np.allclose(points.points, las.xyz - las.xyz[0]) and len(points.colors) == 2000 and window.run.called
    window.create_window.return_value = False
    with pytest.raises(SystemExit, match="cannot open a window"):
        run(*arguments, "--overwrite")


def test_the_benchmark_of_predict(tmp_path, model, capsys):
    small_scene(tmp_path / "a.las")
    benchmark_predict.main([str(model), str(tmp_path / "a.las"), "--points", "7000", "--block-voxels", "5000"])
    points, _, _, resident, blocks, largest, network, equal = capsys.readouterr().out.splitlines()[-1].split()
    assert (points, equal) == ("7000", "100.00000%") and int(blocks) > 1 and int(largest) <= 5000
    assert 0 < int(network) < int(resident)


def test_one_seed_gives_one_model(tmp_path):
    small_scene(tmp_path / "a.las")
    for name in ("m.pt", "n.pt"):
        run(*training(tmp_path / "a.las", tmp_path / name))
    first, second = (checkpoint.load(tmp_path / name).state_dict().values() for name in ("m.pt", "n.pt"))
    assert all(map(torch.equal, first, second))


def test_a_tiny_cloud_trains(tmp_path, capsys):
    small_scene(tmp_path / "a.las", 1)
    train(tmp_path / "a.las", tmp_path / "m.pt")
    assert "over 1 labelled points" in capsys.readouterr().out


def test_iou_counts_points_and_leaves_ignored_ones_out():
    truth = SCHEMES["asprs"].decode(np.array([2, 2, 3, 4, 5, 1, 9]))
    iou = Scores.of(truth, np.array([0, 1, 1, 1, 1, 2, 2]), 3).iou()
    assert iou[:2].tolist() == [1 / 2, 3 / 4] and np.isnan(iou[2])


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("kept", [0, 0.005, 0.6])
def test_a_cut_file_is_refused(tmp_path, model, name, kept):
    small_scene(tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(SystemExit, match=f"{name}: it is cut short or is no LAS"):
        run("predict", model, tmp_path / name, tmp_path / "out.las")


def test_other_bad_input(tmp_path, model):
    las = small_scene(tmp_path / "a.las")
    with pytest.raises(SystemExit, match="missing does not exist"):
        train(tmp_path / "missing", tmp_path / "m.pt")
    with pytest.raises(SystemExit, match=r"must end in \.las, \.laz, \.ply"):
        run("predict", model, tmp_path / "a.las", tmp_path / "a.obj")
    las.classification[:] = 1
    las.write(tmp_path / "a.las")
    with pytest.raises(SystemExit, match="no training file has a point in the `asprs` classes"):
        train(tmp_path / "a.las", tmp_path / "m.pt")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_models_are_refused_and_run_no_code(tmp_path, model):
    stored = torch.load(model, weights_only=True)
    for content, message in [
        (Touch(tmp_path / "ran"), "holds more than tensors"),
        (stored["state_dict"], "was not written by"),
        (stored | {"format_version": 4}, "format version 4, and this release reads up to 3"),
        (stored | {"voxel_size": -1.0}, "its voxel size is -1"),
        (stored | {"state_dict": {}}, "is incomplete"),
    ]:
        torch.save(content, model)
        with pytest.raises(ValueError, match=message):
            checkpoint.load(model)
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "a").write_bytes(b"earlier")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("folder", "classes", "points"),
    [("aerial/val", "asprs", 79_055), ("semantickitti/sequences/08", "semantickitti", 116_465)],
)
def test_real_files(data, tmp_path, capsys, folder, classes, points):
    train(data / folder, tmp_path / "m.pt", "--classes", classes)
    assert f"over {points} labelled points" in capsys.readouterr().out
