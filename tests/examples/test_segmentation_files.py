"""The segmentation example loses no file and no label, and says what it did not do."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import spconv_gs as sg
from segmenting import SCENE, contents, laspy, predicted, refused, run, small_scene, stored_model, training


@pytest.fixture
def model(tmp_path):
    return stored_model(tmp_path / "model.pt")


def refused_with_no_trace(folder, message, *arguments):
    before = contents(folder)
    with mock.patch("spconv_gs.segmentation.features.describe", side_effect=AssertionError("the work has started")):
        refused(message, *arguments)
    assert contents(folder) == before


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_survey_under_the_input_folder_is_never_replaced(tmp_path, model, is_copy):
    small_scene(tmp_path / "v/a.las")
    small_scene(tmp_path / "v/2023/a.las", seed=0 if is_copy else 1)
    for flags in ([], ["--overwrite"]):
        command = "predict", model, tmp_path / "v", tmp_path / "v/2023", *flags
        refused_with_no_trace(tmp_path, "2023/a.las is one of the input files", *command)


@pytest.mark.parametrize("in_the_way", ["b.csv", "b.csv.prj"])
def test_predict_replaces_a_file_only_when_told(tmp_path, model, in_the_way):
    cloud, out = sg.io.read_points(SCENE), tmp_path / "out"
    for name in ("a.csv", "b.csv"):
        sg.io.write_points(tmp_path / "in" / name, sg.io.PointCloud(cloud.xyz, crs="EPSG:2154"))
    out.mkdir()
    (out / in_the_way).write_text("mine")
    command = "predict", model, tmp_path / "in", out
    refused_with_no_trace(tmp_path, f"{in_the_way} exists: .* pass --overwrite", *command)
    (out / in_the_way).chmod(0o444)
    refused_with_no_trace(tmp_path, "is read-only", *command, "--overwrite")
    (out / in_the_way).chmod(0o644)
    (out / "b.csv").touch()
    run(*command, "--overwrite")
    assert len(sg.io.read_points(out / "b.csv").labels) == len(cloud) and (out / in_the_way).read_text() != "mine"


def test_no_name_of_an_input_is_written(tmp_path, model):
    tile = tmp_path / "a.las"
    small_scene(tile)
    (tmp_path / "soft.las").symlink_to(tile)
    (tmp_path / "hard.las").hardlink_to(tile)
    (tmp_path / "model.npz").symlink_to(model)
    for command in [
        *(("predict", model, tile, tmp_path / name) for name in ("a.las", "soft.las", "hard.las", "model.npz", ".")),
        training(tile, tile),
        training(tile, model, "--init", model),
        training(tile, tmp_path / "m.pt", "--init", shutil.copy(model, tmp_path / "m_unfinished.pt"), "--restart"),
    ]:
        refused_with_no_trace(tmp_path, "is one of the input files", *command, "--overwrite")


@pytest.mark.parametrize("in_the_way", ["m.pt", "m_val.png", "m_synthetic/val.laz"])
def test_train_replaces_a_file_only_when_told(tmp_path, in_the_way):
    small_scene(tmp_path / "a.las")
    (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
    shutil.copy(SCENE, tmp_path / in_the_way)
    refused_with_no_trace(tmp_path, f"{in_the_way} exists", "train", "--out", tmp_path / "m.pt")
    if in_the_way == "m.pt":
        refused_with_no_trace(tmp_path, "m.pt exists", *training(tmp_path / "a.las", tmp_path / "m.pt"))
        run(*training(tmp_path / "a.las", tmp_path / "m.pt", "--overwrite"))
        assert torch.load(tmp_path / "m.pt")["format_version"] == 3


def test_a_model_that_appears_during_training_stays(tmp_path):
    with mock.patch("spconv_gs.segmentation.training.fit", lambda *_, **__: (tmp_path / "m.pt").write_text("mine")):
        refused("m.pt exists", *training(SCENE, tmp_path / "m.pt"))
    assert (tmp_path / "m.pt").read_text() == "mine"


def test_generated_scenes_do_not_stop_a_resumed_run(tmp_path, capsys):
    command = "train", "--out", tmp_path / "m.pt", "--steps", 2, "--points", 400, "--save-every", 1
    with mock.patch("spconv_gs.segmentation.training._rate", side_effect=[1, KeyboardInterrupt]):
        refused("Interrupted", *command)
    with mock.patch("spconv_gs.segmentation.report.present"):
        run(*command)
    assert "Resuming after step 1" in capsys.readouterr().out and (tmp_path / "m.pt").exists()


@pytest.mark.parametrize("suffix", [".laz", ".csv"])
def test_every_earlier_set_of_labels_survives(tmp_path, model, suffix):
    scene = sg.io.read_points(SCENE)
    cloud, earlier = scene.with_labels(np.full(len(scene), 2)), []
    for code in (9, 17, 9):
        earlier.append(cloud.labels)
        cloud = predicted(model, tmp_path, cloud, suffix=suffix)
        assert set(cloud.labels) <= {2, 5, 6}
        cloud = cloud.with_labels(np.where(np.arange(len(cloud)) < 50, code, cloud.labels))
    for ending, labels in zip(["", "_2", "_3"], earlier, strict=True):
        assert np.array_equal(cloud.attributes[f"original_classification{ending}"], labels)


@pytest.mark.parametrize(("source", "target"), [("a.las", "b.npz"), ("a.npz", "b.las")])
def test_the_labels_of_a_copy_are_the_prediction(tmp_path, model, source, target):
    scene = sg.io.read_points(SCENE)
    ones = np.ones(len(scene), np.uint8)
    sg.io.write_points(tmp_path / source, scene.with_attributes({"classification": ones, "label": 9 * ones}))
    run("predict", model, tmp_path / source, tmp_path / target)
    after = sg.io.read_points(tmp_path / target)
    assert set(after.labels) <= {2, 5, 6}
    assert {(1,), (9,)} <= {
        tuple(set(after.attributes[name])) for name in after.attributes if "cl" in name or "la" in name
    }


def test_what_the_files_library_leaves_open_has_a_flag(tmp_path, model):
    np.savez(tmp_path / "a.npz", xyz=sg.io.read_points(SCENE).xyz, pose=np.eye(4))
    (tmp_path / "b.csv").write_text("x,y,z\n1,2,3\n,,\n4,5,6\n")
    run("predict", model, tmp_path / "a.npz", tmp_path / "copy.npz")
    assert np.array_equal(np.load(tmp_path / "copy.npz")["pose"], np.eye(4))
    refused("would lose .*pose.* pass --lossy$", "predict", model, tmp_path / "a.npz", tmp_path / "a.las")
    run("predict", model, tmp_path / "a.npz", tmp_path / "a.las", "--lossy")
    run("predict", model, tmp_path / "b.csv", tmp_path / "b.npz", "--ambiguous-rows", "skip")
    assert [len(sg.io.read_points(tmp_path / name)) for name in ("a.las", "b.npz")] == [1200, 2]


def test_names_in_the_picture_are_text(tmp_path):
    from matplotlib.figure import Figure

    small_scene(tmp_path / "lot$1_$2.laz", 500)
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        run(*training(SCENE, tmp_path / "m.pt", "--val", tmp_path / "lot$1_$2.laz", "--classes", r"$\a_$=2,_b=5"))
    (figure, _), names = save.call_args.args, [r"$\a_$", "_b", "ignored"]
    assert figure.get_suptitle().startswith("lot$1_$2.laz") and (tmp_path / "m_val.png").stat().st_size > 10_000
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_validation_files_and_their_copies_are_not_trained_on(tmp_path, capsys):
    tiles = tmp_path / "tiles"
    small_scene(tiles / "a.las", seed=1)
    small_scene(tiles / "val/b.las", 600).write(tiles / "copy.laz")
    (tiles / "again").symlink_to(tiles)
    with mock.patch("spconv_gs.segmentation.training.fit") as fit, mock.patch("spconv_gs.segmentation.report._draw"):
        run(*training(tiles, tmp_path / "m.pt", "--val", tiles / "val", tiles / "val/b.las"))
    assert [each.path.name for each in fit.call_args.args[1].sources] == ["a.las"]
    printed = capsys.readouterr().out
    assert "Leaving 2 file(s) out of training" in printed and "over 600 validation points" in printed
    refused("none is left to train on", *training(tiles / "val", tmp_path / "n.pt", "--val", tiles / "val"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bad.csv", b"x,y,z\n1,2,3\n4,oops\n5,6,7\n"),
        ("bad.txt", b"1.5 2 3\n4 5.5 6\n7 8"),
        ("bad.csv", b"\0\1\2 noise"),
        ("bad.npz", b"PK\3\4 cut"),
        ("bad.npy", b"\x93NUMPY\1"),
    ],
)
def test_a_damaged_cloud_fails_the_command(tmp_path, model, capsys, name, content):
    small_scene(tmp_path / "in/good.las", 600)
    (tmp_path / "in" / name).write_bytes(content)
    refused(r"1 file\(s\) could not be labelled", "predict", model, tmp_path / "in", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.las"] and name in capsys.readouterr().err
    refused(name, *training(tmp_path / "in", tmp_path / "m.pt"))


def test_every_file_of_a_folder_is_labelled_or_mentioned(tmp_path, model, capsys):
    clouds = ["Licenza_north.laz", "readme_site.las", "license.csv"]
    others = ["README.txt", "index.csv", "scan.e57", ".hidden.laz", "deep/other.bin"]
    (tmp_path / "in/deep").mkdir(parents=True)
    for name in clouds:
        sg.io.write_points(tmp_path / "in" / name, sg.io.read_points(SCENE))
    for name in others:
        (tmp_path / "in" / name).write_text("Flown on 12 May 2023, at 1500 m\nby us\n")
    (tmp_path / "in/notes.txt").write_text("Survolé en mai", "utf-16")
    (tmp_path / "in/dem.asc").write_text(
        "ncols 5\nnrows 9\nxllcorner 0\nyllcorner 0\ncellsize 1\n" + "1.5 2 3 4 5\n" * 9
    )
    np.save(tmp_path / "in/order.npy", np.arange(5))
    run("predict", model, tmp_path / "in", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == set(clouds)
    warned = capsys.readouterr().err
    assert all(name in warned for name in [*others, "order.npy", "notes.txt", "dem.asc"])
    assert "original_classification" in laspy.read(tmp_path / "out" / clouds[0]).point_format.dimension_names
    for name in clouds:
        (tmp_path / "in" / name).unlink()
    refused("holds no point clouds", "predict", model, tmp_path / "in", tmp_path / "none")
