"""LAS and LAZ."""

import re
import struct

import numpy as np
import pytest

from clouds import UTM, WKT, library, read
from spconv_gs.io import PointCloud, read_points, write_points


@pytest.fixture(autouse=True)
def laspy():
    return library("laspy")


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
    # But for the ranges of the extra fields, which laspy gets wrong.
    ranges = re.compile(rb"(?s).(gain|normal)\0{26}.{80}")
    assert ranges.sub(b"", (tmp_path / "b.las").read_bytes()) == ranges.sub(b"", (tmp_path / "a.las").read_bytes())
    assert "UTM zone 32N" in cloud.crs


def test_an_old_las_file_with_a_coordinate_system_of_its_own(tmp_path):
    las = las_file(tmp_path / "a.las")
    (keys,) = las.vlrs.get("GeoKeyDirectoryVlr")
    next(key for key in keys.geo_keys if key.id == 3072).value_offset = 32767  # user-defined
    las.write(tmp_path / "a.las")
    cloud = read_points(tmp_path / "a.las")
    with pytest.raises(ValueError, match=r"lose GeoTIFF keys that have no EPSG code.*`lossy=True`"):
        write_points(tmp_path / "a.ply", cloud)
    write_points(tmp_path / "b.laz", cloud)
    assert read_points(tmp_path / "b.laz").extras == cloud.extras
    cloud.crs = WKT
    write_points(tmp_path / "a.npz", cloud)
    las.vlrs[:] = [record for record in las.vlrs if record.user_id != "LASF_Projection"]
    las.write(tmp_path / "a.las")
    local = WKT.replace('n",9]', 'n",9.5]').replace(',AUTHORITY["EPSG","32632"]', "").replace("UTM zone 32N", "site")
    (tmp_path / "a.prj").write_text(local)
    write_points(tmp_path / "b.las", read_points(tmp_path / "a.las"))
    assert read_points(tmp_path / "b.las").crs == local


def test_las_from_other_formats(laspy, tmp_path):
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


