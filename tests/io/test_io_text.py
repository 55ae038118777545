"""Delimited text, however it was saved."""

import csv
import itertools
import tracemalloc

import numpy as np
import pytest

from clouds import UTM, library, read
from spconv_gs.io import PointCloud, read_points, write_points

ROWS = [[*map(str, point), str(label)] for point, label in zip(UTM.tolist(), (2, 5, 6), strict=True)]
HEADERS = [["x", "y", "z", "label"], ['"X"', '"Y"', '"Z"', '"Class"'], ["//X", "Y", "Z", "scalar_Label"]]
HEADERS += [["# Easting (m)", "Northing (m)", "Elevation [m]", "CLASSIFICATION"]]


@pytest.fixture(autouse=True)
def libraries():
    library("bs4"), library("pandas")


def lines(rows, delimiter=",", decimal="."):
    return "".join(delimiter.join(cell.replace(".", decimal) for cell in row) + "\n" for row in rows)


def assert_right(cloud):
    assert np.array_equal(cloud.xyz, UTM) and cloud.labels.tolist() == [2, 5, 6]


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "; ", "\t", " ", "   ", "|"])
def test_every_spelling_reads_the_same(tmp_path, delimiter):
    titles = ["", "Survey of the north field\n\n", "3\n", "Export, 2024-05-01\n# scanner 2 of 3\n", "Höhe 1 2 3 4 m\n"]
    savers = [
        lambda content: content.encode(),
        lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda content: content.replace("\n", "\r").rstrip().encode("cp1252"),
        lambda content: content.replace("\n", "\n\n").encode("utf-16"),
        lambda content: content.replace("\n", delimiter + "\n").encode(),
    ]
    forms = itertools.product(".," if "," not in delimiter else ".", HEADERS, titles)
    for (decimal, header, title), save in zip(forms, itertools.cycle(savers[::-1] + savers[:2])):
        assert_right(
            read(tmp_path / "a.txt", save(title + lines([header], delimiter) + lines(ROWS, delimiter, decimal)))
        )
        headless = read(tmp_path / "a.txt", save(title + lines(ROWS, delimiter, decimal)))
        assert np.array_equal(headless.xyz, UTM) and list(headless.attributes) == ["column_4"]


