"""What holds for every format, NumPy's formats, and the files beside a cloud."""

import json
import os
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import spconv_gs as sg
from clouds import UTM, WKT, library, needs_reader, read
from spconv_gs.io import PointCloud, read_points, write_points
from spconv_gs.io.atomic import replacing

WHOLE = [suffix for suffix in sg.io.SUFFIXES if suffix != ".bin"]
FIELDS = {
    "intensity": np.array([0, 700, 65535], np.uint16),
    "classification": np.array([2, 6, 200], np.uint8),
    "tilt": np.array([-128, 0, 127], np.int8),
    "depth": np.array([-32768, 5, 32767], np.int16),
    "scan": np.array([0, 2**31 + 1, 2**32 - 1], np.uint32),
    "range": np.array([0.25, np.nan, -3.5], np.float32),
    "gps_time": np.array([245380.78254962614, 1e9 + 0.1, 0]),
    **{colour: np.array([index, 128, 255], np.uint8) for index, colour in enumerate(("red", "green", "blue"))},
}


def test_real_files_and_their_copies_in_every_format(data, tmp_path):
    library("laspy")
    for name, want in json.loads((data / "formats/expected.json").read_text()).items():
        if "must be refused" in want.get("note", ""):
            with pytest.raises(ValueError, match="has no z"):
                read_points(data / "formats" / name)
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cloud = read_points(data / "formats" / name)
            assert ["degrees" in str(each.message) for each in caught] == [True] * ("degrees" in want.get("note", ""))
            assert (len(cloud), np.isfinite(cloud.xyz).all(1).sum()) == (want["points"], want["finite_points"])
            if len(cloud):
                # Text keeps all its digits here, where other readers round it to its declared float32.
                box = np.array([cloud.xyz.min(0), cloud.xyz.max(0)])
                assert np.abs(box - [want["min"], want["max"]]).max() < 1e-7, name
            if want["labels"] is not None:
                assert {str(k): n for k, n in zip(*np.unique(cloud.labels, return_counts=True), strict=True)} == want[
                    "labels"
                ]
            # Text is slow to write, and a large cloud has no other kinds of field than a small one.
            for suffix in (".laz", ".ply", ".pcd", ".npy", ".npz", *(".pts", ".csv") * (len(cloud) < 15_000)):
                write_points(tmp_path / f"copy{suffix}", cloud, lossy=bool(cloud.extras))
                copy = read_points(tmp_path / f"copy{suffix}")
                assert np.allclose(copy.xyz, cloud.xyz, 0, 1e-6 * (suffix == ".laz")) and copy.crs == cloud.crs
                for field, values in cloud.attributes.items():
                    found = copy.attributes.get(f"source_{field}", copy.attributes[field])
                    if field.lower() in ("red", "green", "blue") and found.max(initial=0) > values.max(initial=0):
                        found = found / 257
                    assert np.array_equal(found.astype(values.dtype), values), (name, suffix, field)


def test_real_scans(data, tmp_path):
    scan = read_points(data / "semantickitti/sequences/08/velodyne/000000.bin")
    codes = np.fromfile(data / "semantickitti/sequences/08/labels/000000.label", "<u4")
    assert np.array_equal(scan.labels, codes & 0xFFFF) and np.array_equal(scan.attributes["instance"], codes >> 16)
    renamed = read(tmp_path / "sweep.bin", (data / "formats/nuscenes_sweep.pcd.bin").read_bytes())
    assert len(renamed) == 34688 and renamed.attributes["ring"].max() == 31


