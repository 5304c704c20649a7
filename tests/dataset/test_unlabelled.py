import os
import shutil

import numpy as np
import pytest
import torch

from rangeseg import UserError
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.dataset.unlabelled import unlabelled_scans
from tests.helpers import TINY

CLASSES = "classes: [{name: ground, ids: [0]}, {name: thing, ids: [1]}]"


@pytest.fixture
def drive(tmp_path):
    """A hundred frames of one drive, a second apart. Every tenth has labels."""
    rng = np.random.default_rng(0)
    (tmp_path / "labels").mkdir()
    for frame in range(100):
        name = f"{1_700_000_000 + frame}_000000000"
        np.save(tmp_path / f"{name}.npy", rng.uniform(1, 9, (30, 4)))
        if frame % 10 == 0:
            np.save(tmp_path / f"labels/{name}.npy", rng.integers(2, size=30))
    return tmp_path


def frames(first, last):
    return f"'{1_700_000_000 + first}_000000000.npy .. {1_700_000_000 + last}_000000000.npy'"


def chosen(drive, *settings, test="[]"):
    split = f"{{train: [{frames(0, 50)}], valid: [{frames(80, 90)}], test: {test}, unlabelled: .}}"
    (drive / "data.yaml").write_text(f"layout: folder\nroot: .\nsplit: {split}\n{CLASSES}")
    config = load_config("small", drive / "data.yaml", settings)
    train = [ref for ref in find_scans(config.data, "train") if ref.has_labels()]
    refs, notes = unlabelled_scans(config, train)
    return [int(ref.id[:10]) % 100 for ref in refs], notes


def test_a_whole_drive_gives_the_frames_that_are_neither_labelled_for_training_nor_held_out(drive):
    found, notes = chosen(drive)
    # The gap is five seconds on either side of the validation frames.
    assert found == [f for f in (*range(76), *range(95, 100)) if f % 10 or f > 50]
    assert notes == ["split.unlabelled: leaving out 8 scans too close to those that are scored"]


def test_a_copy_of_a_validation_scan_is_left_out_under_any_name(drive):
    shutil.copy(drive / "1700000080_000000000.npy", drive / "1700000033_000000000.npy")
    found, _ = chosen(drive)
    assert 33 not in found and 34 in found


def test_a_test_scan_is_held_out_only_if_it_has_labels_to_score_by(drive):
    assert 62 in chosen(drive, test=f"[{frames(61, 64)}]")[0]
    assert not {*range(56, 65)} & {*chosen(drive, test=f"[{frames(60, 64)}]")[0]}


def test_a_folder_outside_the_root_is_taken_with_any_layout(streets, with_unlabelled):
    folder = os.path.relpath(with_unlabelled.parent / "sequences", streets.parent)
    config = load_config("small", streets, [f"split.unlabelled=['{folder}/01', '{folder}/02']"])
    refs, [note] = unlabelled_scans(config, find_scans(config.data, "train"))
    assert [ref.id for ref in refs] == [f"02/00000{frame}" for frame in range(5)]
    assert "leaving out 7 scans" in note  # the copies of the validation scans


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"split.unlabelled=[{frames(78, 92)}]", "names only scans that are trained on"),
        ("split.unlabelled=[elsewhere]", "split.unlabelled names elsewhere"),
        ("split.unlabelled=[../elsewhere]", "elsewhere, which does not exist"),
        ("train.augment.polar_paste=0.5", "polar_paste needs the labels"),
    ],
)
def test_refusals(drive, setting, message):
    with pytest.raises(UserError, match=message):
        chosen(drive, setting)


def test_a_recipe_that_mixes_nothing_says_that_it_does_without(drive):
    found, [note] = chosen(drive, "train.augment={laser_mix: 0, polar_swap: 0}")
    assert not found and "set train.augment.laser_mix" in note


@pytest.mark.parametrize("scans", [(3,), (3, 4, 5)])
@pytest.mark.parametrize("more", [[], ["train.sectors=1", "post.interleave=2"]])
def test_each_pixel_is_a_labelled_scans_own_or_waits_for_the_teacher(with_unlabelled, scans, more):
    settings = [*TINY, *more, "train.augment={objects: 0, laser_mix: 0, polar_swap: 1}"]
    config = load_config("large", with_unlabelled, settings).with_statistics([0] * 14, [1] * 14)
    train = find_scans(config.data, "train")
    samples = TrainingSamples(config, train, unlabelled=unlabelled_scans(config, train)[0])
    mixed = samples.batch(MicroBatch(0, tuple(range(len(scans))), scans, len(scans), 1))
    images, taken = mixed.unlabelled
    void = samples.reader.classes.void
    assert 0.1 < taken.float().mean() < 0.75 and (mixed.targets[taken] == void).all()
    assert torch.equal(mixed.images.movedim(1, -1)[taken], images.movedim(1, -1)[taken])
    assert (images[:, 0][taken] != 0).all()

    own = (mixed.images[:, 0] != 0) & ~taken
    assert own.any() and (mixed.targets[own] != void).all()
    assert not (mixed.images[:, 0] == images[:, 0])[own].any()

    # Both look the same way, so the pixels at one place have one azimuth.
    both = own & (images[:, 0] != 0)
    turn = [torch.complex(x[:, -3], x[:, -2])[both] for x in (mixed.images, images)]
    assert (turn[0] / turn[1]).angle().abs().max() < np.radians(360 / 64) + 1e-3
