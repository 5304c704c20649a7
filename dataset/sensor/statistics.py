"""Exact statistics of a split in one pass and constant memory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.common.streams import cores, in_threads, progress, spread
from rangeseg.config.load import Config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.beam_rows import SAMPLE_POINTS, elevations, sample_of
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.image.features import file_fields
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.image.rows import ON_WRONG_RINGS
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.beams import median_elevations
from rangeseg.dataset.sensor.drift import Profile, profile_of_points, without_wild

# Enough for means and stds that a network cannot tell from those of all scans.
SAMPLE_SCANS = 200
BEAM_SCANS = 16
CONTENT_SCANS = 2000  # the classes' shares are measured on so many
# Further from 0 than this many stds, the 32 bits of a value leave it few distinct levels.
MAX_MEAN_IN_STDS = 1e4


def profile_of(cloud: Cloud, sensor: Sensor, earlier: Profile | None = None) -> Profile:
    """Return the figures by which `drift` compares a scan with others."""
    points, valid = cloud.points.numpy(), cloud.valid.numpy()
    return profile_of_points(points, valid, file_fields(sensor), sensor, earlier)


def feature_values(cloud: Cloud, sensor: Sensor) -> list[np.ndarray]:
    """Return each feature's values: at all returns or, if it is derived, at occupied pixels."""
    x, y, z, *fields = cloud.points.numpy()[:, cloud.valid.numpy()].astype(np.float64)
    values = {"range": np.sqrt(x * x + y * y + z * z), "x": x, "y": y, "z": z}
    for name, field in zip(["intensity", *file_fields(sensor)], fields, strict=True):
        values[name] = without_wild(field)
    if derived := [name for name in sensor.features if name not in values]:
        image = project(cloud, sensor)
        for name in derived:
            pixels = image.feature(name)[image.occupied].double().numpy()
            values[name] = pixels[np.isfinite(pixels)]
    return [values[name] for name in sensor.features]


@dataclass(frozen=True)
class Statistics:
    """The moments of each feature (F,), and the returns by class (C,)."""

    points: int  # returns
    counts: np.ndarray  # the values that each feature had
    mean: np.ndarray
    squares: np.ndarray  # summed squared deviations from the mean
    classes: np.ndarray

    @classmethod
    def of(cls, cloud: Cloud, sensor: Sensor, class_count: int) -> Self:
        features = feature_values(cloud, sensor)
        counts = np.array([len(values) for values in features])
        mean = np.array([values.sum() for values in features]) / np.maximum(counts, 1)
        squares = np.array([np.square(v - m).sum() for v, m in zip(features, mean, strict=True)])
        valid = cloud.valid.numpy()
        labels = np.zeros(0, int) if cloud.classes is None else cloud.classes.numpy()[valid]
        classes = np.bincount(labels, minlength=class_count)[:class_count]
        return cls(int(valid.sum()), counts, mean, squares, classes)

    def __add__(self, other: Self) -> Self:
        # Chan's pairwise update, which stays accurate where a sum of squares would cancel.
        counts = self.counts + other.counts
        step = other.mean - self.mean
        share_of_other = other.counts / np.maximum(counts, 1)
        return type(self)(
            points=self.points + other.points,
            counts=counts,
            mean=self.mean + step * share_of_other,
            squares=self.squares + other.squares + step**2 * self.counts * share_of_other,
            classes=self.classes + other.classes,
        )

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.counts, 1))

    @property
    def shares(self) -> np.ndarray:
        return self.classes / max(1, self.classes.sum())

    def sensor_keys(self) -> dict[str, list[float]]:
        """Return `img_means` and `img_stds`. A constant channel gets a std of 1, not of 0."""
        std = np.where(self.std > 1e-12, self.std, 1)
        return {"img_means": _rounded(self.mean), "img_stds": _rounded(std)}

    def useless_fields(self, sensor: Sensor) -> list[str]:
        """Return a warning on each feature from the files that is all but constant."""
        findings = []
        for name, mean, std in zip(sensor.features, self.mean, self.std, strict=True):
            if name in file_fields(sensor) and std * MAX_MEAN_IN_STDS <= abs(mean):
                findings.append(
                    f"the feature '{name}' is about {mean:.6g} at every point, so it tells the "
                    "network nothing. If it is a time, count it from the start of each scan."
                )
        return findings


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def measure(reader: Reader, refs: Sequence[ScanRef], *, labelled: bool = True) -> Statistics:
    def one(ref: ScanRef) -> Statistics:
        cloud = reader.cloud(ref, labelled=labelled)
        return Statistics.of(cloud, reader.sensor, reader.classes.count)

    return reduce(add, progress(in_threads(one, refs, cores()), len(refs), "measuring"))


