"""The segmentation example on what real surveys hold: noise, other units and colour. And its model files."""

import shutil

import numpy as np
import pytest
import torch

import spconv_gs as sg
from segmenting import SCENE, STORED, laspy, predicted, refused, run, scores, small_scene, stored_model, training

pyproj = pytest.importorskip("pyproj")

from spconv_gs.segmentation import checkpoint, features, files, fine_tuning, floor, prediction  # noqa: E402
from spconv_gs.segmentation.classes import parse  # noqa: E402
from spconv_gs.segmentation.network import Segmenter  # noqa: E402
from spconv_gs.segmentation.report import Scores  # noqa: E402

US_FOOT = 1200 / 3937


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stored_model(tmp_path_factory.mktemp("stored") / "model.pt")


@pytest.fixture(scope="module")
def scene():
    return sg.io.read_points(SCENE)


def moved(xyz, rows, heights):
    xyz = xyz.copy()
    xyz[rows, 2] += heights
    return xyz


@pytest.mark.parametrize("slope", [0, 0.5])
@pytest.mark.parametrize("is_clump", [False, True])
def test_low_noise_does_not_move_the_floor(slope, is_clump):
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, 30, (20_000, 2))
    xyz = np.c_[xy, slope * xy[:, 0] + rng.normal(0, 0.02, len(xy))]
    noise = np.hypot(*xy.T).argsort()[:40] if is_clump else np.arange(20)
    noisy = moved(xyz, noise, -5 if is_clump else -rng.uniform(2, 50, 20))
    clean, after = (np.delete(floor.heights(each, 0.5)[0], noise, 0) for each in (xyz, noisy))
    assert np.percentile(np.abs(after - clean), 99) < 0.1 + slope
    assert np.median(clean, 0) == pytest.approx(slope * np.array([0.75, 3, 11]), abs=0.1 + slope * 1.5)


def test_only_points_deep_below_their_floor_are_lifted():
    roof = np.c_[np.random.default_rng(0).uniform(0, 7, (2000, 2)), np.full(2000, 6)]
    # Below the roof, just below it, above it, and beside it with no floor of its own.
    heights, lifts = floor.heights(np.r_[roof, [[2, 5, 1], [5, 2, 5.2], [5, 5, 30], [12, 5, 0]]], 0.5)
    assert lifts.tolist() == [0] * 2000 + [5, 0, 0, 0] and heights.max(1).tolist() == [0] * 2002 + [24, 0]


def test_noise_on_a_real_tile(data, tmp_path):
    run("train", "--train", data / "aerial/train", "--out", tmp_path / "m.pt", "--steps", 60, "--points", 12_000)
    model, cloud = checkpoint.load(tmp_path / "m.pt"), files.read(next(data.glob("aerial/val/*")), labelled=True)

    def iou(xyz):
        labels, _ = prediction.predict(model, cloud._replace(xyz=xyz))
        return Scores.of(model.scheme.decode(cloud.codes), labels, 3).iou()

    rng, clean = np.random.default_rng(0), iou(cloud.xyz)
    assert clean[0] > 0.85
    for heights in (np.full(84, -5), -rng.uniform(2, 50, 84), rng.uniform(2, 50, 84) * rng.choice([-1, 1], 84)):
        assert (clean - iou(moved(cloud.xyz, rng.choice(len(cloud.xyz), 84), heights))).max() < 0.01


@pytest.mark.parametrize("suffix", [".las", ".csv"])
def test_withheld_points_and_noise_keep_their_class_and_change_nothing(tmp_path, model, scene, suffix, capsys):
    codes, withheld = np.r_[scene.labels, np.repeat([7, 18, 2], 300)], np.arange(2100) >= 1800
    fields = {name: np.r_[values, values[:900]] for name, values in scene.attributes.items()}
    fields |= {"classification": codes, "withheld": withheld.astype(np.uint8)}
    cloud = sg.io.PointCloud(np.r_[scene.xyz, scene.xyz[:900] - (0, 0, 1.5)], fields)
    clean, after = (predicted(model, tmp_path, each, "--confidence", suffix=suffix) for each in (scene, cloud))
    assert np.array_equal(after.labels, np.r_[clean.labels, codes[1200:]])
    assert after.attributes["confidence"] == pytest.approx(np.r_[clean.attributes["confidence"], np.zeros(900)], 1e-4)
    run("score", model, tmp_path / f"in{suffix}")
    assert "over 1200 labelled points" in capsys.readouterr().out
    run(*training(tmp_path / f"in{suffix}", tmp_path / "m.pt", "--classes", "auto"))
    assert checkpoint.load(tmp_path / "m.pt").scheme.name == "2,5,6"


