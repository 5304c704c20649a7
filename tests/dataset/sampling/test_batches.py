"""The route from scans to a training batch, against single scans that are moved and projected."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rangeseg.config.load import load_config
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling import samples
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sensor.statistics import with_measured_features
from tests.helpers import batch_of

WIDTH = 64
SIZE = f"dataset.sensor.img_prop={{width: {WIDTH}, height: 32}}"
# Raw values, so that a pixel shows its point.
RAW = "dataset.sensor={img_means: [0, 0, 0, 0, 0], img_stds: [1, 1, 1, 1, 1]}"
NOTHING = "train.augment={probability: 1, drop: 0, mirror: 0, shift: 0, rotate: 0}"


@pytest.fixture
def raw(streets):
    """CENet's five channels without normalisation, and no augmentation unless it is asked for."""
    return lambda *settings: load_config("res", streets, [SIZE, RAW, NOTHING, *settings])


@pytest.fixture(scope="module")
def small(streets):
    config = load_config("small", streets, [SIZE, "train.augment={objects: 0, faults: 0}"])
    return with_measured_features(config, find_scans(config.data, "train")[:3])[0]


def whole(config, scan, change=lambda points: points):
    """The features and classes of one scan by itself, as prediction would see it."""
    cloud = Reader(config).cloud(find_scans(config.data, "train")[scan])
    image = project(replace(cloud, points=change(cloud.points.clone())), config.whole_sensor)
    return image.features, image.paint(cloud.classes, 0)


def columns_in(image, crop, step=1):
    """The one stretch of the image's columns whose first channel the crop has."""
    width = image.shape[-1]
    stretches = [(first + step * torch.arange(crop.shape[-1])) % width for first in range(width)]
    (found,) = [c for c in stretches if torch.allclose(image[0][:, c], crop[0], atol=1e-5)]
    return found