@pytest.mark.parametrize(
    "content",
    [
        "//X,Y,Z,Label\n3\n" + lines(ROWS, " "),
        "x,y,z,label\nm,m,m,-\n" + lines(ROWS) + ",,,\n",
        "x,y,z,label\n" + lines([[f'"{cell}"' for cell in row] for row in ROWS], ",", ","),
        ",label,z,y,x\n" + lines([[str(index), *row[::-1]] for index, row in enumerate(ROWS)]),
        "name,x,y,z,label\n" + lines([['"tree, tall"', *row] for row in ROWS]),
        "x,y,z,label\n" + lines(ROWS[:1]) + "# second part\nx,y,z,label\n" + lines(ROWS[1:]),
        "x;y;z;label\n513.748,12;5.403.125,07;289,92;2\n513 749,55;5 403 126,91;290,5;5\n" + lines(ROWS[2:], ";", ","),
        "x\t\ty\tz\tlabel\n" + lines(ROWS[:1], "\t\t") + "\t" + lines(ROWS[1:], "\t"),
        "Höhe 1 2 3 4 m\nx, y, z, label\n" + lines(ROWS, ", "),
        lines([[*row, '"a note"'] for row in [HEADERS[0], *ROWS]], "\N{NO-BREAK SPACE}"),
        "x y z label\n513\N{NO-BREAK SPACE}748.12 5403125.07 289.92 2\n" + lines(ROWS[1:], " "),
        "x y z label\n5.1374812e5 +5403125.07 289.92 2.0\n" + lines(ROWS[1:], " \t"),
    ],
)
def test_other_habits(tmp_path, content):
    assert_right(read(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    ("above", "delimiter"),
    [("North field survey", " "), ("Survey, north field, 2024", ","), ("2024 05 01\nx y z", " ")],
)
def test_lines_that_are_as_wide_as_a_point_and_are_none(tmp_path, above, delimiter):
    content = above + "\n" + lines([row[:3] for row in ROWS], delimiter)
    assert np.array_equal(read(tmp_path / "a.txt", content).xyz, UTM)


def test_a_header_alone_is_an_empty_cloud(tmp_path, recwarn):
    cloud = read(tmp_path / "a.csv", "x, y, z, a, b\n\n")
    assert len(cloud) == 0 and list(cloud.attributes) == ["a", "b"] and not recwarn


def test_blanks_and_words_are_kept(tmp_path):
    cloud = read(tmp_path / "a.csv", 'x,y,z,label,note\n1,2,,3,"a, b"\n4,5,6,,\n7,8,9,NA,007\n')
    assert np.isnan(cloud.xyz[0, 2]) and cloud.labels.tolist() == [3, -1, -1]
    write_points(tmp_path / "b.csv", cloud)
    assert read_points(tmp_path / "b.csv").attributes["note"].tolist() == ["a, b", "", "007"]


def test_pts_has_a_count_for_each_scan_and_known_columns(tmp_path):
    content = "2\n1 2 3 -900 10 20 30\n4 5 6 7 11 21 31\n1\n7 8 9 0 12 22 32\n"
    cloud = read(tmp_path / "a.pts", content)
    assert cloud.attributes["intensity"].tolist() == [-900, 7, 0] and cloud.attributes["blue"].tolist() == [30, 31, 32]
    write_points(tmp_path / "b.pts", cloud)
    assert (tmp_path / "b.pts").read_text().startswith("3\n1.0 2.0 3.0 -900 10 20 30\n")


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (" ", "."), (";", ",")])
def test_long_files_read_alike_past_their_head(tmp_path, delimiter, decimal):
    xyz = np.random.default_rng(0).normal(0, 1e5, (1000, 3))
    rows = lines([map(str, point) for point in xyz.tolist()], delimiter, decimal).splitlines(keepends=True)
    rows.insert(777, "\n# a remark\n")
    assert np.array_equal(read(tmp_path / "a.xyz", "".join(rows)).xyz, xyz)
    rows[900] = delimiter.join(["1", "2", "x3\n"])
    with pytest.raises(ValueError, match="line 902 has 'x3' for 'z', which is not a number"):
        read(tmp_path / "a.xyz", "".join(rows))


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        ("1,5,2,5,3,5\n4,25,5,0,6,1\n", "may be decimal commas.*`columns`", {"columns": "x,y,z,r,g,b"}, [1, 5, 2]),
        ("scale 0.01 0.01 0.01\nx y z\n1,250 2,500 3,125\n", "`decimal`", {"decimal": ","}, [1.25, 2.5, 3.125]),
        ("Maßstab 0,1 0,1 0,1\nx y z\n1.250 2.500 3.125\n", "`decimal`", {"decimal": "."}, [1.25, 2.5, 3.125]),
        ("1¦2¦3\n", "`delimiter`", {"delimiter": "¦"}, [1, 2, 3]),
        ("1,234;5.678;9\n", "both '1,234' and '5.678'.*`decimal`", {"decimal": "."}, [1234, 5.678, 9]),
        (
            "1 .5 .6 .7\n2 .1 .2 .3\n3 .1 .2 .3\n",
            "may number the points.*`columns`",
            {"columns": "n y x z"},
            [0.6, 0.5, 0.7],
        ),
        (",0,1,2\n0,.5,.6,.7\n1,.1,.2,.3\n2,.1,.2,.3\n", "may number", {"columns": "n x y z"}, [0.5, 0.6, 0.7]),
        ("17 .5 .6 .7\n4 .1 .2 .3\n", "may number", {"columns": "n x y z"}, [0.5, 0.6, 0.7]),
        ("17,.5,.6,7,2\n4,.1,.2,3,2\n", "may number", {"columns": "n x y z label"}, [0.5, 0.6, 7]),
        ("1.7e1 .5 .6 .7\n4.0 .1 .2 .3\n", "may number", {"columns": "n x y z"}, [0.5, 0.6, 0.7]),
        ("".join(f"{n} 5 6 7\n" for n in (3, 1, 5, 2, 4)), "may number", {"columns": "n x y z"}, [5, 6, 7]),
        ("9 5137 54031 28\n2 5138 54030 29\n", "may number", {"columns": "n x y z"}, [5137, 54031, 28]),
        ("#1,1,2,3\n#2,4,5,6\n", "not all numbers", {"columns": "n x y z"}, [1, 2, 3]),
        ("P1,1,2,3\nP2,4,5,6\n", "not all numbers.*`columns`", {"columns": ["name", "x", "y", "z"]}, [1, 2, 3]),
        ("N,E,H\n1,2,3\n", r"which of \['N', 'E', 'H'\].*`columns`", {"columns": "y,x,z"}, [2, 1, 3]),
        ("x y z\n1 2 3 4\n", "names 3 columns, but its points have 4.*`columns`", {"columns": "i x y z"}, [2, 3, 4]),
        ("1:2:3\n", "three numbers; line 1 is '1:2:3'.*`delimiter`", {"delimiter": ":"}, [1, 2, 3]),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(tmp_path, content, message, options, first):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.txt", content)
    assert read_points(tmp_path / "a.txt", **options).xyz[0].tolist() == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("x,y,z\n1,2,3\n4,5,6\n7,8", "line 4 is cut short: it has 2 value.*not 3"),
        ("1 2\n1 2 3\n4 5 6\n", "line 1 is cut short"),
        ("1 2 oops\n1 2 3\n4 5 6\n", "line 1 has 'oops' for 'z'"),
        ("x y z\n1 oops oops\n1 2 3\n4 5 6\n", "line 2 has 'oops' for 'y'"),
        ("x,y,z,i\n1,2,3,4\n#DIV/0!,5,6,7\n", "line 3 has '#DIV/0!' for 'x'"),
        ("x,y,z\n?,?,?\n1,2,3\n", r"line 2 has '\?' for 'x'"),
        ("x,y,z\n#VALUE!,#VALUE!,#VALUE!\n1,2,3\n", "line 2 has '#VALUE!' for 'x'"),
        ("1.25,2.25,135.25\n5.25,6.25,1", "cut short: its last value, '1'"),
        ("1.5,2,3,250\n" * 40 + "1.5,2,3,25", "cut short: its last value, '25'"),
        ("1.5,2,3,7\n" * 40 + "1.5,2,3,", "cut short: its last value, ''"),
        ("1.5 2 3 stray words\n1 2 3\n4 5 6\n", "line 1 is too long"),
        ("1 2 3\n4 5 6\n7 8 9 10\n", "line 3 is too long"),
        ("5\n1 2 3\n", "cut short: its count line promises 5 points, but it holds 1"),
        ("x,y,intensity\n1,2,3\n", "does not say which"),
        ("x,y\n1,2\n", "none of its first lines has three numbers"),
        ("x,y,z\n1,5,2,5,3,5\n", "save it again with semicolons"),
        ("1.5;2.5;3.5\n1.5;2.5;3.5\n1,5;2,5;3,5\n", r"line 3 has '1,5'.*`decimal`"),
        ("1;2;3\n" * 600 + "1,234;2;3\n", r"line 601 has '1,234'.*`decimal`"),
        ("ncols 3\nnrows 1\n5 6 7\n", "it is a raster"),
        ("x,y,z,a,a\n1,2,3,4,5\n", "several fields named 'a'"),
        ("\0\1\2\3" * 9, "not lines of text"),
    ],
    ids=lambda value: value[:30],
)
def test_damage_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.txt", content)


