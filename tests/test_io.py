"""What holds for every format, and the formats that NumPy and laspy read."""

import json
import os
import resource
import struct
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
    library("open3d")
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
            for suffix in (".laz", ".ply", ".pcd", ".npy", ".npz", ".pts", ".csv"):
                write_points(tmp_path / f"copy{suffix}", cloud)
                copy = read_points(tmp_path / f"copy{suffix}")
                assert np.allclose(copy.xyz, cloud.xyz, 0, 1e-6 * (suffix == ".laz")) and copy.crs == cloud.crs
                for field, values in cloud.attributes.items():
                    found = copy.attributes.get(f"source_{field}", copy.attributes[field])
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
        assert np.array_equal(copy.attributes[name], values[:points], equal_nan=True), name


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
    needs_reader(name.replace("ply", ""))
    with pytest.raises(ValueError, match=message):
        write_points(tmp_path / name, cloud)
    assert not list(tmp_path.iterdir())


def test_degrees_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="degrees, as it is 0.002 across and 25 high.*reproject"):
        read(tmp_path / "a.csv", "lat,lon,alt\n31.036,-94.683,40\n31.037,-94.681,65\n")
    write_points(tmp_path / "a.npz", PointCloud([[8, 50, 0], [9, 51, 0]], crs=WKT[WKT.index("GEOGCS") :]))
    with pytest.warns(UserWarning, match="is geographic"):
        read_points(tmp_path / "a.npz")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read(tmp_path / "pole.xyz", "0 0 0\n0.3 0.2 9\n")


def test_importing_needs_no_extra():
    code = "import sys, spconv_gs as sg; sg.io.read_points; print({'laspy', 'open3d', 'pyproj'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.stdout == "set()\n", done.stderr


def las_file(path, version="1.2", point_format=3):
    laspy = library("laspy")
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.full(3, 0.01), np.array([5e5, 54e5, 0])
    header.add_crs(library("pyproj").CRS(32632))
    header.add_extra_dim(laspy.ExtraBytesParams("gain", "i2", scales=[0.1], offsets=[5]))
    header.add_extra_dim(laspy.ExtraBytesParams("normal", "3f4"))
    header.vlrs.append(laspy.VLR("surveyor", 7, record_data=b"kept"))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(3, header=header))
    las.points.array.view(np.uint8)[:] = np.arange(las.points.array.nbytes) % 61
    las.xyz = UTM
    if version == "1.4":
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("surveyor", 8, record_data=bytes(500))])
    las.write(path)
    return las


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 0), ("1.2", 3), ("1.3", 5), ("1.4", 8), ("1.4", 10)])
def test_a_las_copy_has_the_same_bytes(tmp_path, version, point_format):
    las_file(tmp_path / "a.las", version, point_format)
    cloud = read_points(tmp_path / "a.las")
    write_points(tmp_path / "b.las", cloud)
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "a.las").read_bytes() and "UTM zone 32N" in cloud.crs


def test_an_old_las_file_with_a_coordinate_system_of_its_own(tmp_path):
    las = las_file(tmp_path / "a.las")
    (keys,) = las.vlrs.get("GeoKeyDirectoryVlr")
    next(key for key in keys.geo_keys if key.id == 3072).value_offset = 32767  # user-defined
    las.write(tmp_path / "a.las")
    with pytest.warns(UserWarning, match="only LAS or LAZ can carry it"):
        write_points(tmp_path / "a.ply", read_points(tmp_path / "a.las"))
    las.vlrs[:] = [record for record in las.vlrs if record.user_id != "LASF_Projection"]
    las.write(tmp_path / "a.las")
    local = WKT.replace('n",9]', 'n",9.5]').replace(',AUTHORITY["EPSG","32632"]', "").replace("UTM zone 32N", "site")
    (tmp_path / "a.prj").write_text(local)
    write_points(tmp_path / "b.las", read_points(tmp_path / "a.las"))
    assert read_points(tmp_path / "b.las").crs == local


def test_las_from_other_formats(tmp_path):
    laspy = library("laspy")
    write_points(
        tmp_path / "a.laz", PointCloud(UTM, {"scalar_Label": [2.0, 5, 6], "intensity": [0.5] * 3}, "EPSG:32632")
    )
    las = laspy.read(tmp_path / "a.laz")
    assert list(las.classification) == [2, 5, 6] and list(las.source_intensity) == [0.5] * 3
    assert las.header.parse_crs().to_epsg() == 32632 and list(las.header.scales) == [0.01] * 3
    write_points(tmp_path / "a.laz", PointCloud(UTM, {"label": [2, 259, 6]}))
    assert read_points(tmp_path / "a.laz").labels.tolist() == [2, 259, 6]
    las_file(tmp_path / "old.las")
    with pytest.raises(ValueError, match="format 3 holds 'classification' as 0 to 31, and the values run from 2 to 40"):
        write_points(tmp_path / "b.las", read_points(tmp_path / "old.las").with_labels([2, 40, 6]))


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(("version", "place", "code"), [("1.2", 107, "<I"), ("1.4", 247, "<Q")])
@pytest.mark.parametrize("count", [4, 4_000_000_000])
def test_a_las_header_that_promises_too_much(tmp_path, name, version, place, code, count):
    las_file(tmp_path / name, version)
    content = bytearray((tmp_path / name).read_bytes())
    struct.pack_into(code, content, place, count)
    with pytest.raises(ValueError, match="header promises"):
        read(tmp_path / name, bytes(content))


@pytest.mark.parametrize("damaged", ["records", "extended records", "chunk table", "chunks"])
def test_las_damage_that_would_hang_laspy_or_abort_lazrs(tmp_path, damaged):
    las_file(tmp_path / "a.laz", "1.4")
    content = bytearray((tmp_path / "a.laz").read_bytes())
    (points,) = struct.unpack_from("<I", content, 96)
    (table,) = struct.unpack_from("<q", content, points)
    place = {"records": 100, "extended records": 243, "chunk table": points, "chunks": table + 4}[damaged]
    struct.pack_into("<I", content, place, 4_000_000_000)
    with pytest.raises(ValueError, match=r"records that its header lists|compressed chunks"):
        read(tmp_path / "a.laz", bytes(content))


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
