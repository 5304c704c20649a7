"""The same point and the same scan, in copies that an editor may have made."""

import hashlib

import numpy as np

from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.identity import content_key, find_frames
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import same_points

POINTS = np.random.default_rng(0).uniform(-40, 40, (3, 200, 4)).astype("<f4")


def saved(folder, scans):
    folder.mkdir()
    for name, points in scans.items():
        np.save(folder / f"{name}.npy", points)
    return loose_scans([folder])


def test_a_point_is_found_within_six_millimetres_in_any_order_and_unit():
    xyz = POINTS[0, :5, :3].copy()
    copy = xyz[[3, 1, 0, 2]].round(2)
    copy[3, 0] += 0.02
    xyz[1] = np.nan
    for scale in (1, 0.001):
        indices = same_points(xyz / scale, copy / scale, Sensor(xyz_scale=scale))
        assert indices.tolist() == [2, -1, -1, 0, -1]


def test_a_frame_is_found_if_it_was_cropped_or_renamed_but_not_by_its_name_alone(tmp_path):
    frames = saved(tmp_path / "drive", dict(enumerate(POINTS)))
    copies = {0: POINTS[0, 50:], 1: POINTS[1] + 0.02, "renamed": POINTS[2, ::-1]}
    reader = Reader(load_config(None, "semantic-kitti"))
    indices = find_frames(saved(tmp_path / "copies", copies), reader, frames, reader)
    assert {ref.id: index for ref, index in indices.items()} == {"0": 0, "renamed": 2}


def test_the_content_key_is_the_digest_that_records_have_stored(tmp_path):
    (ref,) = saved(tmp_path / "drive", {0: POINTS[0]})
    field_by_field = hashlib.sha256(POINTS[0].T.tobytes()).hexdigest()[:24]
    assert content_key(ref, ref.read(Sensor())) == field_by_field
