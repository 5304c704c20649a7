"""`rangeseg.evaluate` gives in Python what the command prints and writes."""

import json

import numpy as np
import pytest

from rangeseg import UserError, evaluate
from tests.helpers import read_points


def test_a_model_and_its_predictions(trained, streets, cli, tmp_path, capsys):
    cli("predict", trained, "-o", "out")
    for source in (str(trained), "out"):
        printed = cli("evaluate", source, "--json", "s.json", "--overwrite")
        scores = evaluate(source)
        assert scores == json.loads((tmp_path / "s.json").read_text())
        assert f"{scores}\n" == printed and not capsys.readouterr().out

    (tmp_path / "out/rangeseg.json").unlink()
    foreign = evaluate("out", data=streets, overrides={"name": "theirs"})
    assert (foreign["iou"], foreign["data"], foreign["width"]) == (scores["iou"], "theirs", None)


def test_its_arguments(trained):
    scores = evaluate(trained, split="train", overrides={"post.method": "none"}, device="cpu")
    assert (scores["scans"], scores["seen_data"], scores["post_processing"]) == (10, True, "none")
    with pytest.raises(UserError, match="Did you mean 'train'"):
        evaluate(trained, split="trian")


def test_the_bands_of_distance_are_those_of_semantic_kitti_api(trained, streets):
    scans = sorted(streets.parent.glob("sequences/01/velodyne/*"))
    ranges = np.concatenate([np.linalg.norm(read_points(scan)[:, :3], axis=1) for scan in scans])
    ids = [np.fromfile(scan.parents[1] / f"labels/{scan.stem}.label", "<u4") for scan in scans]
    ranges = ranges[np.concatenate(ids) & 0xFFFF > 0]
    bands = evaluate(trained)["by_distance"]
    for near in range(0, 50, 10):
        wanted = np.sum((ranges > near) & (ranges < near + 10))
        assert sum(bands[f"{near}-{near + 10} m"]["points"].values()) == wanted > 0