def test_a_class_with_the_code_7_is_no_noise(scene):
    cloud = scene.with_labels(np.resize([7, 18, 2], len(scene)))
    own = sg.io.PointCloud(scene.xyz, {"label": cloud.labels})
    for points, classes, count in [
        (cloud, "2,7", 400),
        (own, "2,6", 0),
        (own, "asprs", 800),
        (own, "semantickitti", 0),
    ]:
        assert files.Reader(scheme=parse(classes)).left_out(points).sum() == count


def test_other_codes_are_kept_on_request_and_still_seen(tmp_path, model, scene):
    codes = np.resize([9, 17, 1, 2], len(scene))
    plain, kept = (predicted(model, tmp_path, scene.with_labels(codes), *each) for each in ([], ["--keep", "9,17"]))
    assert set(plain.labels) == {2, 5, 6} and np.array_equal(kept.labels, np.where(codes > 2, codes, plain.labels))


@pytest.mark.parametrize(
    ("crs", "across", "up", "flags"),
    [
        ("EPSG:2263", US_FOOT, US_FOOT, []),
        ("EPSG:26910+6360", 1, US_FOOT, []),
        ("EPSG:32632+5715", 1, -1, []),
        ("EPSG:2263", US_FOOT, 1, ["--z-units", "m"]),
        ("EPSG:2154", 1, 1, ["--units", "ft"]),
        (None, 0.001, 0.001, ["--units", "mm"]),
        (None, 0.3048, 0.01, ["--units", "ft", "--z-units", "cm"]),
    ],
)
def test_other_lengths_give_the_same_labels(tmp_path, model, scene, crs, across, up, flags):
    xyz = scene.xyz + 0.003  # Off the voxels' faces, where rounding would decide.
    expected = predicted(model, tmp_path, sg.io.PointCloud(xyz, scene.attributes)).labels
    cloud = sg.io.PointCloud(xyz / (across, across, up), scene.attributes, crs)
    after = predicted(model, tmp_path, cloud, *flags)
    assert np.array_equal(after.labels, expected) and np.array_equal(after.xyz, cloud.xyz)


@pytest.mark.filterwarnings("ignore:.*in degrees")
@pytest.mark.parametrize(
    ("crs", "longitude", "flag"),
    [("EPSG:4326", 9, None), ("EPSG:4326", 180, "deg"), ("EPSG:3857", 9, None), ("EPSG:4978", 9, None)],
)
def test_degrees_and_stretched_systems_become_level_metres(tmp_path, scene, crs, longitude, flag):
    local = pyproj.CRS(proj="tmerc", lon_0=longitude, lat_0=60, x_0=4, ellps="WGS84").to_3d()
    xyz = np.stack(pyproj.Transformer.from_crs(local, crs, always_xy=True).transform(*scene.xyz.T), 1)
    sg.io.write_points(tmp_path / "a.npz", sg.io.PointCloud(xyz, crs=None if flag else crs))
    metres = files.read(tmp_path / "a.npz", reader=files.Reader(units=flag)).xyz
    assert np.ptp(metres - scene.xyz, axis=0).max() < 1e-3


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({3072: 32767, 3076: 9002}, (0.3048,) * 2), ({3072: 26910, 4096: 5703, 4099: 9003}, (1, US_FOOT))],
)
def test_units_in_geotiff_keys(tmp_path, keys, expected):
    las, record = (
        laspy.convert(laspy.read(SCENE), point_format_id=1, file_version="1.2"),
        laspy.vlrs.known.GeoKeyDirectoryVlr(),
    )
    record.geo_keys = [
        laspy.vlrs.known.GeoKeyEntryStruct(key, 0, 1, value) for key, value in ({1024: 1} | keys).items()
    ]
    record.geo_keys_header.number_of_keys = len(record.geo_keys)
    las.vlrs.append(record)
    las.write(tmp_path / "a.las")
    assert files.read(tmp_path / "a.las").units[:2] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("factors", "cause"),
    [(1000, "too small"), (100, "too small"), (0.001, "too large"), ((1e-5, 1e-5, 1), "too large")],
)
def test_a_density_that_cannot_be_right_is_refused(tmp_path, model, scene, factors, cause):
    for name in "abcdefgh":
        shutil.copy(SCENE, tmp_path / f"{name}.laz")
    sg.io.write_points(tmp_path / "d.npz", sg.io.PointCloud(scene.xyz * factors, scene.attributes))
    message = f"0.5 m is {cause} for .*d.npz.* --units"
    refused(message, "predict", model, tmp_path / "d.npz", tmp_path / "out.npz")
    refused(message, *training(tmp_path, tmp_path / "m.pt"))


