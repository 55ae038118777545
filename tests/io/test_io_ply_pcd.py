"""PLY and PCD."""

import re
import struct
import sys
import tracemalloc

import numpy as np
import pytest

from clouds import UTM, WKT, library, read
from spconv_gs.io import PointCloud, extras, read_points, write_points

PLY_TYPES = dict(char="i1", uchar="u1", short="i2", ushort="u2", int="i4", uint="u4", float="f4", double="f8")
ENCODINGS = ["ascii", "binary", "binary_compressed"]


@pytest.fixture(autouse=True)
def libraries():
    library("bs4"), library("lzf")


def as_text(rows):
    return "".join(" ".join(str(v) for cell in row for v in np.ravel(cell)) + "\n" for row in rows).encode()


def ply(rows, encoding="binary_little_endian", count=None, faces=False):
    names = {code: name for name, code in PLY_TYPES.items()}
    lines = ["ply", f"format {encoding} 1.0", "comment by hand", f"element vertex {count or len(rows)}"]
    lines += [f"property {names[rows.dtype[name].str[1:]]} {name}" for name in rows.dtype.names]
    lines += ["element face 1", "property list uchar uchar vertex_indices"] * faces
    order = ">" if "big" in encoding else "<"
    body = rows.astype(rows.dtype.newbyteorder(order)).tobytes() + b"\3\0\1\2" * faces
    body = as_text(rows) + b"3 0 1 2\n" * faces if encoding == "ascii" else body
    return "\n".join([*lines, "end_header\n"]).encode() + body


def pcd(rows, encoding="binary", count=None):
    types = [rows.dtype[name] for name in rows.dtype.names]
    lines = ["# .PCD v0.7", "VERSION 0.7", "FIELDS " + " ".join(name.rstrip("~") for name in rows.dtype.names)]
    lines += ["SIZE " + " ".join(str(each.base.itemsize) for each in types)]
    lines += ["TYPE " + " ".join(each.base.kind.upper() for each in types)]
    lines += ["COUNT " + " ".join(str(int(np.prod(each.shape))) for each in types), f"WIDTH {count or len(rows)}"]
    lines += ["HEIGHT 1", "VIEWPOINT 1 2 3 1 0 0 0", f"POINTS {count or len(rows)}", f"DATA {encoding}\n"]
    body = as_text(rows) if encoding == "ascii" else rows.tobytes()
    if encoding == "binary_compressed":
        # LZF with nothing but literal runs.
        plain = b"".join(rows[name].tobytes() for name in rows.dtype.names)
        body = b"".join(bytes([0, byte]) for byte in plain)
        body = struct.pack("<II", len(body), len(plain)) + body
    return "\n".join(lines).encode() + body


