"""Inputs that people in this field report, simulated, through `init` and `check`."""

import json
import shutil

import numpy as np
import pytest

from rangeseg import evaluate
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from tests.helpers import BOTH, QUICK
from tests.sensors import HEIGHT, Spinner, moved, points_of, rosette

SPLITS = ("train", "train", "train", "train", "val", "val")
SCANS = [Spinner(columns=256).scan(seed) for seed in range(len(SPLITS))]
IDS = set(np.concatenate([scan.label for scan in SCANS]).tolist())


@pytest.fixture
def write(tmp_path):
    """`files(frame, scan)` gives arrays by their path, which may hold {split} and {frame}."""

    def run(files, scans=SCANS):
        for frame, (split, scan) in enumerate(zip(SPLITS, scans, strict=False)):
            for name, values in files(frame, scan).items():
                path = tmp_path / "scans" / name.format(split=split, frame=frame)
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(values, str):
                    path.write_text(values)
                elif path.suffix == ".npy":
                    np.save(path, values)
                else:
                    np.ascontiguousarray(values).tofile(path)

    return run


@pytest.fixture
def init(cli, tmp_path):
    """Gives the config, `check`'s JSON, and what `init` has printed."""

    def run(*flags):
        text = cli("init", "scans", "-o", "own", "-c", "res", *flags)
        return load_config(*(tmp_path / name for name in BOTH[1::2])), checked(cli, tmp_path), text

    return run


def checked(cli, tmp_path, *settings, code=0):
    own = ["--set", *settings] if settings else []
    cli("check", *BOTH, "--json", "c.json", "--overwrite", *own, code=code)
    return json.loads((tmp_path / "c.json").read_text())


def plain(points=points_of, labels=lambda scan: scan.label):
    return lambda _, scan: {
        "{split}/{frame}.bin": points(scan),
        "{split}/{frame}.label": labels(scan),
    }


def as_text(scan):
    return "\n".join(map(str, scan.label))


FORMS = {
    **{
        kind: plain(labels=lambda s, kind=kind: s.label.astype(kind))
        for kind in ("u1", "u2", "i8", "f4")
    },
    "text labels": plain(labels=as_text),
    "float64": plain(points=lambda scan: points_of(scan).astype("f8")),
    "goose": lambda _, scan: {
        "lidar/{split}/drive/drive__{frame}_vls128.bin": points_of(scan),
        "labels/{split}/drive/drive__{frame}_goose.label": scan.label,
    },
    "pointcept": lambda _, scan: {
        "{split}/{frame}/coord.npy": points_of(scan)[:, :3],
        "{split}/{frame}/strength.npy": points_of(scan)[:, 3:],
        "{split}/{frame}/segment.npy": scan.label,
    },
    "no sequences folder": lambda frame, scan: {
        f"0{frame // 4}/velodyne/{frame:06d}.bin": points_of(scan),
        f"0{frame // 4}/labels/{frame:06d}.label": scan.label,
    },
    "csv": lambda _, scan: {
        "{split}/{frame}.csv": "X;Y;Z;Intensity;Ring;Class\n"
        + "\n".join(";".join(map(str, row)) for row in scan.tolist())
    },
}