def test_a_sparse_grid_is_labelled(tmp_path, model):
    xyz = np.mgrid[:30, :30, :1].reshape(3, -1).T * 2.0
    assert len(predicted(model, tmp_path, sg.io.PointCloud(xyz)).labels) == 900


def test_an_earlier_model_of_unknown_unit_is_not_guessed_at(tmp_path, model, scene):
    feet = sg.io.PointCloud((scene.xyz + 0.003) / US_FOOT, scene.attributes, "EPSG:2263")
    expected, own = predicted(model, tmp_path, feet).labels, tmp_path / "feet.pt"
    torch.save(torch.load(model) | {"voxel_size": 0.5 / US_FOOT}, own)
    refused("not in metres.*--model-units", "predict", own, tmp_path / "in.npz", tmp_path / "b.npz")
    assert np.array_equal(predicted(own, tmp_path, feet, "--model-units", "us-ft").labels, expected)


def floor_with_rug(seed):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, (4, 4, 0.002), (3000, 3))
    rug = np.abs(xyz[:, :2] - rng.uniform(1, 3, 2)).max(1) < 0.9
    colours = np.where(rug[:, None], (190, 40, 40), (150, 140, 130)) + rng.integers(-20, 20, (3000, 3))
    return xyz, rug.astype(np.uint8), colours


def test_a_rug_is_told_by_its_colour_at_any_depth(tmp_path):
    xyz, rug, colours = floor_with_rug(0)
    sg.io.write_points(
        tmp_path / "a.csv", sg.io.PointCloud(xyz, {"label": rug, **dict(zip("RGB", colours.T, strict=True))})
    )
    model = tmp_path / "m.pt"
    run(
        *training(tmp_path / "a.csv", model, "--classes", "auto", "--voxel-size", 0.1, "--features", "colour", steps=25)
    )
    xyz, rug, colours = floor_with_rug(1)
    for fields in (
        {"color": colours / 255},
        dict(zip(files.COLOURS, (colours.T * 257).astype(np.uint16), strict=True)),
    ):
        assert (predicted(model, tmp_path, sg.io.PointCloud(xyz, fields)).labels == rug).mean() > 0.99
    for fields, message in [({}, "'red' is not among its fields"), ({"rgb": 0 * colours}, "never filled in")]:
        with pytest.raises(SystemExit, match=message):
            predicted(model, tmp_path, sg.io.PointCloud(xyz, fields))


def test_any_field_is_a_feature_on_the_scale_of_the_training_files(tmp_path, scene):
    times, pairs = 3e8 + np.arange(2400.0), np.c_[np.arange(1200.0), np.full(1200, np.nan)]
    pairs[0, 1] = 4
    for index in range(2):
        fields = {"label": scene.labels, "intensity": times[:1200], "Time": times[index::2], "pair": pairs}
        sg.io.write_points(tmp_path / f"in/{index}.npz", sg.io.PointCloud(scene.xyz + index, fields))
    run(*training(tmp_path / "in", tmp_path / "m.pt", "--features", "time,pair"))
    chosen = checkpoint.load(tmp_path / "m.pt").chosen
    cloud = files.read(tmp_path / "in/1.npz", reader=files.Reader(fields=chosen.names))
    described = features.describe(cloud, 0.5, chosen=chosen)[1].numpy()
    assert described[:, 6] == pytest.approx((times[1::2] - times.mean()) / times.std(), abs=1e-5)
    assert described.shape[1] == 9 and not described[:, :3].any() and not described[:, 8].any()
    refused("holds the labels", *training(tmp_path / "in", tmp_path / "n.pt", "--features", "Label"))


