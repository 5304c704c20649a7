"""Scans and labels as programs and people write them."""

import os
import subprocess

import numpy as np
import pytest

from rangeseg import UserError
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import file_scan, read_fields
from rangeseg.dataset.formats.labels import read_labels, type_that_fits
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.layouts.folder import refs_of
from rangeseg.dataset.layouts.pairing import scan_files
from rangeseg.dataset.reader import Reader
from tests.editors import needs
from tests.helpers import save_cloud
from tests.sensors import Spinner, points_of

SCAN = Spinner(columns=40).scan(0)
POINTS = points_of(SCAN)


def read(path, **keys):
    config = load_config(None, "nuscenes", {"dataset.sensor": keys})
    scan = Reader(config).scan(loose_scans([path])[0])
    return np.column_stack([scan.xyz, scan.intensity]).astype("f4")


@pytest.fixture
def labelled_pcd(tmp_path):
    return save_cloud(tmp_path / "source.pcd", np.column_stack([POINTS, SCAN.label]))


@pytest.mark.slow
@needs("pcl_pcd2ply")
@pytest.mark.parametrize(
    "line",
    [
        "pcl_convert_pcd_ascii_binary {source} a.pcd 0 9",
        "pcl_convert_pcd_ascii_binary {source} a.pcd 1",
        "pcl_convert_pcd_ascii_binary {source} a.pcd 2",
        "pcl_pcd2ply -format 0 {source} a.ply",
        "pcl_pcd2ply -format 1 {source} a.ply",
        "pcl_pcd2ply -format 1 -use_camera 0 {source} a.ply",
        "pcl_fpfh_estimation normals.pcd a.pcd -k 5",
        "pcl_pcd2ply -format 0 histograms.pcd a.ply",
        "pcl_pcd2ply -format 1 histograms.pcd a.ply",
    ],
)
def test_what_pcl_writes(labelled_pcd, tmp_path, line):
    """The last three have padding, or a field of 33 values."""
    earlier = []
    if "source" not in line:
        earlier.append("pcl_normal_estimation {source} normals.pcd -k 5")
        earlier.append("pcl_fpfh_estimation normals.pcd histograms.pcd -k 5")
    for command in (*earlier, line):
        words = command.format(source=labelled_pcd.name).split()
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    (path,) = tmp_path.glob("a.p??")
    np.testing.assert_allclose(read(path), POINTS, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(read_fields(path, Sensor())["label"], SCAN.label)


@pytest.mark.slow
@needs("CloudCompare")
@pytest.mark.parametrize(
    "options",
    [
        "PLY -PLY_EXPORT_FMT ASCII",
        "PLY -PLY_EXPORT_FMT BINARY_LE",
        "PLY -PLY_EXPORT_FMT BINARY_BE",
        "ASC -SEP SEMICOLON -ADD_HEADER -ADD_PTS_COUNT -EXT csv",
    ],
)
def test_what_cloudcompare_writes(tmp_path, options):
    source = save_cloud(tmp_path / "in.ply", np.column_stack([POINTS, SCAN.label]))
    content = source.read_bytes().replace(b"float intensity", b"float scalar_Intensity")
    source.write_bytes(content.replace(b"float label", b"float scalar_Classification"))
    line = f"CloudCompare -SILENT -NO_TIMESTAMP -C_EXPORT_FMT {options} -O in.ply -SAVE_CLOUDS"
    line += f" FILE out.{'ply' if options.startswith('PLY') else 'csv'}"
    headless = os.environ | {"QT_QPA_PLATFORM": "offscreen", "HOME": str(tmp_path)}
    subprocess.run(line.split(), cwd=tmp_path, env=headless, check=True, capture_output=True)
    (path,) = tmp_path.glob("out.*")
    np.testing.assert_allclose(read(path), POINTS, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(read_fields(path, Sensor())["classification"], SCAN.label)


@pytest.mark.parametrize(
    "fields",
    [
        "FIELDS x y z _ intensity\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT 1 1 1 0 1",
        "FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F",
    ],
)
@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_pcd_headers_that_pcl_accepts(tmp_path, fields, encoding):
    header = f"# .PCD\nVERSION .6\n{fields}\nWIDTH {len(POINTS)}\nHEIGHT 1\nDATA {encoding}\n"
    text = "".join("\t".join(f"{value:.9g}" for value in row) + " \r\n" for row in POINTS)
    body = POINTS.tobytes() if encoding == "binary" else text.encode()
    (tmp_path / "a.pcd").write_bytes(header.encode() + body)
    np.testing.assert_array_equal(read(tmp_path / "a.pcd"), POINTS)


def lines(separator, columns=(0, 1, 2, 3), mark=".", quote=""):
    cells = ([f"{quote}{row[i]:.9g}{quote}".replace(".", mark) for i in columns] for row in POINTS)
    return "".join(separator.join(row) + "\n" for row in cells)


TEXTS = {
    "plain": lines(" "),
    "header": "X,Y,Z,Intensity\n" + lines(","),
    "other order": "intensity, z, y, x\n" + lines(", ", (3, 2, 1, 0)),
    "german": "x;y;z;Intensity\n" + lines(";", mark=","),
    "decimal commas in quotes": '"x","y","z","intensity"\n' + lines(",", mark=",", quote='"'),
    "decimal commas and spaces": lines(" ", mark=","),
    "tabs and units": "x (m)\ty (m)\tz [m]\tintensity\n" + lines("\t"),
    "title and empty rows": "Drive 3, 2024-05-01\n,,,\nx,y,z,intensity\n\n" + lines(",") + ",,,\n",
    "count": f"{len(POINTS)}\n" + lines("   "),
    "last separator": lines(";").replace("\n", ";\n"),
    "index": ",x,y,z,intensity\n" + "".join(f"{i},{x}\n" for i, x in enumerate(lines(",").split())),
    "column of words": "x,y,z,intensity,note\n" + lines(",").replace("\n", ",road\n"),
    "comment": "# x y z intensity\n" + lines(" ") + "# the end\n",
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_as_people_save_it(tmp_path, form):
    for ending, encoding in (("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-16")):
        (tmp_path / "a.CSV").write_bytes(TEXTS[form].replace("\n", ending).encode(encoding))
        np.testing.assert_array_equal(read(tmp_path), POINTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(",") + "1,2\n", f"line {len(POINTS) + 1}: it has 2 values"),
        ("1 2 3 4\n1 2 three 4\n", "line 2: 'three' is not a number"),
        ("x,y,z,intensity\n" + "1,5,2,5,3,5,0,5\n", "decimal marks"),
        ("x,y,z,intensity\n#DIV/0!,2,3,4\n1,2,3,4\n", "line 2: '#DIV/0!'"),
        ("1 2 x 4\n1 2 3 4\n", "line 1: 'x'"),
        ("nothing here", "a line of numbers for each point"),
    ],
    ids=range(6),
)
def test_ambiguous_text_names_its_cause(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.txt")


def test_a_point_without_a_value_keeps_its_place(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,intensity\n#N/A,#N/A,,1\n1,2,3,4\n")
    np.testing.assert_array_equal(read(tmp_path / "a.csv"), [[np.nan] * 3 + [1], [1, 2, 3, 4]])


def test_labels_poses_and_notes_beside_scans_are_no_scans(tmp_path):
    np.savetxt(tmp_path / "a.txt", POINTS)
    np.savetxt(tmp_path / "b.txt", SCAN.label, "%d")
    POINTS.tofile(tmp_path / "b.bin")
    np.savetxt(tmp_path / "poses.txt", np.ones((9, 4)))
    np.savetxt(tmp_path / "00.txt", np.ones((9, 12)))
    (tmp_path / "README.txt").write_text("Recorded on 3 days in 2 towns at 10 Hz.")
    assert [ref.id for ref in loose_scans([tmp_path])] == ["a", "b"]


@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": POINTS},
        {"points": POINTS[:, :3], "Intensity": POINTS[:, 3:], "pose": np.eye(4)},
        dict(zip(("x", "y", "z", "intensity"), POINTS.T, strict=True)),
        {"cloud": SCAN},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    np.testing.assert_array_equal(read(tmp_path / "a.npz"), POINTS)


@pytest.mark.parametrize(("kind", "unit"), [("float64", 1), ("int32", 0.001), ("int16", 0.01)])
def test_a_bin_of_another_type_is_named(tmp_path, kind, unit):
    values = (POINTS[: len(POINTS) // 2 * 2] / unit).astype(kind)
    values.tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=f"value_type={kind}"):
        read(tmp_path / "a.bin")
    np.testing.assert_array_equal(read(tmp_path / "a.bin", value_type=kind), values.astype("f4"))


@pytest.mark.parametrize(
    "kind", ["uint32", "int8", "int16", "int32", "int64", "float32", "float64"]
)
def test_minus_one_and_nan_are_no_label(tmp_path, kind):
    ids = np.array([3, -1, 0, 100] * 5)
    ids.astype(kind).tofile(tmp_path / "a.label")
    np.save(tmp_path / "a.npy", np.where(ids < 0, np.nan, ids).reshape(4, 5))
    np.savetxt(tmp_path / "a.txt", np.where(ids < 0, np.nan, ids))
    for name in ("a.label", "a.npy", "a.txt"):
        assert read_labels(tmp_path / name, kind).tolist() == [3, NO_LABEL, 0, 100] * 5


def test_byte_labels_that_look_like_text(tmp_path):
    """SemanticKITTI's car and building are a line feed and a 2."""
    np.uint8([10, 50] * 100).tofile(tmp_path / "a.label")
    assert type_that_fits(tmp_path / "a.label", 200) == "uint8"
    assert type_that_fits(tmp_path / "a.label", 100) == "text"


def test_only_a_true_label_file_is_paired_by_the_start_of_its_name(tmp_path):
    labels = {"a_1_vls128": "a_1_goose", "b_1": "b_1_pred", "c_1": "c_2"}
    for scan, label in labels.items():
        POINTS.tofile(tmp_path / f"{scan}.bin")
        SCAN.label.tofile(tmp_path / f"{label}.label")
    refs = refs_of(scan_files(tmp_path), tmp_path, tmp_path)
    assert [ref.has_labels() for ref in refs] == [True, False, False]


def test_a_folders_format_is_guessed_on_its_first_scan_and_by_check_on_all(tmp_path, monkeypatch):
    for name in ("a/0", "a/1", "a/2", "b/0"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        POINTS.astype("<f4").tofile(tmp_path / f"{name}.bin")
    guessed, refs, config = [], loose_scans([tmp_path]), load_config(None, "nuscenes")
    monkeypatch.setattr(file_scan, "confirm_bin", lambda path, _: guessed.append(path.parent.name))
    for reader, folders in ((Reader(config), "ab"), (Reader(config, confirms_all=True), "aaab")):
        guessed.clear()
        assert all(len(reader.scan(ref)) == len(POINTS) for ref in refs)
        assert guessed == list(folders)