def share_of(raw_id, config):
    counts = Reader(config).class_counts(find_scans(config.data, "train")).sum(0)
    return counts[config.data.class_of_id[raw_id]] / counts.sum()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data_set(write, init, form):
    write(FORMS[form])
    config, found, _ = init()
    assert [len(find_scans(config.data, split)) for split in ("train", "valid")] == [4, 2]
    assert set(config.data.class_of_id) == IDS and config.sensor.has_intensity
    assert (config.sensor.img_prop.height, config.sensor.img_prop.width) == (16, 256)
    truth = np.concatenate([scan.label for scan in SCANS[:4]])
    assert share_of(40, config) == pytest.approx(np.mean(truth == 40))
    assert found["hidden"] < 0.02 and not found["errors"]


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ("u1", "uint8"),
        ("u2", "uint16"),
        ("i8", "int64"),
        ("f4", "float32"),
        ("text labels", "text"),
    ],
)
def test_labels_of_another_type_than_the_stated_one_are_named(
    write, init, cli, tmp_path, form, named
):
    write(FORMS[form], [scan[: len(scan) // 4 * 4] for scan in SCANS])
    init()
    errors = checked(cli, tmp_path, "label_type=uint32", code=2)["errors"]
    assert len(errors) == 6 and all(f"label_type={named}" in error for error in errors)


def organised(scan):
    """(16, 256, 4) and (16, 256), with zeros and class 0 where a ray has no return."""
    columns = (np.arctan2(scan.y, scan.x) % (2 * np.pi) * 256 / (2 * np.pi)).astype(int) % 256
    points, labels = np.zeros((16, 256, 4), "f4"), np.zeros((16, 256), "u4")
    points[scan.ring, columns] = points_of(scan)
    labels[scan.ring, columns] = scan.label == 40
    return points, labels


def test_slots_without_a_return_are_no_points(write, init, cli, tmp_path):
    sky = [scan[(scan.z < -1) | (scan.x > 0)] for scan in SCANS]
    names = ("{split}/points/{frame}.npy", "{split}/labels/{frame}.npy")
    write(lambda _, scan: dict(zip(names, organised(scan), strict=True)), sky)
    config, _, _ = init()
    assert (config.sensor.img_prop.height, config.sensor.img_prop.width) == (16, 256)
    on_the_ground = np.concatenate([scan.label == 40 for scan in sky[:4]]).mean()
    assert share_of(1, config) == pytest.approx(on_the_ground, abs=0.01)
    balanced = next(x for x in cli("stats", *BOTH).splitlines() if x.startswith("class_1"))
    assert float(balanced.split()[-1][:-1]) == pytest.approx(100 * on_the_ground, abs=3)

    own_pixel = "post.method=none"
    assert checked(cli, tmp_path, own_pixel)["best_miou"] > 0.99
    assert checked(cli, tmp_path, own_pixel, "score_no_returns=true")["best_miou"] < 0.9
    cli("train", *BOTH, "-n", "run", *QUICK)
    returns = sum(organised(scan)[0].any(-1).sum() for scan in sky[4:])
    assert sum(evaluate("logs/run")["points"].values()) == returns
    with pytest.warns(UserWarning, match="range limits"):
        near = evaluate("logs/run", overrides={"dataset.sensor.max_range": 5})
    assert sum(near["points"].values()) == returns  # a return that is cut off is a miss


def test_minus_one_is_neither_learnt_nor_scored(write, init, cli):
    write(plain(labels=lambda scan: np.where(scan.label == 50, -1, scan.label).astype("i4")))
    config, _, _ = init("--ignore", "-1")
    assert set(config.data.class_of_id) == IDS - {50}
    cli(
        "train", *BOTH, "-n", "run", *QUICK, "train.augment.polar_paste=1", "train.sampler=balanced"
    )
    assert sum(evaluate("logs/run")["points"].values()) == sum(
        sum(s.label != 50) for s in SCANS[4:]
    )


def test_a_set_that_is_labelled_in_part(write, init, cli, tmp_path):
    write(plain())
    for frame in (1, 3):
        (tmp_path / f"scans/train/{frame}.label").unlink()
    assert "4 scans of 6 have labels; skip_unlabelled" in init()[2]
    assert "2 to train, 2 to validate" in cli("train", *BOTH, "-n", "run", *QUICK)
    assert "skip_unlabelled=true" in cli("train", *BOTH, *QUICK, "skip_unlabelled=false", code=2)
    assert "labelled 4 scans" in cli("predict", "logs/run", "--split", "train", "-o", "out")
    assert evaluate("out")["scans"] == 2
    cli("stats", *BOTH)


def test_one_scan_without_labels(write, init, cli, tmp_path):
    write(lambda _, scan: {"only.bin": points_of(scan)}, SCANS[:1])
    config, found, text = init()
    assert config.sensor.img_prop.height == 16 and "no scan has labels" in text
    assert found["best_miou"] is None and found["hidden"] < 0.02 and not found["errors"]
    assert "img_means" in cli("stats", *BOTH)
    cli("preview", *BOTH, "--count", 2)
    assert (tmp_path / "preview/001.png").exists()
    assert "no scan of split.train has labels" in cli("train", *BOTH, code=2)


def test_empty_scans_among_the_others(write, init):
    write(plain(), [scan[:0] if frame % 2 == 0 else scan for frame, scan in enumerate(SCANS)])
    config, found, _ = init()
    assert config.sensor.img_prop.height == 16
    assert sum("has no returns" in warning for warning in found["warnings"]) == 3


def test_labels_in_another_tree(write, init, cli, tmp_path):
    write(FORMS["no sequences folder"])
    for sequence in ("00", "01"):
        shutil.move(tmp_path / f"scans/{sequence}/labels", tmp_path / f"truth/{sequence}/labels")
    flags = ["--root", "scans", "--set", "split={train: [0], valid: [1], test: []}"]
    line = ["check", "-c", "res", "-d", "semantic-kitti", *flags]
    assert "label_root" in cli(*line, code=2) and "no errors" in cli(*line, "label_root=truth")
    assert set(init("--set", "label_root=truth")[0].data.class_of_id) == IDS


def test_new_scans_need_no_label_column(write, init, cli, tmp_path):
    write(
        lambda _, s: {"{split}/{frame}.npy": np.column_stack([s.x, s.y, s.z, s.label, s.intensity])}
    )
    init("--set", "dataset.sensor.columns=[x,y,z,label,intensity]")
    cli("train", *BOTH, "-n", "run", *QUICK)
    np.save(tmp_path / "new.npy", points_of(SCANS[5]))
    cli("predict", "logs/run", "new.npy", "scans/val/5.npy", "-o", "out")
    assert (tmp_path / "out/new.label").read_bytes() == (
        tmp_path / "out/scans/val/5.label"
    ).read_bytes()


def test_a_drives_own_map_frame_is_refused(write, cli):
    dense = [Spinner(np.linspace(-25, 5, 32), 700).scan(seed) for seed in range(3)]
    write(
        lambda frame, scan: {
            "{frame}.bin": moved(points_of(scan), shift=(20 * frame, 6 * frame, HEIGHT))
        },
        dense,
    )
    assert "map coordinates" in cli("init", "scans", "-o", "own", code=2)


def test_files_that_are_tilted_against_the_sensor(write, init, cli, tmp_path):
    write(plain(points=lambda scan: moved(points_of(scan), (0, 25, 0))))
    config, found, text = init()
    assert "mount.rotation=[" in text and found["hidden"] < 0.02
    assert config.sensor.mount.rotation == pytest.approx((0, -25, 0), abs=0.05)
    level = checked(cli, tmp_path, "dataset.sensor.mount.rotation=[0,0,0]")["warnings"]
    assert any("image hides" in warning and "mount.rotation=[" in warning for warning in level)
    assert config.sensor.up == (0, 0, 1)


def test_a_sensor_that_is_itself_tilted_gets_its_up(write, init):
    write(plain(), scans=[Spinner(attitude=(0, 15, 0)).scan(seed) for seed in range(6)])
    sensor = init()[0].sensor
    assert sensor.mount.rotation == (0, 0, 0)
    assert sensor.up == pytest.approx(
        (-np.sin(np.radians(15)), 0, np.cos(np.radians(15))), abs=0.01
    )


@pytest.mark.parametrize(
    "scans",
    [
        [
            Spinner(np.r_[-24, -12, np.arange(-4, 2, 1 / 3), 9], dual=1).scan(seed)
            for seed in range(6)
        ],
        [Spinner(np.linspace(-15, 45, 32), lost=0.4).scan(seed) for seed in range(6)],
    ],
    ids=["uneven beams with dual returns", "open sky"],
)
def test_the_image_hides_few_rays(write, init, scans):
    write(plain(), scans)
    _, found, _ = init()
    assert found["hidden"] <= 0.1 and not any(
        "hides" in w for w in found["warnings"] if "train" in w
    )


def test_check_agrees_with_inits_image_for_a_solid_state_sensor(write, init, cli, tmp_path):
    write(lambda _, scan: {"{split}/{frame}.npy": scan}, [rosette(seed) for seed in range(6)])
    _, found, _ = init()
    assert found["hidden"] > 0.3 and not any("image" in w for w in found["warnings"])
    for size, words in (
        ("{height: 256, width: 768}", "are empty"),
        ("{height: 16, width: 32}", "hides"),
    ):
        warnings = checked(cli, tmp_path, f"dataset.sensor.img_prop={size}")["warnings"]
        assert any(words in w and "`rangeseg init` would set" in w for w in warnings)


def test_check_names_the_key_for_each_cost(write, init, cli, tmp_path):
    write(plain())
    _, full, _ = init()

    def warned(setting):
        found = checked(cli, tmp_path, f"dataset.sensor.{setting}")
        return found, " ".join(w for w in found["warnings"] if w.startswith("train"))

    halved, text = warned("img_prop.width=128")
    assert halved["hidden"] == pytest.approx(0.5, abs=0.03) and "img_prop.width=256" in text
    assert halved["best_miou"] < full["best_miou"]
    assert "widen dataset.sensor.min_range and max_range" in warned("max_range=8")[1]
    assert "widen dataset.sensor.fov_left" in warned("fov_left=90")[1]
    # Few rays are that far, but much of some class is.
    distance = np.concatenate([np.linalg.norm(points_of(s)[:, :3], axis=1) for s in SCANS[:4]])
    few, text = warned(f"max_range={np.quantile(distance, 0.92)}")
    assert few["splits"]["train"]["beyond_limits"] < 0.1 and "points of the best mIoU" in text


def test_files_in_which_y_is_upright(write, init):
    names = "{split}/{frame}.bin"
    write(lambda _, scan: {names: moved(points_of(scan), (-90, 0, 0))})
    config, found, text = init()
    assert "another axis than z" in text
    assert config.sensor.mount.rotation == pytest.approx((90, 0, 0), abs=0.05)
    assert config.sensor.img_prop.height == 16 and found["hidden"] < 0.02


def test_half_a_turn_in_each_file(cli, tmp_path):
    (tmp_path / "scans").mkdir()
    for frame in range(32):
        points = points_of(SCANS[frame % 6])
        points[(points[:, 1] > 0) == frame % 2].tofile(tmp_path / f"scans/{frame}.bin")
    text = cli("init", "scans", "-o", "own")
    assert load_config("own/arch.yaml", "own/data.yaml").sensor.full_circle
    assert "part of a turn, about 18" in text


def test_commas_that_may_part_thousands_are_refused(cli, tmp_path):
    (tmp_path / "a.tsv").write_text("12,345\t850\t-1,700\t3\n" * 200)
    assert "thousands" in cli("suggest", "a.tsv", "--count", 1, "-o", "out", code=2)
    (tmp_path / "a.tsv").write_text("12,345\t0,850\t-1,700\t3\n" * 200)
    cli("suggest", "a.tsv", "--count", 1, "-o", "out")
