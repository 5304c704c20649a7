"""What obstacles need of the training scans: the ground classes, and the carrier's body."""

import numpy as np
import torch

from rangeseg.common.streams import in_threads, spread
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.geometry import heights_above_ground
from rangeseg.dataset.image.cloud import Cloud, beside_body
from rangeseg.dataset.image.surroundings import levelling_matrix
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.body import find_body, on_body

SCANS, POINTS_EACH = 16, 30_000
# A class is ground if it has so many points, and this share lies within so many metres of it.
MIN_POINTS, LOW_SHARE, LOW = 200, 0.6, 0.1
# What stays beside the sensor is no body if more than this share of it has a class.
MAX_LABELLED = 0.05


def with_ground_and_body(config: Config, refs: list[ScanRef]) -> tuple[Config, list[str]]:
    """Return `config` with both measured where it leaves them open, and lines for the log."""
    reader, notes = Reader(config), []
    clouds = list(in_threads(reader.cloud, spread(refs, SCANS)))
    if config.sensor.body is None:
        body = _body(clouds, reader.classes)
        config = config.changed({"dataset.sensor.body": body})
        notes += [on_body(body)] if body else []

    counts, count = np.zeros((2, reader.classes.count + 1)), reader.classes.count
    for cloud in clouds:
        kept = np.flatnonzero(cloud.valid.numpy())[:: 1 + len(cloud.valid) // POINTS_EACH | 1]
        xyz = levelling_matrix(config.sensor) @ cloud.points.numpy()[:3, kept]
        classes, is_low = cloud.truth.numpy()[kept], heights_above_ground(xyz) < LOW
        counts += [np.bincount(classes, weights, count + 1) for weights in (None, is_low)]
    is_ground = (counts[0] >= MIN_POINTS) & (counts[1] > LOW_SHARE * counts[0])
    is_ground[list(reader.classes.sizes)] = False  # objects may be flat, but are never free
    entries = [
        entry.found_ground(True) if is_ground[c] and not entry.ignore else entry
        for c, entry in enumerate(config.data.classes)
    ]
    config = config.with_data(classes=entries)
    found = ClassMap(config.data)
    names = ", ".join(np.array(found.names)[found.is_ground]) or "none, so all is an obstacle"
    return config, [*notes, f"ground classes: {names}"]


def _body(clouds: list[Cloud], classes: ClassMap) -> list[list[float]]:
    """Return the carrier's boxes, unless the labels give the points in them a class."""
    returns = [(c.points[:3, c.returned], c.truth[c.returned]) for c in clouds]
    if not (body := find_body([xyz.numpy() for xyz, _ in returns])):
        return []
    inside = torch.cat([truth[~beside_body(xyz, body)] for xyz, truth in returns])
    return body if np.isin(inside, classes.scored).mean() <= MAX_LABELLED else []