@pytest.mark.parametrize("suffix", WHOLE)
@pytest.mark.parametrize("points", [3, 1, 0])
def test_a_copy_keeps_fields_order_and_coordinate_system(tmp_path, suffix, points):
    needs_reader(suffix)
    write_points(
        tmp_path / f"a{suffix.upper()}", PointCloud(UTM[:points], {k: v[:points] for k, v in FIELDS.items()}, WKT)
    )
    copy = read_points(tmp_path / f"a{suffix.upper()}")
    assert copy.xyz.dtype == np.float64 and copy.xyz.shape == (points, 3) and copy.crs == WKT
    assert np.allclose(copy.xyz, UTM[:points], 0, 1e-9) and copy.labels.tolist() == [2, 6, 200][:points]
    for name, values in FIELDS.items():
        depth = np.uint16(257) if suffix in (".las", ".laz") and name in ("red", "green", "blue") else 1
        assert np.array_equal(copy.attributes[name], values[:points] * depth, equal_nan=True), name


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".npy", ".npz", ".xyz", ".csv"])
def test_non_finite_points_keep_their_rows(tmp_path, suffix):
    needs_reader(suffix)
    xyz = np.array([[np.nan] * 3, [1.5, 2, 3], [np.inf, 0, -np.inf]])
    write_points(tmp_path / f"a{suffix}", PointCloud(xyz, {"label": [1, 2, 3]}))
    copy = read_points(tmp_path / f"a{suffix}")
    assert np.array_equal(copy.xyz, xyz, equal_nan=True) and copy.labels.tolist() == [1, 2, 3]


@pytest.mark.parametrize("suffix", [".laz", ".pcd", ".npz", ".csv"])
def test_long_integers_and_vectors(tmp_path, suffix):
    needs_reader(suffix)
    stamps, normals = np.array([1, 2, 3]) + 1_700_000_000_000_000_000, np.arange(6.0).reshape(3, 2)
    write_points(tmp_path / f"a{suffix}", PointCloud(UTM, {"stamp": stamps, "uv": normals}))
    found = read_points(tmp_path / f"a{suffix}").attributes
    assert found["stamp"].tolist() == stamps.tolist()
    assert np.array_equal(found["uv"] if "uv" in found else np.stack([found["uv_0"], found["uv_1"]], 1), normals)


def test_centimetres_survive_voxelisation(tmp_path):
    cloud = read(tmp_path / "a.xyz", "".join(f"513748.005 5403125.{cm:02}5 1.005\n" for cm in range(50)))
    x, _ = sg.voxelize(torch.from_numpy(cloud.xyz), torch.ones(50, 1), 0.01)
    assert x.coords[:, 2].tolist() == list(range(540312500, 540312550))


@pytest.mark.parametrize("name", ["label", "LABEL", "Classification", "scalar_Label", "scalar_Classification", "class"])
def test_fields_are_found_under_their_usual_names(name):
    cloud = PointCloud(UTM, {"scalar_Intensity": [7, 8, 9], "NumberOfReturns": [1, 2, 3], name: [2.0, np.nan, 6.0]})
    assert cloud.labels.tolist() == [2, -1, 6] and cloud.label_field == name
    assert cloud.attributes["intensity"][0] == 7 and cloud.attributes["number_of_returns"][2] == 3
    assert list(cloud.attributes) == ["scalar_Intensity", "NumberOfReturns", name] and "red" not in cloud.attributes
    assert cloud.with_labels([1, 1, 1]).attributes[name].tolist() == [1, 1, 1] and cloud.labels[0] == 2