def _row_elevations(cloud: Cloud, height: int) -> np.ndarray:
    """Return the median elevation (height,) of each row, which is NaN for an empty one."""
    sample = sample_of(cloud.valid.numpy(), 8 * SAMPLE_POINTS)
    rows = np.asarray(cloud.rows)[sample].astype(int)
    heard, medians, _ = median_elevations(elevations(cloud.points.numpy()[:3, sample]), rows)
    table = np.full(height, np.nan)
    table[heard] = medians
    return table


def with_measured_beams(config: Config, refs: list[ScanRef]) -> tuple[Config, list[str]]:
    """Return `config` with measured beam elevations if rows come with the scans, and warnings.

    A later scan whose rings or order are wrong gets its rows from these.
    """
    sensor = config.sensor
    if not sensor.rows_are_given or sensor.knows_beams:
        return config, []
    height, reader, clouds = sensor.img_prop.height, Reader(config), []
    for ref in spread(refs, BEAM_SCANS):
        with suppress(UserError):  # the table may be just what this scan needs
            clouds.append(reader.cloud(ref, labelled=False))
    if not (clouds := [cloud for cloud in clouds if cloud.valid.any()]):
        return config, []
    sound = [cloud for cloud in clouds if not cloud.rows_were_wrong]
    tables = [_row_elevations(cloud, height) for cloud in sound or clouds]
    notes = []
    if sensor.rows == "ring" and len(sound) < len(clouds):
        notes.append(f"warning: {ON_WRONG_RINGS.format(sensor.ring_field)}")
    heard = np.flatnonzero(np.isfinite(tables).any(0))
    if len(heard) < 2:
        return config, []
    beams = np.interp(range(height), heard, np.nanmedian(np.array(tables)[:, heard], 0))
    # Silent beams at the top or the bottom go on at the usual spacing.
    beyond = np.arange(height) - np.arange(height).clip(heard[0], heard[-1])
    beams += beyond * (beams[-1] - beams[0]) / (heard[-1] - heard[0])
    table = np.sort(beams)[::-1].clip(-90, 90).round(3).tolist()
    return config.changed({"dataset.sensor.beams": table}), notes


def with_measured_features(config: Config, refs: list[ScanRef]) -> tuple[Config, list[str]]:
    """Return `config` with the means and stds measured that it lacks, and lines for the log."""
    sensor = config.sensor
    if not sensor.unmeasured:
        return config, []
    sample = spread(refs, SAMPLE_SCANS)
    statistics = measure(Reader(config), sample, labelled=False)
    measured, given = statistics.sensor_keys(), len(sensor.img_means)
    means = [*sensor.img_means, *measured["img_means"][given:]]
    stds = [*sensor.img_stds, *measured["img_stds"][given:]]
    names = ", ".join(sensor.unmeasured) if given else "all features"
    notes = [f"mean and std of {names}: measured on {len(sample)} training scans"]
    notes += [f"warning: {finding}" for finding in statistics.useless_fields(sensor)]
    return config.with_statistics(means, stds), notes


def with_class_shares(config: Config, refs: list[ScanRef]) -> tuple[Config, list[str]]:
    """Return `config` with the classes' shares measured if it lacks them, and lines for the log."""
    if config.data.content:
        return config, []
    reader, sample = Reader(config), spread(refs, CONTENT_SCANS)
    counts = reader.class_counts(sample).sum(0)
    if not counts[reader.classes.scored].any():
        raise UserError("split.train has no point of a class that is not ignored.")
    note = f"class shares: measured on {len(sample)} training scans"
    return config.with_data(content=reader.classes.content(counts)), [note]