@pytest.mark.parametrize(
    "content",
    [
        "x,y,z,label\n" + lines(ROWS[:2]) + "# a remark\n" + lines(ROWS[2:]) + ",,,\n",
        "x;y;z;label\r" + lines(ROWS, ";", ",").replace("\n", "\r").rstrip(),
        "x,y,z,label\n" + lines([[f'"{cell}"' for cell in row] for row in ROWS], ",", ","),
        "x y z label\n2\n" + lines(ROWS[:2], " ") + "1\n" + lines(ROWS[2:], " "),
        "x,y,z,a,b,label,c\n" + lines([[*row[:3], "", "", row[3], ""] for row in ROWS]),
    ],
)
def test_files_of_numbers_are_not_read_cell_by_cell(tmp_path, monkeypatch, content):
    monkeypatch.delattr("spconv_gs.io.text._column")
    assert_right(read(tmp_path / "a.csv", content))


@pytest.mark.parametrize("late", ["0.5", "1e3", "", "-7"])
def test_a_column_that_starts_with_integers_may_go_on_otherwise(tmp_path, monkeypatch, late):
    monkeypatch.delattr("spconv_gs.io.text._column")
    cloud = read(tmp_path / "a.csv", "x,y,z,w\n" + "1,2,3,4\n" * 600 + f"1.5,2,3,{late}\n")
    assert cloud.xyz[-1, 0] == 1.5 and np.array_equal(cloud.attributes["w"][-2:], [4, float(late or "nan")], True)