def test_bad_clouds():
    with pytest.raises(ValueError, match=r"shape \[points, 3\], got \(3, 2\)"):
        PointCloud(UTM[:, :2])
    with pytest.raises(ValueError, match=r"'label' has shape \(2,\), but there are 3 points"):
        PointCloud(UTM).with_labels([1, 2])
    with pytest.raises(ValueError, match=r"no field 'truth' for the labels, only \['a'\]"):
        PointCloud(UTM, {"a": [1, 2, 3]}, label_field="truth")
    with pytest.raises(ValueError, match=r"whole numbers, but the field 'label' holds 2\.5"):
        assert PointCloud(UTM, {"label": [1, 2.5, 3]}).labels is None
    with pytest.raises(TypeError, match="must be a PointCloud"):
        write_points("a.ply", UTM)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".pts"])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    needs_reader(suffix)
    path, xyz = tmp_path / f"a{suffix}", np.random.default_rng(0).uniform(0, 50, (400, 3))
    write_points(path, PointCloud(xyz, {"intensity": np.arange(400, dtype=np.uint16)}, WKT))
    whole = path.read_bytes()
    for kept in [0, 2, 30, 100, 240, 400, *range(700, len(whole) - 40, len(whole) // 17)]:
        with pytest.raises(ValueError, match=rf"cannot read .*a\{suffix}: .*(cut short|empty|no PLY)"):
            read(path, whole[:kept])


@pytest.mark.parametrize("suffix", WHOLE)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, suffix):
    needs_reader(suffix)
    write_points(tmp_path / f"a{suffix}", PointCloud(UTM, crs=WKT))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    large, limits = PointCloud(np.random.default_rng(0).random((300_000, 3))), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError):
            write_points(tmp_path / f"a{suffix}", large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_writing_keeps_links_and_permissions_and_drops_a_stale_prj(tmp_path):
    needs_reader(".csv")
    write_points(tmp_path / "a.csv", PointCloud(UTM, crs=WKT))
    os.chmod(tmp_path / "a.csv", 0o640)
    write_points(tmp_path / "a.csv", PointCloud(UTM))
    (tmp_path / "link.csv").symlink_to(tmp_path / "a.csv")
    write_points(tmp_path / "link.csv", PointCloud(UTM[:1]))
    copy = read_points(tmp_path / "a.csv")
    assert len(copy) == 1 and copy.crs is None and (tmp_path / "a.csv").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "cloud", "message"),
    [
        ("a.las", PointCloud([[np.nan, 0, 0]]), "cannot hold the 1 non-finite"),
        ("a.ply", PointCloud(UTM, {"kind": ["a", "b", "c"]}), "cannot hold the <U1 values of the field 'kind'"),
        ("a.ply", PointCloud(UTM, {"id": np.arange(3) + 2**60}), "cannot hold the int64 values"),
        ("a.bin", PointCloud(UTM), "would move points by up to 0.17"),
        ("a.bin", PointCloud(np.eye(3), {"red": [1, 2, 3]}), r"would lose \['red'\]"),
        ("a.label", PointCloud(UTM, {"label": [1, -1, 2]}), "from 0 to 65535"),
        ("a.npy", PointCloud(UTM, {"o": [None] * 3}), "holds Python objects"),
        ("a.e57", PointCloud(UTM), r"must end in one of \.las"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, cloud, message):
    needs_reader(name)
    with pytest.raises(ValueError, match=message):
        write_points(tmp_path / name, cloud)
    assert not list(tmp_path.iterdir())


def test_degrees_give_a_warning(tmp_path):
    library("pyproj")
    with pytest.warns(UserWarning, match="degrees, as it is 0.002 across and 25 high.*reproject"):
        read(tmp_path / "a.csv", "lat,lon,alt\n31.036,-94.683,40\n31.037,-94.681,65\n")
    write_points(tmp_path / "a.npz", PointCloud([[8, 50, 0], [9, 51, 0]], crs="EPSG:4326"))
    with pytest.warns(UserWarning, match="is geographic"):
        read_points(tmp_path / "a.npz")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read(tmp_path / "pole.xyz", "0 0 0\n0.3 0.2 9\n")


def test_importing_needs_no_extra():
    code = (
        "import sys, spconv_gs as sg; sg.io.read_points;"
        "print({'laspy', 'bs4', 'lzf', 'pandas', 'pyproj', 'safer'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "set()\n", done.stderr


def test_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[UTM, [4, 5, 6]].astype(">f8"))
    assert read_points(tmp_path / "a.npy").labels is None
    assert read_points(tmp_path / "a.npy", columns="x,y,z,label").labels.tolist() == [4, 5, 6]
    for arrays in (
        {"coord": UTM, "color": np.eye(3), "segment": [[4], [5], [6]]},
        {"X": UTM[:, 0], "Y": UTM[:, 1], "Z": UTM[:, 2], "Labels": [4, 5, 6], "pose": np.eye(4)},
        {"points": UTM[None], "label": [[4, 5, 6]]},
        {"anything": UTM, "label": [4, 5, 6]},
    ):
        np.savez_compressed(tmp_path / "a.npz", **arrays)
        cloud = read_points(tmp_path / "a.npz")
        assert np.array_equal(cloud.xyz, UTM) and cloud.labels.tolist() == [4, 5, 6]
        assert cloud.extras == ["the array 'pose'"] * ("pose" in arrays)
        write_points(tmp_path / "b.npz", cloud)
        assert ("pose" in np.load(tmp_path / "b.npz")) == ("pose" in arrays)
    for arrays, message in [
        ({"xyz": UTM, "labels": [1, 2]}, "holds 2 labels, but there are 3 points"),
        ({"a": UTM, "b": UTM}, r"no array named xyz.*\['a', 'b'\]"),
        ({"xyz": np.zeros((3, 100))}, "transpose it"),
        ({"xyz": np.zeros((9, 2))}, r"shape \(9, 2\)"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            read_points(tmp_path / "a.npz")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_arrays_run_no_code(tmp_path):
    objects = np.array([Touch(tmp_path / "ran")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", xyz=UTM, meta=objects)
    objects.dump(tmp_path / "pickle.npy")
    for name, message in [("a.npy", "Python objects"), ("a.npz", "Python objects"), ("pickle.npy", "no NumPy file")]:
        with pytest.raises(ValueError, match=message):
            read_points(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_sweeps(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(0, 9, (20, 3)), rng.random(20), np.arange(20)].astype("<f4")
    # Each of these sizes divides by both 16 and 20.
    for name, width in [("a.bin", 4), ("a.bin", 5), ("a.pcd.bin", 5)]:
        assert np.array_equal(read(tmp_path / name, rows[:, :width].tobytes()).xyz, rows[:, :3])
    write_points(tmp_path / "b.pcd.bin", read_points(tmp_path / "a.pcd.bin"))
    assert (tmp_path / "b.pcd.bin").read_bytes() == rows.tobytes()
    with pytest.raises(ValueError, match=r"cut short.*no multiple of 16 bytes"):
        read(tmp_path / "a.bin", rows[:, :4].tobytes()[:300])
    with pytest.raises(ValueError, match=r"does not look like intensity.*`columns`"):
        read(tmp_path / "a.bin", rows[:, :3].tobytes())
    assert np.array_equal(read_points(tmp_path / "a.bin", columns="x,y,z").xyz, rows[:, :3])


def test_label_files(tmp_path):
    needs_reader(".labels")
    scan = PointCloud(np.eye(3), {"intensity": [0.5] * 3, "label": [10, 252, 40], "instance": [0, 7, 0]})
    write_points(tmp_path / "velodyne/0.bin", scan)
    assert np.fromfile(tmp_path / "labels/0.label", "<u4").tolist() == [10, 252 | 7 << 16, 40]
    assert read_points(tmp_path / "velodyne/0.bin").labels.tolist() == [10, 252, 40]
    (tmp_path / "lidarseg.bin").write_bytes(bytes([1, 2, 3]))
    assert read_points(tmp_path / "velodyne/0.bin", label_file=tmp_path / "lidarseg.bin").labels.tolist() == [1, 2, 3]
    (tmp_path / "labels/0.label").write_bytes(bytes(8))
    with pytest.raises(ValueError, match="holds 2 labels but the cloud holds 3 points"):
        read_points(tmp_path / "velodyne/0.bin")
    (tmp_path / "a.labels").write_text("4\n5\n")
    assert read(tmp_path / "a.txt", "1 2 3\n4 5 6\n").labels.tolist() == [4, 5]
    with pytest.raises(ValueError, match="holds 2 labels but the cloud holds 1 points"):
        read(tmp_path / "a.txt", "1 2 3\n")


def scan(points, width, seed=0):
    """Positions as a lidar gives them, as in a room, or of no shape at all, and then other fields."""
    rng = np.random.default_rng(seed)
    xyz = rng.random((points, 3)) * [[80, 80, 4], [5, 4, 3], [1, 1, 1]][seed] - [[40, 40, 2], 0, 0][seed]
    return np.c_[xyz, rng.random((points, width - 3))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [3, 6, 7, 8, 9, 12])
def test_a_bin_of_other_columns_is_refused(tmp_path, seed, width):
    rows = scan(1000, width, seed).astype("<f4")
    with pytest.raises(ValueError, match="`columns`"):
        read(tmp_path / "a.bin", rows.tobytes())
    names = ["x", "y", "z", *map(str, range(3, width))]
    assert np.array_equal(read_points(tmp_path / "a.bin", columns=names).xyz, rows[:, :3])


@pytest.mark.parametrize("width", [3, 4, 5])
@pytest.mark.parametrize("columns", [None, "x,y,z,intensity"])
def test_a_bin_of_float64_is_refused(tmp_path, width, columns):
    rows = scan(1000, width, 1)
    for values in (rows, rows.astype("f4"), (rows * 100).round()):
        with pytest.raises(ValueError, match=r"float64.*`columns`"):
            read(tmp_path / "a.bin", values.astype("<f8").tobytes(), columns=columns)


@pytest.mark.parametrize("points", [0, 1, 30, 1000, 5040])
def test_a_kitti_scan_is_read_whatever_its_size_divides_by(tmp_path, points):
    for seed in range(2):
        rows = scan(points, 4, seed).astype("<f4")
        assert np.array_equal(read(tmp_path / "a.bin", rows.tobytes()).xyz, rows[:, :3])


def test_named_columns_of_a_bin_may_hold_any_numbers(tmp_path):
    rows = np.c_[scan(50, 4), np.full(50, 1.7e15), np.full(50, 1e-39)].astype("<f4")
    assert np.array_equal(read(tmp_path / "a.bin", rows.tobytes(), columns="x y z i time rgb").xyz, rows[:, :3])


def test_writing_a_scan_never_changes_its_labels(tmp_path):
    cloud, path = PointCloud(np.eye(3), {"intensity": [0.5] * 3, "label": [10, 20, 40]}), tmp_path / "velodyne/0.bin"
    write_points(path, cloud)
    write_points(path, cloud)
    with pytest.raises(ValueError, match=r"0\.label holds other labels"):
        write_points(path, PointCloud(2 * np.eye(3), cloud.attributes).with_labels([1, 1, 1]))
    assert read_points(path).labels.tolist() == [10, 20, 40] and read_points(path).xyz.max() == 1


@pytest.mark.parametrize("guarded", ["a.npy", "a.npy.prj"])
@pytest.mark.parametrize("crs", [None, "EPSG:2154"])
def test_a_read_only_file_is_never_changed(tmp_path, guarded, crs):
    write_points(tmp_path / "a.npy", PointCloud(UTM, crs=WKT))
    (tmp_path / guarded).chmod(0o444)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(PermissionError, match=f"{guarded} is read-only"):
        write_points(tmp_path / "a.npy", PointCloud(UTM[:1], crs=crs))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_prj_that_came_first_is_not_replaced(tmp_path):
    (tmp_path / "a.csv.prj").write_text(WKT)
    with pytest.raises(ValueError, match="another coordinate system"):
        write_points(tmp_path / "a.csv", PointCloud(UTM))
    assert (tmp_path / "a.csv.prj").read_text() == WKT
    write_points(tmp_path / "a.csv", PointCloud(UTM, crs="EPSG:2154"), replace_prj=True)
    assert read_points(tmp_path / "a.csv").crs == "EPSG:2154"


@pytest.mark.parametrize("crs", [None, "EPSG:2154"])
@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_own_prj_is_never_changed(tmp_path, crs, is_link):
    needs_reader(".csv")
    path, prj = tmp_path / "a.csv", tmp_path / "a.csv.prj"
    write_points(path, PointCloud(UTM))
    write_points(tmp_path / "b.csv", PointCloud(UTM, crs=WKT))
    prj.symlink_to(tmp_path / "b.csv.prj") if is_link else prj.write_bytes(f"{WKT}\r\n".encode("utf-8-sig"))
    before = prj.read_bytes()
    write_points(path, read_points(path).with_labels([1, 2, 3]))
    with pytest.raises(ValueError, match=r"another coordinate system.*`replace_prj=True`"):
        write_points(path, PointCloud(UTM[:1], crs=crs))
    assert prj.read_bytes() == before and read_points(path).labels.tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_next_write_clears_what_a_killed_one_left_but_not_a_live_one(tmp_path):
    path = tmp_path / "a[1].npy"
    if not (child := os.fork()):
        with replacing(path):
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (left,) = tmp_path.iterdir()
    with replacing(path) as file:
        write_points(path, PointCloud(UTM))
        file.write(b"last")
    assert left.suffix == ".partial" and list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"last"


@pytest.mark.parametrize("suffix", [".ply", ".laz", ".npz", ".txt"])
def test_own_labels_win_and_anothers_are_not_taken(tmp_path, suffix):
    needs_reader(suffix), needs_reader(".labels")
    path = tmp_path / f"s{suffix}"
    (tmp_path / "s.labels").write_text("4\n5\n6\n")
    write_points(path, PointCloud(UTM, {"label": [1, 2, 3]}))
    assert read_points(path).labels.tolist() == [1, 2, 3]
    assert read_points(path, label_file=tmp_path / "s.labels").labels.tolist() == [4, 5, 6]
    write_points(path, PointCloud(UTM))
    assert read_points(path).labels.tolist() == [4, 5, 6]
    write_points(tmp_path / "s.txt", PointCloud(UTM))
    assert ("label" in list(read_points(path).attributes)) == (suffix == ".txt")


def test_a_bin_beside_the_scans_does_not_take_their_labels(tmp_path):
    write_points(tmp_path / "velodyne/0.bin", PointCloud(np.eye(3)[:1], {"label": [7]}))
    write_points(tmp_path / "other/0.bin", PointCloud(np.eye(3)[:1]))
    assert read_points(tmp_path / "other/0.bin").labels is None


@pytest.mark.parametrize("owner", ["site.shp", "site.SHP", "site.tif", "site.ecw", "site.asc"])
def test_another_files_prj_is_not_taken(tmp_path, owner):
    needs_reader(".prj")
    write_points(tmp_path / "site.npz", PointCloud(UTM))
    (tmp_path / "site.prj").write_text(WKT.replace("WGS 84", "Réseau"), "cp1252")
    assert read_points(tmp_path / "site.npz").crs == WKT.replace("WGS 84", "Réseau")
    (tmp_path / owner).touch()
    assert read_points(tmp_path / "site.npz").crs is None


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las"])
@pytest.mark.parametrize(
    ("given", "is_exact"),
    [
        (np.array([0, 128, 255], "u1"), True),
        (np.array([0, 128, 255], "u2"), True),
        (np.array([0, 128, 255], "u2") * 257, True),
        (np.array([0, 128, 255], "u2") * 256, True),
        (np.array([9, 32800, 65500], "u2"), False),
        (np.array([0, 128, 255], "f4") / 255, True),
    ],
)
def test_colour_gets_each_formats_depth(tmp_path, suffix, given, is_exact):
    needs_reader(suffix)
    write_points(tmp_path / f"a{suffix}", PointCloud(UTM, dict.fromkeys(("Red", "Green", "Blue"), given)))
    found = read_points(tmp_path / f"a{suffix}").attributes
    assert found["red"].dtype == ("u2" if suffix == ".las" else "u1")
    assert (found["blue"] >> 8 * (suffix == ".las")).tolist() == [0, 128, 255]
    assert ("source_red" not in found) if is_exact or suffix == ".las" else (found["source_red"] == given).all()