def test_score_and_confidence(tmp_path, model, scene, capsys):
    probabilities = torch.from_numpy(np.load(STORED / "v1_logits.npy")).softmax(1).numpy()
    guess, truth = np.array([2, 5, 6])[probabilities.argmax(1)], scene.labels
    run("score", model, SCENE)
    iou = [((guess == code) & (truth == code)).sum() / ((guess == code) | (truth == code)).sum() for code in (2, 5, 6)]
    assert scores(capsys.readouterr().out) == pytest.approx(iou, abs=0.01)
    after = predicted(model, tmp_path, scene.with_attributes({"Confidence": truth / 8}), "--confidence", suffix=".laz")
    assert after.attributes["confidence"] == pytest.approx(probabilities.max(1), abs=0.01)
    assert np.array_equal(after.attributes["original_confidence"], truth / 8)
    run("score", model, tmp_path / "out.laz")
    assert "--label-field original_classification" in capsys.readouterr().err
    refused("no room for --confidence", "predict", model, SCENE, tmp_path / "a.label", "--confidence")


def test_fine_tuning_starts_from_the_model_file(tmp_path):
    base = checkpoint.load(stored_model(tmp_path / "base.pt", 2))
    run(*training(SCENE, tmp_path / "m.pt", "--init", tmp_path / "base.pt"))
    tuned = checkpoint.load(tmp_path / "m.pt")
    changes = [(a - b).abs().max() for a, b in zip(base.parameters(), tuned.parameters(), strict=True)]
    assert tuned.scheme == base.scheme and tuned.has_unit and min(changes) > 0 and max(changes) < 0.005


@torch.no_grad()
def test_other_classes_and_features_start_from_what_is_known(model):
    base, wider = checkpoint.load(model), Segmenter(parse("6,9,2"), 0.5, features.Chosen(scales={"nir": (0, 1)}))
    fine_tuning.start_from(base, wider)
    xyz, described, _ = features.describe(files.read(SCENE), 0.5)
    logits = wider.eval()(xyz, torch.cat([described, torch.randn(len(xyz), 1)], 1))
    torch.testing.assert_close(logits[:, [2, 0]], base.eval()(xyz, described)[:, [0, 2]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("version", "classes"), [(1, "asprs"), (2, "low=2,trees=5+4,6")])
def test_earlier_model_files_mean_the_same(tmp_path, version, classes):
    model = checkpoint.load(stored_model(tmp_path / "old.pt", version))
    checkpoint.save(model, tmp_path / "new.pt")
    assert torch.load(tmp_path / "new.pt")["format_version"] == 3
    for each in (model, checkpoint.load(tmp_path / "new.pt")):
        logits = each.eval()(*features.describe(files.read(SCENE), each.voxel_size, chosen=each.chosen)[:2])
        assert logits.detach().numpy() == pytest.approx(np.load(STORED / f"v{version}_logits.npy"), abs=1e-4)
        assert each.scheme.name == classes


def test_an_unfinished_run_of_version_2_resumes(tmp_path, capsys):
    stored_model(tmp_path / "m_unfinished.pt", 2)
    settings = "--out", tmp_path / "m.pt", "--steps", 24, "--points", 1200, "--classes", "low=2,trees=5+4,6"
    small_scene(tmp_path / "scene.laz")
    refused("other --train", "train", "--train", tmp_path / "scene.laz", *settings)
    refused("other --features", "train", "--train", SCENE, *settings, "--features", "none")
    run("train", "--train", SCENE, *settings)
    assert "Resuming after step 20" in capsys.readouterr().out
    assert checkpoint.load(tmp_path / "m.pt").stem[1].bn.num_batches_tracked == 24