@pytest.mark.parametrize("delimiter", ["\t", " ", ","])
@pytest.mark.parametrize("first", ["about 1.5_2.5_3.5", "1.5_2.5_3.5 m", "1.5_2.5_no_fix", "ca. 1_2_3"])
def test_a_first_point_with_a_stray_word_is_no_title(tmp_path, delimiter, first):
    with pytest.raises(ValueError, match="line 2"):
        read(tmp_path / "a.txt", (f"x_y_z\n{first}\n" + "4.5_5.5_6.5\n" * 3).replace("_", delimiter))


def test_words_stay_words_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("spconv_gs.io.text._CHUNK_ROWS", 2)
    cloud = read(tmp_path / "a.csv", "x,y,z,kept\n" + "1,2,3,TRUE\n" * 2 + "1,2,3,5\n")
    assert cloud.attributes["kept"].tolist() == ["TRUE", "TRUE", "5"]


def test_a_short_row_of_aligned_quotes_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="line 4 is cut short"):
        read(tmp_path / "a.txt", lines([['"1.5"'] * 12] * 3 + [['"1.5"'] * 11], " " * 20))


def test_what_is_written(tmp_path):
    cloud = PointCloud([[0.1, 2, 3]], {"my label": [7], "weight": np.array([0.1], np.float32)})
    for name, want in [
        ("a.csv", "x,y,z,my label,weight\n0.1,2.0,3.0,7,0.1\n"),
        ("a.xyz", '//x y z "my label" weight\n0.1 2.0 3.0 7 0.1\n'),
    ]:
        write_points(tmp_path / name, cloud)
        assert (tmp_path / name).read_text() == want and read_points(tmp_path / name).attributes["my label"] == [7]


