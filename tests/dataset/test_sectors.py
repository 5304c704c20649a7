"""`train.sectors`, against the route that projects the whole scan."""

import numpy as np
import pytest
import torch

from rangeseg.config.load import load_config
from rangeseg.dataset import sectors
from rangeseg.dataset.augment import augment
from rangeseg.dataset.batches import TrainingSamples
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.statistics import with_measured_features

SIZE = "dataset.sensor.img_prop={width: 64, height: 32}"
UNMIXED = "train.augment={polar_swap: 0, laser_mix: 0}"
UNCHANGED = "train.augment.probability=0"


@pytest.fixture
def samples(streets):
    config = load_config("small", streets, [SIZE, "train.crop=0.5"])
    refs = find_scans(config.data, "train")[:3]
    config = with_measured_features(config, refs)[0]

    def make(*settings, count=8):
        source = TrainingSamples(config.changed(settings), refs)
        return [source.sample(position % 3, 0, position) for position in range(count)]

    return make


@pytest.mark.parametrize(
    "setting",
    [
        "train.crop=0.5",
        "train.crop=1",
        "post.interleave=2",
        "dataset.sensor={fov_left: 100, fov_right: -20}",
    ],
)
def test_a_sector_is_that_part_of_the_whole_image(samples, setting):
    # Several of each scan, so that each of the interleaved images is among them.
    wholes = samples(UNMIXED, UNCHANGED, setting, "train={sectors: false, crop: 1}", count=24)
    for position, (features, target) in enumerate(samples(UNMIXED, UNCHANGED, setting, count=3)):
        matches = []
        for whole_features, whole_target in wholes[position::3]:
            for first in range(64):
                columns = (first + torch.arange(target.shape[1])) % 64
                if torch.equal(whole_target[:, columns], target):
                    matches.append(whole_features[..., columns] == features)
        # Near a crop's edges, neighbours and some of the ground are missing.
        inner = max((same[..., 2:-2] for same in matches), key=torch.sum)
        assert inner[2].float().mean() > 0.9 and inner[:2].all() and inner[3:].all()


def test_keeping_scans_in_memory_changes_no_sample(samples, monkeypatch):
    kept = samples("train.augment={polar_paste: 0.5, beam_drop: 0.2}")
    monkeypatch.setattr(sectors, "KEPT_BYTES", 0)
    monkeypatch.delattr(sectors, "KeptPanorama")
    fresh = samples("train.augment={polar_paste: 0.5, beam_drop: 0.2}")
    assert all(
        torch.equal(a, b)
        for pair in zip(kept, fresh, strict=True)
        for a, b in zip(*pair, strict=True)
    )


def test_a_mirrored_sector_has_its_left_and_right_swapped(samples):
    only = "train.augment={drop: 0, scale: 0, intensity_scale: 0, intensity_drop: 0}"
    stats = f"dataset.sensor={{img_means: {[0] * 4}, img_stds: {[1] * 4}}}"
    names = "dataset.sensor.features=[log_range, y, reach_step_left, reach_step_right]"
    plain, mirrored = (
        samples(UNMIXED, only, names, stats, f"train.augment.mirror={chance}") for chance in (0, 1)
    )
    for (image, target), (other_image, other_target) in zip(plain, mirrored, strict=True):
        log_range, y, left, right = image.flip(-1)
        torch.testing.assert_close(other_image, torch.stack([log_range, -y, right, left]))
        assert torch.equal(other_target, target.flip(-1))


@pytest.mark.parametrize(("key", "axis"), [("laser_mix", 1), ("polar_swap", 0)])
def test_mixing_takes_whole_rows_or_columns_with_their_classes(samples, key, axis):
    plain, mixed = (
        samples(UNMIXED, UNCHANGED),
        samples(UNMIXED, UNCHANGED, f"train.augment.{key}=1"),
    )
    shares = []
    for (image, target), (mixed_image, mixed_target) in zip(plain, mixed, strict=True):
        changed = (image != mixed_image).any(0)
        assert torch.equal(target[~changed], mixed_target[~changed])
        assert not mixed_target[~mixed_image.any(0)].any()  # an empty pixel has no class
        shares.append(changed.any(axis).float().mean())
    assert 0.25 <= max(shares) <= 0.8


def test_intensity_is_scaled_as_a_whole_or_replaced_by_its_mean(streets):
    settings = "train.augment={probability: 1, intensity_scale: 0.5, intensity_drop: 0.3}"
    config = load_config("res", streets, [settings])
    cloud = Reader(config).cloud(find_scans(config.data, "train")[0])
    before, factors, dropped = cloud.points[3].clone(), [], 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        after = augment(cloud, config.arch.train.augment, config.sensor, rng).points[3]
        if (after == config.sensor.means["intensity"]).all():
            dropped += 1
        else:
            factors.append(float(after.sum() / before.sum()))
            torch.testing.assert_close(after, before * factors[-1])
    assert 18 < dropped < 42 and 0.4 < np.abs(np.log(factors)).max() <= 0.5001
    assert torch.equal(cloud.points[3], before)