def patched(path, place, code, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(code, content, place, *values)
    return bytes(content)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(("version", "place", "code"), [("1.2", 107, "<I"), ("1.4", 247, "<Q")])
def test_a_header_that_counts_too_few(laspy, tmp_path, name, version, place, code):
    las = laspy.create(point_format=6 if version == "1.4" else 1, file_version=version)
    las.xyz = np.random.default_rng(0).uniform(0, 99, (50_020, 3))
    las.write(tmp_path / name)
    assert len(read_points(tmp_path / name)) == 50_020
    for count in (0, 1, 49_999, 50_000, 50_019):
        with pytest.raises(ValueError, match=f"counts {count} points, but it holds more"):
            read(tmp_path / f"b{name}", patched(tmp_path / name, place, code, count))


def test_a_laz_of_very_regular_points_that_counts_too_few(laspy, tmp_path):
    las = laspy.create(point_format=0)
    las.xyz, las.return_number = np.arange(3000).reshape(-1, 3), np.ones(1000, "u1")
    las.write(tmp_path / "a.laz")
    with pytest.raises(ValueError, match="holds more"):
        read(tmp_path / "b.laz", patched(tmp_path / "a.laz", 107, "<I", 999))


def test_waveforms_are_not_dropped(tmp_path):
    las_file(tmp_path / "a.las", "1.3", 4)
    (tmp_path / "a.las").write_bytes(patched(tmp_path / "a.las", 6, "<H", 2))
    cloud = read(
        tmp_path / "a.las", patched(tmp_path / "a.las", 227, "<Q", (tmp_path / "a.las").stat().st_size) + b"w" * 99
    )
    with pytest.raises(ValueError, match=r"lose the waveforms.*`lossy=True`"):
        write_points(tmp_path / "a.las", cloud)
    write_points(tmp_path / "a.las", cloud, lossy=True)
    assert np.allclose(read_points(tmp_path / "a.las").xyz, UTM, 0, 1e-9)


def test_zeros_after_the_points_are_padding(tmp_path):
    las_file(tmp_path / "a.las")
    assert len(read(tmp_path / "b.las", (tmp_path / "a.las").read_bytes() + bytes(512))) == 3


@pytest.mark.parametrize(
    ("moved", "error"),
    [
        (lambda xyz: (xyz - [513748, 5403125, 0]) / [73_000, 111_000, 1] + [9.187, 48.78, 0], 1e-11),
        (lambda xyz: xyz + 0.0005, 1e-9),
        (lambda xyz: xyz / 0.3048, 1e-7),
        (lambda xyz: xyz * 1000, 1e-6),
    ],
)
@pytest.mark.filterwarnings("ignore:.*degrees")
def test_moved_points_get_a_scale_that_fits(tmp_path, moved, error):
    las_file(tmp_path / "a.las")
    cloud = read_points(tmp_path / "a.las")
    cloud.xyz, cloud.crs = moved(cloud.xyz), None
    write_points(tmp_path / "b.las", cloud)
    assert (np.abs(read_points(tmp_path / "b.las").xyz - cloud.xyz) < [error, error, 1e-6]).all()


@pytest.mark.parametrize(("corner", "size", "digits"), [([513748, 5403125, 280], 50, 3), ([9.18, 48.78, 280], 1e-3, 9)])
def test_a_stray_point_does_not_round_the_rest(tmp_path, corner, size, digits):
    xyz = np.r_[(corner + np.random.default_rng(0).random((99, 3)) * size).round(digits), np.zeros((1, 3))]
    with pytest.raises(ValueError, match=r"far beyond most points.*`lossy=True`"):
        write_points(tmp_path / "a.las", PointCloud(xyz))
    write_points(tmp_path / "a.las", PointCloud(xyz), lossy=True)
    write_points(tmp_path / "a.las", PointCloud(xyz.round(2)))
    assert np.abs(read_points(tmp_path / "a.las").xyz - xyz.round(2)).max() < 1e-8


@pytest.mark.parametrize("name", ["b.las", "b.laz"])
@pytest.mark.parametrize("records", [1, 2])
def test_extra_bytes_keep_their_descriptions_and_get_no_false_range(laspy, tmp_path, name, records):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.add_extra_dim(laspy.ExtraBytesParams("gain", "i2", "in dB", [5], [0.1], no_data=[-9999]))
    header.add_extra_dim(laspy.ExtraBytesParams("width", "u1"))
    points = laspy.PackedPointRecord.zeros(3, header.point_format)
    points.array["gain"], points.array["width"] = [7, -9999, -3], [5, 1, 9]
    described = header.vlrs.pop().record_data_bytes().replace(b"in dB", b"in \xb5s")
    header.vlrs.extend(
        laspy.VLR("LASF_Spec", 4, "", part.tobytes()) for part in np.split(np.frombuffer(described, "u1"), records)
    )
    with laspy.open(tmp_path / "a.las", "w", header=header) as writer:
        writer.write_points(points)
    cloud = read_points(tmp_path / "a.las")
    assert cloud.attributes["width"].tolist() == [5, 1, 9] and cloud.extras == ["the no_data value of 'gain'"]
    write_points(tmp_path / name, cloud.with_attributes({"score": [0.5, np.nan, -2]}))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"in \xb5s", b"in us"))
    copy = laspy.read(tmp_path / name)
    gain, width, score = copy.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert gain.no_data == -9999 and gain.description == b"in us" and list(copy.points.array["gain"]) == [7, -9999, -3]
    assert all(each.min is None and each.max is None for each in (gain, width, score))
    write_points(tmp_path / name, cloud.with_attributes({"width": [0.5, 300, -1]}))
    assert read_points(tmp_path / name).attributes["width"].tolist() == [0.5, 300, -1]
    with pytest.raises(ValueError, match="holds 'gain' as"):
        write_points(tmp_path / name, cloud.with_attributes({"gain": [1e9, 0, 0]}))


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({3072: 25832, 4096: 5783}, "EPSG:25832+5783"),
        ({3072: 26918, 3076: 9001, 4096: 5703, 4099: 9003}, "EPSG:26918+6360"),
        ({3072: 32118, 3076: 9003}, "EPSG:2263"),
        ({3072: 25832, 4096: 32767}, "EPSG:25832"),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}, None),
    ],
)
def test_geotiff_keys(laspy, tmp_path, keys, want):
    las, pyproj = laspy.create(point_format=0, file_version="1.2"), library("pyproj")
    table = [[1, 1, 0, len(keys)], *([key, 0, 1, value] for key, value in keys.items())]
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", np.array(table, "<u2").tobytes()))
    las.xyz = UTM
    las.write(tmp_path / "a.las")
    cloud = read_points(tmp_path / "a.las")
    assert bool(cloud.extras) == (32767 in keys.values())
    write_points(tmp_path / "a.npz", cloud, lossy=bool(cloud.extras))
    found = read_points(tmp_path / "a.npz").crs
    assert pyproj.CRS(found).equals(want) if want else found is None


def test_a_compound_system_goes_into_an_old_file(tmp_path):
    las_file(tmp_path / "a.las")
    cloud = read_points(tmp_path / "a.las")
    cloud.crs = "EPSG:25832+5783"
    write_points(tmp_path / "b.las", cloud)
    assert library("pyproj").CRS(read_points(tmp_path / "b.las").crs).equals(cloud.crs)


@pytest.mark.parametrize("name", ["b.las", "b.laz"])
def test_version_1_0_and_text_in_latin_1(laspy, tmp_path, name):
    las_file(tmp_path / "a.las", "1.2", 1)
    write_points(
        tmp_path / name, read(tmp_path / "a.las", patched(tmp_path / "a.las", 25, "B", 0)).with_labels([2, 5, 6])
    )
    assert list(laspy.read(tmp_path / name).classification) == [2, 5, 6]
    las = las_file(tmp_path / "a.las", "1.4", 6)
    las.header.system_identifier = las.header.generating_software = "Societe"
    las.vlrs.get("WktCoordinateSystemVlr")[0].string = WKT.replace("WGS 84 /", "Societe /")
    for records in (las.vlrs, las.evlrs):
        records.append(laspy.VLR("surveyor", 9, "Societe", b"kept"))
    las.write(tmp_path / "a.las")
    cloud = read(tmp_path / "a.las", (tmp_path / "a.las").read_bytes().replace(b"Societe", b"Soci\xe9t\xe9"))
    write_points(tmp_path / name, cloud.with_labels([2, 5, 6]))
    assert "Société" in cloud.crs and (tmp_path / name).read_bytes().count(b"Soci\xe9t\xe9") == 5