@pytest.mark.parametrize(
    ("content", "kept", "skipped"),
    [
        ("x,y,z\n1,2,3\n,,\n4,5,6\n", [1, np.nan, 4], [1, 4]),
        ("x;y;z;label\n;;;\n1;2;3;4\n", [np.nan, 1], [1]),
        ("x\ty\tz\n1\t2\t3\n\t\t\n4\t5\t6\n", [1, np.nan, 4], [1, 4]),
        ("x,y,z\n-,-,-\n1,2,3\n", [np.nan, 1], [1]),
        ("0 1 2\n1.5 2.5 3.5\n", [0, 1.5], [1.5]),
        ("0,1,2,3\n1.5,2.5,3.5,7\n", [0, 1.5], [1.5]),
        ("2024 05 01\n1.5 2.5 3.5\n", [2024, 1.5], [1.5]),
        ("Survey\n1;5;2024\n91,5;2,5;3,5\n", [1, 91.5], [91.5]),
        ("2024 05 01\n1 2 3\n", [2024, 1], [1]),
        ("3 1 0\n" + lines([row[:3] for row in ROWS], " "), [3, *UTM[:, 0]], UTM[:, 0]),
        ("id,x,y,z\n007,1,2,3\n008,4,5,6\nTotal,5,7,9\n", [1, 4, 5], [1, 4]),
        ("id,x,y,z\n#1,1,2,3\nP2,4,5,6\n", [1, 4], [4]),
        ("id,x,y,z\n" + "7,1,2,3\n" * 600 + "#8,4,5,6\n", [1] * 600 + [4], [1] * 600),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_row_that_may_be_a_point_never_vanishes(tmp_path, content, kept, skipped):
    with pytest.raises(ValueError, match=r"line \d+.*is ambiguous.*`ambiguous_rows`"):
        read(tmp_path / "a.csv", content)
    for choice, want in [("keep", kept), ("skip", skipped)]:
        assert np.array_equal(read_points(tmp_path / "a.csv", ambiguous_rows=choice).xyz[:, 0], want, equal_nan=True)


@pytest.mark.parametrize(
    ("content", "want"),
    [
        ("x,y,z\nNA,NA,NA\n1,2,3\n", [np.nan, 1]),
        ("NA,NA,NA,NA\nnull,null,null,2\n1.5,2,3,4\n5.5,6,7,8\n", [np.nan, np.nan, 1.5, 5.5]),
        ("id,x,y,z\nP1,#N/A,#N/A,#N/A\nP2,1,2,3\n", [np.nan, 1]),
        ("Höhe 1 2 3 4 m\n112.693, 138.763, 434.092, 7\n", [112.693]),
        ("1.5 2.5 3.5\n# x y z\n4.5 5.5 6.5\n", [1.5, 4.5]),
        ("2024 05 01\n1.5,2.5,3.5\n", [1.5]),
        ("2024 05 01 north\n1.5 2.5 3.5\n", [1.5]),
        ("0 0 0\n" + lines([row[:3] for row in ROWS], " "), [0, *UTM[:, 0]]),
        ("513748 5403125 290\n" + lines([row[:3] for row in ROWS], " "), [513748, *UTM[:, 0]]),
        ("id,x,y,z\nTotal station,1,2,3\nsummit,4,5,6\n", [1, 4]),
        ("Title,,\n,,\n1.5,2,3\n", [1.5]),
        ("2024 05 01\n,,\n# x y z\n1.5 2 3\n", [1.5]),
        ("id,x,y,z\n# 1,1,2,3\n# 2,4,5,6\n", [1, 4]),
        ("1.50,2.50,3.50\n" * 4 + "4.50,5.50,nan", [1.5] * 4 + [4.5]),
        ("361,49 355,88 326,10\n404,45 439,25 421,02\n", [361.49, 404.45]),
        ("x,y,z\n0,1,2\n1.5,2.5,3.5\n", [0, 1.5]),
        ("id,x,y,z\n#1,1,2,3\n# a remark\n#2,4,5,6\n", [1, 4]),
        ('id,x,y,z\n"#1",1,2,3\nP2,4,5,6\n', [1, 4]),
        ("Survey,,\n,,\nx,y,z\n1,2,3\n#4,5,6\n,,\n", [1]),
        ('x,y,z,size\n1,2,3,"5 inch\n4,5,6,big\n# a,"remark\n7,8,9,small"\n', [1, 4, 7]),
    ],
)
def test_rows_that_need_no_option(tmp_path, content, want):
    assert np.array_equal(read(tmp_path / "a.csv", content).xyz[:, 0], want, equal_nan=True)


@pytest.mark.parametrize("before", [0, 600])
@pytest.mark.parametrize("last", ["007", "-05", 1234567890123456789, -(2**53) - 1, 2**64 - 1, "1" * 30])
def test_ids_are_exact_wherever_they_stand(tmp_path, before, last):
    cloud = read(tmp_path / "a.csv", "x,y,z,label,id\n" + "1,2,3,02,5\n" * before + f"01,2,3,06, {last}\n")
    write_points(tmp_path / "b.csv", cloud)
    for each in (cloud, read_points(tmp_path / "b.csv")):
        assert each.attributes["id"].tolist() == [type(last)(5)] * before + [last] and each.labels[-1] == 6


@pytest.mark.parametrize("row", ["1.00 2.00 135.25\n", "1,5;2,5;135,25\n", '"1","2","135.25"\n', "1 2 -1.35e+02\n"])
def test_a_cut_inside_the_last_number_is_refused(tmp_path, row):
    assert len(read(tmp_path / "a.txt", (row * 5)[:-1])) == 5
    for lost in range(2, 8):
        with pytest.raises(ValueError, match="cut short"):
            read(tmp_path / "a.txt", (row * 5)[:-lost])


def test_numbers_of_any_length_need_no_final_line_break(tmp_path):
    content = lines(map(str, row) for row in np.random.default_rng(0).uniform(100, 200, (40, 3)).tolist())
    assert read(tmp_path / "a.csv", content[:-1]).xyz.shape == (40, 3)
    assert len(read(tmp_path / "a.csv", "1.5,2.5,3.5\n" * 3 + "7,8,9")) == 4
    with pytest.raises(ValueError, match="cut short"):
        read(tmp_path / "a.csv", content[:-9])


def test_quoted_line_breaks(tmp_path):
    cloud = read(tmp_path / "a.csv", '"my\r\nnote",x,y,z\r\n"a\r\n\r\n# b",1,2,3\r\n"c\n7,8,9,0",4,5,6\r\n')
    write_points(tmp_path / "b.csv", cloud)
    for each in (cloud, read_points(tmp_path / "b.csv")):
        assert each.xyz[:, 0].tolist() == [1, 4] and each.attributes["my note"].tolist() == ["a\n\n# b", "c\n7,8,9,0"]


def test_one_long_cell_takes_only_its_own_room(tmp_path):
    content = "x,y,z,note\n1,2,3," + "a" * 500 + "\n" + "1.25,2.25,3.25,ok\n" * 20_000
    tracemalloc.start()
    cloud = read(tmp_path / "a.csv", content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    write_points(tmp_path / "a.npz", PointCloud(cloud.xyz[:2], {"note": cloud.attributes["note"][:2]}))
    assert peak < 30 * len(content) and read_points(tmp_path / "a.npz").attributes["note"].tolist() == ["a" * 500, "ok"]


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".npy", ".ply", ".pcd"])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_names_in_any_encoding_are_written_again(tmp_path, suffix):
    for name, encoding, given in [("Höhe_€", "cp1252", None), ("高さ", "utf-16", None), ("Угол", "cp1251", "cp1251")]:
        cloud = read(tmp_path / "a.csv", f"x,y,z,{name}\n1,2,3,4\n".encode(encoding), encoding=given)
        write_points(tmp_path / f"b{suffix}", cloud)
        assert list(read_points(tmp_path / f"b{suffix}").attributes) == [name]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xyz"])
def test_text_never_becomes_a_formula(tmp_path, suffix):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "'=1", "'tis", "-5"]
    write_points(tmp_path / f"a{suffix}", PointCloud(-np.ones((7, 3)), {"=1+1": cells}))
    rows = csv.reader(
        (tmp_path / f"a{suffix}").read_text().splitlines(), delimiter={".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    )
    assert [row[3] for row in rows] == ["'=1+1", *("'" + cell for cell in cells[:5]), *cells[5:]]
    assert {k: v.tolist() for k, v in read_points(tmp_path / f"a{suffix}").attributes.items()} == {"=1+1": cells}