@pytest.mark.parametrize(
    "setting",
    [
        "train.crop=0.5",
        "train.crop=1",
        "post.interleave=2",
        "dataset.sensor={fov_left: 100, fov_right: -20}",
    ],
)
def test_a_crop_is_that_part_of_the_whole_image(small, setting):
    plain = "train.augment={probability: 0, polar_swap: 0, laser_mix: 0}"
    config = small.changed([plain, "train.crop=0.5", setting])
    images, targets, _ = batch_of(config, (0, 1, 2))
    refs, step = find_scans(config.data, "train"), config.arch.post.interleave
    assert images.is_contiguous(memory_format=torch.channels_last)
    for scan, (crop, target) in enumerate(zip(images, targets, strict=True)):
        features, classes = whole(config, scan)
        columns = columns_in(features, crop, step)
        assert torch.equal(classes[:, columns], target)
        # A crop's features know nothing of the points beyond its edges.
        image = project(Reader(config).cloud(refs[scan]), config.whole_sensor)
        inside = torch.isin(torch.arange(features.shape[-1]) // step, columns // step)
        alone = replace(image, occupied=image.occupied & inside).features
        assert torch.equal(alone[..., columns], crop)


@pytest.mark.parametrize(("crop", "count"), [(0.25, 4), (0.5, 2), (1, 1)])
def test_the_sectors_of_a_scan_show_each_of_its_columns_once(raw, crop, count):
    config, firsts = raw("train.sectors=4", f"train.crop={crop}"), set()
    for position in range(4):
        batch = batch_of(config, (3, 5), position)
        assert batch.real == len(batch.images) == 2 * count
        for scan, crops in zip((3, 5), batch.images.split(count), strict=True):
            columns = torch.cat([columns_in(whole(config, scan)[0], own) for own in crops])
            assert sorted(columns.tolist()) == list(range(WIDTH))
            firsts.add(int(columns[0]))
    assert len(firsts) > 2 or crop == 1


def test_a_width_schedule_changes_the_image(raw):
    config = raw("train.widths={2: 128}", "train.crop=0.5")
    source = samples.TrainingSamples(config, find_scans(config.data, "train"))
    for epoch, width in enumerate((64, 128)):
        (crop,) = source.batch(MicroBatch(epoch, (0,), (0,), 1, 1)).images
        features, _ = whole(config.changed({"dataset.sensor.img_prop.width": width}), 0)
        assert len(columns_in(features, crop)) == width // 2


@pytest.mark.parametrize(("left", "right"), [(180, -180), (100, -20)])
def test_a_mirrored_crop_is_a_crop_of_the_mirrored_scan(raw, left, right):
    view = f"dataset.sensor={{fov_left: {left + 0.3}, fov_right: {right + 0.3}}}"
    config = raw(view, "train.augment.mirror=1", "train.crop=0.5")

    def mirrored(points):
        plane = torch.complex(points[0], -points[1]) * np.exp(1j * np.radians(left + right + 0.6))
        return torch.stack([plane.real, plane.imag, *points[2:]])

    for scan, crop in enumerate(batch_of(config).images):
        features, _ = whole(config, scan, mirrored)
        wanted = features[..., columns_in(features, crop)]
        torch.testing.assert_close(crop, wanted, atol=1e-4, rtol=0)


def test_a_tilted_sensors_ground_stays_under_the_mirror(raw):
    up = torch.tensor([0, 0.6, 0.8])
    plain, mirrored = (
        batch_of(raw("dataset.sensor.up=[0, 0.6, 0.8]", f"train.augment.mirror={chance}")).images
        for chance in (0, 1)
    )
    heights = (images[:, 1:4].movedim(1, -1) @ up for images in (plain.flip(-1), mirrored))
    torch.testing.assert_close(*heights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("crop", [1, 0.5])
def test_a_moved_point_lies_in_the_pixel_of_its_new_direction(raw, crop):
    moves = "train.augment={mirror: 0.5, shift: 1, rotate: 1, scale: 0.2, jitter: 0.05}"
    config = raw(moves, f"train.crop={crop}")
    for scan, (distance, x, y, z, _) in enumerate(batch_of(config, (0, 1, 2, 3)).images):
        rows, columns = distance.nonzero().T
        assert len(rows) > 300 * crop
        elevation = torch.rad2deg((z / distance).asin())[rows, columns]
        assert (((3 - elevation) / 28 * 32).clamp(0, 31.9) - rows - 0.5).abs().max() < 0.501
        column = (180 - torch.rad2deg(y.atan2(x))[rows, columns]) / 360 * WIDTH
        assert len((column.floor().long() - columns).remainder(WIDTH).unique()) == 1
        assert torch.isin(z[rows, columns], whole(config, scan)[0][3]).float().mean() < 0.01


def test_a_shift_is_in_metres_and_a_turn_keeps_the_ranges(raw):
    """The image is so fine that it hides no point, and the intensity tells the points apart."""
    fine = "dataset.sensor={img_prop: {width: 2048, height: 512}, fov_up: 60, fov_down: -89}"

    def points(*settings):
        pixels = batch_of(raw(fine, *settings), (0,)).images[0].flatten(1)
        return {float(point[4]): point[:4] for point in pixels[:, pixels[0] > 0].T}

    def pairs(*settings):
        after = points(*settings)
        both = [(before[key], after[key]) for key in before if key in after and key > 0]
        return map(torch.stack, zip(*both, strict=True))

    before = points()
    old, new = pairs("train.augment.shift=1")
    shift = (new - old)[:, 1:]
    assert (shift - shift.median(0).values).abs().quantile(0.99) < 1e-4
    assert -1 <= shift[:, 2].median() < 0
    old, new = pairs("train.augment.rotate=1")
    assert (new - old)[:, 0].abs().quantile(0.99) < 1e-4 < (new - old)[:, 1].abs().median()
    old, new = pairs("train.augment.jitter=0.05")
    assert (new - old)[:, 1:].abs().median() == pytest.approx(0.6745 * 0.05, rel=0.1)


def test_the_scene_and_the_intensity_are_scaled_as_a_whole(raw):
    config = raw("train.augment={scale: 0.2, intensity_scale: 0.5, intensity_drop: 0.3}")
    before, sizes, gains = whole(config, 0)[0], [], []
    for after in batch_of(config, (0,) * 100).images:
        sizes.append(float(after[0].sum() / before[0].sum()))
        torch.testing.assert_close(after[:4], before[:4] * sizes[-1])
        if after[4].any():  # or it is the mean, 0
            gains.append(float(after[4].sum() / before[4].sum()))
            torch.testing.assert_close(after[4], before[4] * gains[-1])
    assert 0.18 < np.abs(np.log(sizes)).max() <= 0.2001
    assert 58 < len(gains) < 82 and 0.4 < np.abs(np.log(gains)).max() <= 0.5001


def test_a_dropped_point_uncovers_the_next_and_a_dropped_row_is_empty(raw):
    before = whole(raw(), 0)[0][0]
    after = batch_of(raw("train.augment.drop=0.9"), (0,) * 8).images[:, 0]
    assert ((after == 0) | (after >= before)).all()
    assert (after > before).any() and ((after == 0) & (before > 0)).any()

    images, targets, _ = batch_of(raw("train.augment.beam_drop=0.5"), (0,) * 8)
    dropped = ~images[:, 0].any(2) & before.any(1)
    assert 0.1 < dropped.float().mean() < 0.4 and not targets[dropped].any()
    assert torch.equal(images[:, 0][~dropped], before.expand(8, -1, -1)[~dropped])


@pytest.mark.parametrize("sectors", [1, 2, 4])
@pytest.mark.parametrize(("key", "axis"), [("laser_mix", 1), ("polar_swap", 0)])
def test_mixing_takes_rows_or_columns_from_the_same_columns_of_the_batch(raw, key, axis, sectors):
    config = raw("train.crop=0.25", f"train.sectors={sectors}", f"train.augment.{key}=1")
    scans = (2, 4, 6)
    wholes = {scan: whole(config, scan) for scan in scans}
    images, targets, _ = batch_of(config, scans)
    for index, (crop, target) in enumerate(zip(images, targets, strict=True)):
        own, shares = scans[index // sectors], []
        for first, other in ((f, o) for f in range(WIDTH) for o in scans if o != own):
            columns = (first + torch.arange(16)) % WIDTH
            is_own, is_other = (
                ((features[..., columns] == crop).all(0) & (classes[:, columns] == target)).all(
                    axis
                )
                for features, classes in (wholes[own], wholes[other])
            )
            if (is_own | is_other).all():
                shares.append(float((~is_own).float().mean()))
        assert len(shares) == 1 and 0.2 <= shares[0] <= 0.8


def test_pasted_objects_appear_just_where_they_are_in_front(raw):
    config = raw("train.augment={polar_paste: 1, paste_classes: [car]}")
    car = Reader(config).classes.names.index("car")
    images, targets, _ = batch_of(config)
    for own, other in ((0, 1), (1, 0)):
        (mine, my_classes), (theirs, their_classes) = whole(config, own), whole(config, other)
        pasted = (their_classes == car) & ((theirs[0] < mine[0]) | (mine[0] == 0))
        assert pasted.any()
        assert torch.equal(images[own], theirs.where(pasted, mine))
        assert torch.equal(targets[own], their_classes.where(pasted, my_classes))


@pytest.fixture
def reads(monkeypatch):
    read, plain = [], Reader.cloud
    monkeypatch.setattr(Reader, "cloud", lambda own, ref, **_: read.append(ref) or plain(own, ref))
    return read


def test_only_a_pass_of_one_scan_reads_another_to_mix_with(small, reads):
    assert len(batch_of(small, (0, 1)).images) == len(reads) == 2
    reads.clear()
    mixed = [batch_of(small, (0,), position).images for position in range(6)]
    assert {len(images) for images in mixed} == {1} and len(set(reads)) > 2


@pytest.mark.parametrize("setting", ["train.augment.jitter=0.01", "dataset.sensor.fov_left=90"])
def test_a_small_set_is_read_once_and_that_changes_no_sample(small, reads, monkeypatch, setting):
    config = small.changed(["train.augment={polar_paste: 0.5, beam_drop: 0.2}", setting])

    def batches():
        reads.clear()
        source = samples.TrainingSamples(config, find_scans(config.data, "train"))
        return [source.batch(MicroBatch(0, (p, p + 1), (0, 1), 2, 1))[:2] for p in range(0, 8, 2)]

    kept = batches()
    assert len(reads) == 2
    monkeypatch.setattr(samples, "KEPT_BYTES", 0)
    torch.testing.assert_close(batches(), kept, atol=0, rtol=0)
    assert len(reads) == 8


def test_a_scan_without_points_gives_empty_crops(own_streets):
    config = load_config("res", own_streets, [SIZE, "train.augment.probability=1"])
    refs = find_scans(config.data, "train")
    refs[0].scan.write_bytes(np.zeros(4, np.float32).tobytes())
    refs[0].label.write_bytes(np.zeros(1, np.uint32).tobytes())
    images, targets, _ = batch_of(config, (0, 1))
    assert not images[0].any() and not targets[0].any() and images[1].any()


def test_pasted_objects_change_only_their_own_pixels_and_follow_from_the_seed(small):
    plain = small.changed(["train.augment={probability: 0, polar_swap: 0, laser_mix: 0}"])
    pasting = plain.changed(["train.augment={objects: 8, paste_classes: [car]}"])
    before, after, again = (batch_of(config) for config in (plain, pasting, pasting))
    assert torch.equal(after.images, again.images)
    changed = after.images[:, 0] != before.images[:, 0]
    assert changed.flatten(1).any(1).all()
    classes, is_empty = Reader(small).classes, ~after.images.any(1)
    assert (after.targets[changed & ~is_empty] == classes.names.index("car")).all()
    assert (changed & is_empty).any() and (after.targets[is_empty] == classes.void).all()
    assert torch.equal(after.targets[~changed], before.targets[~changed])
