"""What `predict` says of odd scans must cure them."""

import re
import shlex
import zipfile

import numpy as np
import pytest

from rangeseg import Segmenter, train
from rangeseg.dataset.simulate.streets import write_streets
from tests.helpers import TINY, read_points
from tests.sensors import moved


@pytest.fixture
def points(streets):
    return read_points(streets.parent / "sequences/01/velodyne/000000.bin")


@pytest.fixture
def predict(trained, cli, tmp_path):
    """Labels the file `a.*`. Gives what was printed, and the labels."""

    def run(*settings, code=0, overwrite=True):
        flags = [
            *(["--set", *settings] if settings else []),
            *(["--overwrite"] if overwrite else []),
        ]
        text = cli("predict", trained, *tmp_path.glob("a.*"), "-o", "out", *flags, code=code)
        return text, None if code else np.fromfile(tmp_path / "out/a.label", "<u4")

    return run


@pytest.mark.parametrize(
    ("angles", "shift"),
    [
        ((180, 0, 0), (0, 0, 0)),
        ((-90, 0, 0), (0, 0, 0)),
        ((0, 20, 0), (0, 0, 0)),
        ((0, 0, 0), (0, 0, -2)),
        ((180, 0, 0), (0, 0, 2)),
    ],
)
def test_the_advised_mount_gives_the_upright_scans_labels(
    trained, points, predict, tmp_path, angles, shift
):
    moved(points, angles, shift).tofile(tmp_path / "a.bin")
    text, before = predict()
    advice = re.findall(r"dataset\.sensor\.mount\.\w+=\[.*?\]", text)
    text, after = predict(*advice)
    wanted = Segmenter.load(trained)(points)
    assert "warning" not in text and np.mean(after == wanted) > 0.93 > np.mean(before == wanted)


def test_each_file_is_judged_by_its_own_figures(trained, points, cli, tmp_path):
    points.tofile(tmp_path / "a.bin")
    (points * np.float32([1, 1, 1, 255])).tofile(tmp_path / "b.bin")
    both, alone = (
        re.findall("warning: .*", cli("predict", trained, *names, "-o", f"out{len(names)}"))
        for names in (["a.bin", "b.bin"], ["b.bin"])
    )
    assert both == alone and "b.bin" in both[0]
    assert float(both[0].rpartition("=")[2]) == pytest.approx(1 / 255, rel=0.3)


def test_missing_intensity_and_another_beam_count_stay_warned_of(points, predict, tmp_path):
    np.save(tmp_path / "a.npy", points[:, :3])
    assert "intensity_field" in predict("dataset.sensor.intensity_field=none")[0]
    elevation = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points[:, :3], axis=1)))
    np.save(tmp_path / "a.npy", points[np.round((2.78 - elevation) / (27.56 / 63)) % 4 == 0])
    for settings in ([], ["dataset.sensor.fov_up=15"]):
        assert "returns, not about" in predict(*settings)[0]


@pytest.mark.parametrize("form", ["millimetres", "float64", "five floats"])
def test_the_advised_key_reads_the_file_and_the_failed_job_does_not_block(
    trained, points, predict, tmp_path, form
):
    points = points[: len(points) // 4 * 4]
    files = {
        "millimetres": points * np.float32([1000, 1000, 1000, 1]),
        "float64": points.astype("f8"),
        "five floats": np.column_stack([points, np.arange(len(points), dtype="f4") % 32]),
    }
    files[form].tofile(tmp_path / "a.bin")
    text = predict(code=2)[0].replace("xyz_scale to ", "xyz_scale=")
    (advice,) = shlex.split(re.search(r"'?dataset\.sensor\.\w+=\S+", text)[0])
    labels = predict(advice, overwrite=False)[1]
    assert np.mean(labels == Segmenter.load(trained)(points)) > 0.999


def test_predictions_that_hold_classes(trained, streets, cli, tmp_path):
    cli("predict", trained, "-o", "out")
    for path in tmp_path.glob("out/*/*/*/*.label"):
        (np.arange(path.stat().st_size // 4, dtype="<u4") % 7).tofile(path)
    assert "replace each class by the first of its ids" in cli("evaluate", "out", code=2)


def test_the_submission_has_a_description(trained, cli, tmp_path):
    about = ["--method-name", "My\nNet", "--code-url", "https://example.org/code"]
    cli("predict", trained, "-o", "out", "--zip", "s.zip", *about)
    lines = zipfile.ZipFile(tmp_path / "s.zip").read("description.txt").decode().splitlines()
    assert lines == ["name: My Net", "pdf url: ", "code url: https://example.org/code"]


def test_a_narrower_image_ends_the_warning_of_fewer_rays(cli, tmp_path):
    data = write_streets(tmp_path / "streets", 2, 1, columns=512)
    settings = [*TINY, "dataset.sensor={rows: unfold, img_prop: {width: 512, height: 64}}"]
    run = train("res", data, overrides=settings).folder
    read_points(data.parent / "sequences/01/velodyne/000000.bin")[::4].tofile("a.bin")
    assert "Its image is 64 x 128" in cli("predict", run, "a.bin", "-o", "one")
    chosen = "dataset.sensor.rows=unfold"
    assert "returns, not about" in cli("predict", run, "a.bin", "-o", "own", "--set", chosen)
    narrower = "dataset.sensor.img_prop.width=128"
    assert "warning" not in cli("predict", run, "a.bin", "-o", "two", "--set", narrower)


def test_a_streets_slopes_give_no_warning(own_streets, cli, tmp_path):
    for index, path in enumerate(sorted(own_streets.parent.rglob("*.bin"))):
        moved(read_points(path), (0, 3 * (index % 5 - 2), 0)).tofile(path)
    moved(read_points(path), (180, 0, 0)).tofile(path)  # one faulty scan silences nothing
    run = train("res", own_streets, overrides=TINY).folder
    for path in sorted(own_streets.parent.rglob("*.bin"))[:5]:
        assert "warning" not in cli("predict", run, path, "-o", "out")
    moved(read_points(path), (0, 20, 0)).tofile("a.bin")
    assert "tilted" in cli("predict", run, "a.bin", "-o", "out")


def test_rings_from_the_other_end_are_named_and_mended(streets, points, cli, tmp_path):
    settings = [*TINY, "dataset.sensor={rows: unfold, img_prop: {width: 128, height: 64}}"]
    run = train("res", streets, overrides=settings).folder
    elevation = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points[:, :3], axis=1)))
    upwards = 63 - np.round((2.78 - elevation) / (27.56 / 63))
    with pytest.warns(UserWarning, match="dataset.sensor.rings"):
        labels = Segmenter.load(run, overrides=["dataset.sensor.rows=ring"])(np.c_[points, upwards])
    np.testing.assert_array_equal(labels, Segmenter.load(run)(points))


def test_a_bag_in_the_models_place_is_refused_by_its_start(trained, cli, tmp_path, monkeypatch):
    (tmp_path / "a.mcap").write_bytes(b"\x89MCAP0\r\n")
    monkeypatch.delattr("rangeseg.modules.checkpoint.tensor_file.read_bytes")
    assert "The model comes first" in cli("predict", "a.mcap", trained, "-o", "out", code=2)