def table(axes="xyz", types=("f8",) * 3, **fields):
    fields = {axis: UTM[:, index].astype(types[index]) for index, axis in enumerate(axes)} | fields
    rows = np.zeros(3, [(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
    for name, values in fields.items():
        rows[name] = values
    return rows


def extremes(code):
    limits = np.finfo(code) if code[0] == "f" else np.iinfo(code)
    return np.array([limits.min, 10, limits.max], code)


def assert_fields(cloud, rows):
    assert np.array_equal(cloud.xyz, np.stack([rows[name] for name in rows.dtype.names[:3]], 1))
    assert list(cloud.attributes) == list(rows.dtype.names[3:])
    for name, values in cloud.attributes.items():
        assert values.dtype == rows[name].dtype and np.array_equal(values, rows[name]), name


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("faces", [False, True])
def test_ply_keeps_every_type_and_name(tmp_path, encoding, faces):
    names = ["scalar_Label", "red", "nx", "scale_x", "rot_9", "colors", "f_rest_0", "positions"]
    rows = table("XYZ", **{name: extremes(code) for name, code in zip(names, PLY_TYPES.values(), strict=True)})
    cloud = read(tmp_path / "a.ply", ply(rows, encoding, faces=faces))
    assert_fields(cloud, rows)
    assert cloud.labels.tolist() == [-128, 10, 127]
    write_points(tmp_path / "b.ply", cloud)
    assert_fields(read_points(tmp_path / "b.ply"), rows)
    assert b"comment by hand\n" in (tmp_path / "b.ply").read_bytes()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_pcd_keeps_every_type_and_name(tmp_path, encoding):
    fields = {f"of_{code}": extremes(code) for code in [*PLY_TYPES.values(), "i8", "u8"]}
    rows = table("XYZ", **fields, normal_x=extremes("f4"), histogram=np.arange(12, dtype="f4").reshape(3, 4))
    cloud = read(tmp_path / "a.pcd", pcd(rows, encoding))
    assert_fields(cloud, rows)
    write_points(tmp_path / "b.pcd", cloud)
    assert_fields(read_points(tmp_path / "b.pcd"), rows)
    assert b"VIEWPOINT 1 2 3 1 0 0 0\n" in (tmp_path / "b.pcd").read_bytes()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "code"), [("rgb", "f4"), ("rgb", "u4"), ("rgba", "u4")])
def test_packed_colours_and_padding(tmp_path, encoding, name, code):
    packed, padding = np.array([0x00010203, 0x00FF8000, 0x40000007], "u4").view(code), np.zeros((3, 4), "u1")
    cloud = read(tmp_path / "a.pcd", pcd(table(**{"_": padding, name: packed, "_~": padding}), encoding))
    want = {"red": [1, 255, 0], "green": [2, 128, 0], "blue": [3, 0, 7]} | {"alpha": [0, 0, 64]}
    want = dict(list(want.items())[: len(name)])
    assert {key: values.tolist() for key, values in cloud.attributes.items()} == want


def test_axes_of_different_types(tmp_path):
    rows = table(types=("f8", "f8", "f4"))
    assert_fields(read(tmp_path / "a.ply", ply(rows)), rows)
    for encoding in ENCODINGS[1:]:
        assert_fields(read(tmp_path / "a.pcd", pcd(rows, encoding)), rows)


def test_text_keeps_its_digits_whatever_its_type_or_line_ends(tmp_path):
    for name, content in [
        ("a.ply", ply(table(), "ascii").replace(b"double", b"float")),
        ("a.pcd", pcd(table(), "ascii").replace(b"8 8 8", b"4 4 4")),
    ]:
        for saved in (content, content.rstrip(), b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n")):
            assert np.array_equal(read(tmp_path / name, saved).xyz, UTM)


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
def test_open3d_itself_reads_what_is_written(tmp_path, suffix):
    colours = np.arange(9, dtype="u1").reshape(3, 3)
    fields = dict(zip(("red", "green", "blue"), colours.T, strict=True)) | {"label": [2, 5, 6]}
    write_points(tmp_path / f"a{suffix}", PointCloud(UTM, fields, WKT * 4))
    found = library("open3d").t.io.read_point_cloud(str(tmp_path / f"a{suffix}")).point
    assert np.array_equal(found.positions.numpy(), UTM) and np.array_equal(found.colors.numpy(), colours)
    assert found.label.numpy()[:, 0].tolist() == [2, 5, 6]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ply", ply(table("xy")), r"has no z among its fields \['x', 'y'\]"),
        ("a.pcd", pcd(table("xy")), "has no z"),
        *[
            ("a.ply", ply(table(), each, 4 * 10**9), "promises 4000000000 .* holds 3")
            for each in ("ascii", "binary_big_endian")
        ],
        *[("a.pcd", pcd(table(), each, 4 * 10**9), "promises 4000000000 .* holds 3") for each in ENCODINGS],
        *[("a.pcd", pcd(table(), each, 2), "2 points, but it holds 3") for each in ENCODINGS],
        ("a.ply", ply(table(), count=2), "promises 2 points, but it holds 3"),
        ("a.ply", ply(table(), "ascii", 4, faces=True), "4 were found at row 4"),
        ("a.pcd", pcd(table(), "ascii").replace(b"290.5", b"290,5"), "damaged.*'290,5'"),
        ("a.pcd", pcd(table(), "ascii")[:-7], "cut short.*2 were found at row 3"),
        ("a.pcd", pcd(table(), "binary_compressed")[:-7], "ends inside its compressed points"),
        ("a.pcd", pcd(table()).replace(b"SIZE 8 8 8", b"SIZE 8 8"), "header is damaged"),
        ("a.ply", ply(table(), faces=True)[:-2], "lacks rows of 'face'"),
        ("a.ply", ply(table(), "ascii", faces=True)[:-3], "lacks rows of 'face'"),
        ("a.ply", ply(table(), faces=True).replace(b"face 1", b"face 1000000000000"), "lacks rows"),
        ("a.ply", ply(table(), count=2, faces=True), "cut short|holds more"),
        ("a.ply", ply(np.tile(table(), 2), "ascii")[:-4], "last value, '-3', has fewer digits"),
        ("a.pcd", pcd(np.tile(table(), 2), "ascii")[:-4], "last value, '-3', has fewer digits"),
        ("a.pcd", pcd(table(), "binary_compressed")[:-2] + b"\xff\xff", "compressed"),
        ("a.ply", b"<html>Not found</html>", "no PLY file"),
        ("a.pcd", b"<html>Not found</html>", "header has no end"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, content)


def mesh(encoding, faces):
    """Faces with a flag, a list on each vertex, and an element before the vertices."""
    header = f"""ply\nformat {encoding} 1.0\nelement camera 1\nproperty float focal\nelement vertex 3
property double x\nproperty double y\nproperty double z\nproperty uchar label\nproperty list uchar short views
element face {len(faces)}\nproperty list uchar int vertex_indices\nproperty uchar flag\nend_header\n"""
    rows = [("f", [35.5]), *((f"dddBB{n}h", [*UTM[n], 7, n, *range(-n, 0)]) for n in range(3))]
    rows += [(f"B{len(face)}iB", [len(face), *face, 9]) for face in faces]
    if encoding == "ascii":
        return header.encode() + as_text(values for _, values in rows)
    return header.encode() + b"".join(struct.pack("<>"["big" in encoding] + code, *values) for code, values in rows)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("faces", [[[0, 1, 2], [2, 1, 0]], [[0, 1, 2], [0, 1, 2, 0], []], [[0, 1, 2, 0], [0, 1, 2]]])
def test_a_mesh_is_kept_whole_or_not_written(tmp_path, encoding, faces):
    cloud = read(tmp_path / "a.ply", mesh(encoding, faces))
    assert np.array_equal(cloud.xyz, UTM) and cloud.labels.tolist() == [7] * 3
    write_points(tmp_path / "a.ply", cloud.with_labels([8] * 3))
    header, body = (tmp_path / "a.ply").read_bytes().split(b"end_header\n")
    want_header, want = mesh("binary_little_endian", faces).split(b"end_header\n")
    assert sorted(header.splitlines()) == sorted(want_header.splitlines())
    assert body.replace(struct.pack("<f", 35.5), b"") == re.sub(rb"\x07(?=[\0-\2])", b"\x08", want[4:])
    with pytest.raises(ValueError, match=r"lose the list 'views' and the element 'camera' and the element 'face'"):
        write_points(tmp_path / "b.pcd", cloud)
    write_points(tmp_path / "b.pcd", cloud, lossy=True)
    assert np.array_equal(read_points(tmp_path / "b.pcd").xyz, UTM)


def test_faces_whose_corners_keep_changing_take_memory_in_proportion(tmp_path):
    content = mesh("binary_little_endian", [[0, 1, 2], [0, 1, 2, 0]] * 5000)
    tracemalloc.start()
    cloud = read(tmp_path / "a.ply", content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    write_points(tmp_path / "b.ply", cloud)
    assert peak < 12 * len(content) and (tmp_path / "b.ply").read_bytes()[-160_000:] == content[-160_000:]


def test_a_text_mesh_cut_inside_its_last_number(tmp_path):
    content = mesh("ascii", [[0, 1, 2]] * 40).replace(b" 9\n", b" 255\n")
    assert len(read(tmp_path / "a.ply", content[:-1])) == 3
    with pytest.raises(ValueError, match="cut short: its last value, '25'"):
        read(tmp_path / "a.ply", content[:-2])


def test_a_viewpoint_is_not_dropped(tmp_path):
    with pytest.raises(ValueError, match=r"lose the viewpoint.*`lossy=True`"):
        write_points(tmp_path / "a.ply", read(tmp_path / "a.pcd", pcd(table())))
    assert not read(tmp_path / "a.pcd", pcd(table()).replace(b"1 2 3 1", b"0 0 0.0 1")).extras


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize("before", [b"element vertex", b"end_header"])
def test_an_element_without_properties_takes_no_time(tmp_path, encoding, before):
    content = ply(table(), encoding).replace(before, b"element other 1000000000000\n" + before)
    assert np.array_equal(read(tmp_path / "a.ply", content).xyz, UTM)


def test_a_library_that_is_missing_or_unable_to_load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    with pytest.raises(ImportError, match=r"Compressed PCD needs lzf, which is not installed.*install python-neo-lzf"):
        read(tmp_path / "a.pcd", pcd(table(), "binary_compressed"))
    (tmp_path / "open3d.py").write_text("raise ImportError('libusb-1.0.so.0: cannot open shared object file')")
    monkeypatch.delitem(sys.modules, "open3d", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"apt install libusb-1\.0-0"):
        extras.load("open3d", "Viewing")
