"""Surveys a few scans for the keys of `dataset.sensor`, and describes what was found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.sensor import Mount, Sensor
from rangeseg.dataset.formats.records import GRID_FIELDS
from rangeseg.dataset.image.beam_rows import rows_by_elevation, runs_of
from rangeseg.dataset.image.cloud import beside_body, rotation, to_cloud
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor import beams as beam_finding
from rangeseg.dataset.sensor import image_size as sizing
from rangeseg.dataset.sensor.body import find_body, on_body
from rangeseg.dataset.sensor.frame import AT_ORIGIN, SensorPose, frame_of_beams, frame_of_rings
from rangeseg.dataset.sensor.ground import MAX_TILT, MIN_DEPTH, Ground, fit_ground, written
from rangeseg.dataset.sensor.image_size import Image, Rays, Rows
from rangeseg.dataset.sensor.placeholders import filler_keys
from rangeseg.dataset.sensor.rays import directions, first_returns, occluded_share

RING_FIELDS = ("ring", "channel", "laser_id", "laser_number", "beam", "line", "scan_id")
MIN_RETURNS, MAP_FRAME_SCANS = 100, 3
# Where the scene is far, returns within this many metres may be the vehicle itself.
VEHICLE_RANGE = 1.0
# In degrees. If the ground is tilted by more, so is the sensor.
MAX_STREET_SLOPE = 5
# Rows that hide more of the rays than this, even in an enlarged image, are no beams.
MAX_HIDDEN_BY_BEAMS = 0.2


@dataclass(frozen=True)
class Sample:
    """One scan's returns (n), in file order."""

    source: str
    xyz: np.ndarray  # (3, n), in metres
    rings: dict[str, np.ndarray]  # the fields that could be a ring, (n,) each
    ring_numbers: dict[str, list[int]]  # their values in all slots, no-returns too

    def where(self, kept: np.ndarray) -> "Sample":
        rings = {name: ring[kept] for name, ring in self.rings.items()}
        return Sample(self.source, self.xyz[:, kept], rings, self.ring_numbers)

    def mounted(self, mount: Mount) -> "Sample":
        xyz = rotation(*mount.rotation) @ self.xyz + np.array(mount.translation)[:, None]
        return Sample(self.source, xyz, self.rings, self.ring_numbers)


@dataclass
class Survey:
    """The sensor's keys that a survey has found, with sentences for the user."""

    keys: dict[str, Any] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hidden_by_design: float = 0  # the share of the rays that an image without beams hides


def survey(scans: dict[str, Scan], given: Sensor) -> Survey:
    """Estimate a sensor's mount, beams, field of view and image size from a few scans.

    A mount, range limits and dummy points for missing returns that `given` states are kept.
    """
    result = Survey()
    if not (given.fillers or given.filler_range):
        result.keys |= filler_keys([scan.xyz for scan in scans.values()])
        result.findings += [f"{key}: {value} marks no return" for key, value in result.keys.items()]
    samples = _samples(scans, given.model_copy(update={"rows": "angle", **result.keys}))
    if given.mount == Mount():
        samples = _in_sensor_frame(samples, result)
    for sample in samples:
        refuse_map_frame(sample.xyz, sample.source)

    if given.body is None and (body := find_body([sample.xyz for sample in samples])):
        result.keys["body"] = body
        result.findings.append(on_body(body))
        samples = [s.where(beside_body(torch.from_numpy(s.xyz), body).numpy()) for s in samples]

    image, rays = _best_image(samples, given, result)
    result.keys |= {**image.rows.keys, "fov_left": rays.left, "fov_right": rays.right}
    result.keys["img_prop"] = {"width": image.width, "height": image.rows.height}
    result.hidden_by_design = 0 if image.rows.are_beams else image.hidden
    step = f", {image.step:.3g} degrees between a beam's rays" if image.step else ""
    result.findings.insert(0, f"{image.rows.kind}{step}")
    if rays.span < 360:
        result.findings.append(f"no returns outside {rays.left:g} to {rays.right:g} degrees")
    views = [sizing.horizontal_view(directions(sample.xyz)[0]) for sample in samples]
    if (widest := max(left - right for left, right in views)) < 0.7 * rays.span:
        result.findings.append(f"each file holds only a part of a turn, about {widest:.0f} degrees")
    return result


def _samples(scans: dict[str, Scan], sensor: Sensor) -> list[Sample]:
    samples = []
    for source, scan in scans.items():
        cloud = to_cloud(scan, sensor, source)
        valid = cloud.valid.numpy()
        rings, numbers = {}, {}
        for name in dict.fromkeys((sensor.ring_field.lower(), *RING_FIELDS, *GRID_FIELDS)):
            values = scan.fields.get(name)
            if values is not None and np.isin(values[valid], range(1024)).all():
                rings[name] = values[valid].astype(int)
                named = np.unique(values)
                numbers[name] = (
                    named[np.isin(named, range(rings[name].max(initial=0) + 32))]
                    .astype(int)
                    .tolist()
                )
        if valid.sum() >= MIN_RETURNS:
            xyz = cloud.points[:3].numpy()[:, valid].astype(float)
            samples.append(Sample(source, xyz, rings, numbers))
    if not samples:
        raise UserError(f"{next(iter(scans))} and the scans beside it have next to no returns.")
    return samples


def refuse_map_frame(xyz: np.ndarray, source: str) -> None:
    """Refuse returns (3, N) in map coordinates, which could not be seen from the origin."""
    if xyz.shape[1] < MIN_RETURNS:
        return
    sample = xyz[:2, :: max(1, xyz.shape[1] // 4096) | 1]
    middle = np.median(sample, axis=1)
    away = float(np.hypot(*middle))
    if away < 3 or away < np.median(np.hypot(*(sample - middle[:, None]))):
        return
    if occluded_share(xyz) > 0.3:
        raise UserError(
            f"{source}: the points lie round a place {away:.0f} m from the origin, and many are "
            "behind others, so they are in map coordinates, in which the sensor moves away from "
            "the origin. A range image needs each scan in the sensor's frame: undo the poses, or "
            "set dataset.sensor.mount for a sensor that stands still."
        )


def check_scans(refs: Sequence[ScanRef], reader: Reader) -> None:
    """Refuse, before any long work, scans with wrong sizes or headers, or in a map's frame."""
    reader.preflight(refs)
    plain = reader.sensor.model_copy(update={"rows": "angle"})
    for ref in spread(list(refs)[::-1], MAP_FRAME_SCANS):  # the last has gone furthest
        try:
            cloud = to_cloud(reader.scan(ref), plain, ref.source)
        except UserError:
            continue  # whoever labels that scan reports it
        refuse_map_frame(cloud.points[:3].numpy().compress(cloud.valid.numpy(), 1), ref.source)


def _far(distance: np.ndarray, least_share: float = 0.5) -> np.ndarray:
    return distance >= min(2.5, np.quantile(distance, 1 - least_share))


def _far_for_rings(samples: Sequence[Sample]) -> np.ndarray:
    """Mask the points that are far enough from the sensor to show their beam's elevation."""
    return _far(np.concatenate([directions(sample.xyz)[2] for sample in samples]), 0.25)


def _ring_names(samples: Sequence[Sample]) -> list[str]:
    return [name for name in samples[0].rings if all(name in s.rings for s in samples)]


def _keeps_to_rings(frame: SensorPose, xyz: np.ndarray, ring: np.ndarray) -> bool:
    return beam_finding.ring_elevations(ring, frame.elevations(xyz)) is not None


def _sensor_frame(samples: Sequence[Sample], ground: Ground | None) -> SensorPose | None:
    """Return the sensor's pose in the files' frame, or None if it is the origin or is unknown."""
    xyz = np.hstack([sample.xyz for sample in samples])
    far = _far_for_rings(samples)
    for name in _ring_names(samples):
        ring = np.concatenate([sample.rings[name] for sample in samples])[far]
        if _keeps_to_rings(AT_ORIGIN, xyz[:, far], ring):
            return None
        frame = frame_of_rings(xyz[:, far], ring, ground)
        if np.linalg.norm(frame.origin) < 10 and _keeps_to_rings(frame, xyz[:, far], ring):
            return frame
    for runs in _runs_in_order(samples):
        run = np.concatenate(runs)[far]
        if beam_finding.falling_runs(run, AT_ORIGIN.elevations(xyz[:, far])) is not None:
            return None
    return frame_of_beams([sample.xyz for sample in samples], ground)


def _in_sensor_frame(samples: list[Sample], result: Survey) -> list[Sample]:
    ground = fit_ground(np.hstack([sample.xyz for sample in samples]))
    found = _sensor_frame(samples, ground)
    limit = occluded_share(samples[0].xyz) + 0.05
    if found and occluded_share(samples[0].mounted(found.mount()).xyz) > limit:
        found = None  # a chance pattern: the sensor cannot have stood there
    frame, cause = found or AT_ORIGIN, "the sensor is upside down"
    if found:
        cause = "the files are not in the sensor's frame"
    if ground and abs(ground.tilt - 90) < 90 - MAX_TILT and abs(frame.axis @ ground.up) < 0.7:
        frame = SensorPose(np.eye(3)[np.abs(ground.up).argmax()], frame.origin)
    if np.abs(frame.axis[:2]).max() > 0.99:
        cause = "another axis than z is upright"
    if ground and ground.up @ frame.axis < 0:
        frame = SensorPose(-frame.axis, frame.origin)
    mount = frame.mount()
    if mount != Mount():
        result.keys["mount"] = {key: list(value) for key, value in mount if any(value)}
        keys = [f"dataset.sensor.mount.{k}={written(v)}" for k, v in result.keys["mount"].items()]
        result.warnings.append(f"{cause}, which takes {' '.join(keys)}")
        samples = [sample.mounted(mount) for sample in samples]
        ground = fit_ground(np.hstack([sample.xyz for sample in samples]))
    if ground and ground.depth > MIN_DEPTH:
        slope = f", tilted by {ground.tilt:.0f} degrees" if ground.tilt > 3 else ""
        result.findings.append(f"the ground is {ground.depth:.2f} m below the sensor{slope}")
        if MAX_STREET_SLOPE < ground.tilt < MAX_TILT:
            result.keys["up"] = (ground.up.round(3) + 0).tolist()
    return samples


def _best_image(samples: list[Sample], given: Sensor, result: Survey) -> tuple[Image, Rays]:
    """Choose the image's rows and width, without the returns within 1 m if they spoil it."""
    distances = [directions(sample.xyz)[2] for sample in samples]
    everything = np.concatenate(distances)
    near_share = float(np.mean(everything < VEHICLE_RANGE))
    image, rays = _image_for(samples)
    if given.min_range or np.median(everything) < 4 or near_share < 0.005:
        return image, rays
    beyond = [s.where(d >= VEHICLE_RANGE) for s, d in zip(samples, distances, strict=True)]
    image_beyond, rays_beyond = _image_for(beyond)
    near_rays = len(rays.scan) - len(rays_beyond.scan)
    extra_hidden = image.hidden * len(rays.scan) - image_beyond.hidden * len(rays_beyond.scan)
    is_harmless = image.pixels <= image_beyond.pixels and extra_hidden < near_rays / 3
    if not image_beyond.rows.are_beams or (image.rows.are_beams and is_harmless):
        return image, rays
    result.keys["min_range"] = VEHICLE_RANGE
    result.findings.append(
        f"{near_share:.1%} of the points are within {VEHICLE_RANGE:g} m and keep to no ray of the "
        "sensor, so min_range leaves them out"
    )
    return image_beyond, rays_beyond


def _image_for(samples: list[Sample]) -> tuple[Image, Rays]:
    kept = [first_returns(sample.xyz) for sample in samples]
    distinct = [sample.where(indices) for sample, indices in zip(samples, kept, strict=True)]
    azimuth, elevation, distance = directions(np.hstack([sample.xyz for sample in distinct]))
    scan = np.repeat(range(len(kept)), [len(indices) for indices in kept])
    rays = Rays(scan, azimuth, elevation, _far(distance), *sizing.horizontal_view(azimuth))

    ways = [
        *_rows_from_fields(rays, distinct, grid=False),
        *_rows_from_beams(rays),
        *_rows_from_fields(rays, distinct, grid=True),
    ]
    natives = [image for rows in ways if (image := sizing.native_image(rays, rows))]
    if not any(image.hidden <= sizing.MAX_HIDDEN for image in natives):
        unfolded = _rows_from_order(rays, samples, kept)
        natives += [image for rows in unfolded if (image := sizing.native_image(rays, rows))]
    if not natives:
        return sizing.image_without_beams(rays), rays

    # The ways are in the order of preference, and a later one must be plainly better.
    least = min(image.hidden for image in natives)
    image = next(image for image in natives if image.hidden <= least + 0.01)
    if image.hidden > sizing.MAX_HIDDEN:
        bottom, top = np.quantile(elevation[rays.far], [0.001, 0.999])
        image = sizing.enlarged(rays, image, top, bottom)
    if image.hidden > MAX_HIDDEN_BY_BEAMS and image.rows.keys["rows"] != "ring":
        return sizing.image_without_beams(rays), rays
    return image, rays


def _rows_from_fields(rays: Rays, samples: list[Sample], *, grid: bool) -> Iterator[Rows]:
    far = _far_for_rings(samples)
    for name in _ring_names(samples):
        if (name in GRID_FIELDS) != grid:
            continue
        ring = np.concatenate([sample.rings[name] for sample in samples])
        # A ring that has only near returns is placed by those.
        used = far | ~np.isin(ring, ring[far])
        elevations = beam_finding.ring_elevations(ring[used], rays.elevation[used])
        if elevations is None or len(elevations) > beam_finding.MAX_BEAMS:
            continue
        named = sorted({number for sample in samples for number in sample.ring_numbers[name]})
        order = beam_finding.with_silent_rings(elevations, named)
        view = sizing.view_keys(max(elevations.values()), min(elevations.values()), len(elevations))
        keys = {"rows": "ring", "ring_field": name, "rings": order, **view}
        row_of = np.zeros(max(order) + 1, np.int64)
        row_of[order] = range(len(order))
        kind = f"{len(order)} beams, numbered by the field '{name}'"
        yield Rows(kind, keys, len(order), row_of[ring])


def _rows_from_beams(rays: Rays) -> Iterator[Rows]:
    """Yield the ways to give rows by elevation, the simplest first: even rows, then beam tables."""
    found = sorted(beam_finding.beam_tables(rays.elevation[rays.far]), key=len)
    # Near points may stray from their beams. If none does, a beam with only those counts too.
    exact = beam_finding.exact_beams(rays.elevation)
    if 0 < len(exact) <= beam_finding.MAX_BEAMS:
        found.insert(0, exact)
    tables = [np.unique(beam_finding.with_silent_beams(beams).round(3)) for beams in found]
    for beams in sorted(tables, key=lambda beams: not beam_finding.evenly_spaced(beams)):
        count = len(beams)
        if beam_finding.evenly_spaced(beams):
            yield sizing.even_rows(rays, beams[-1], beams[0], count, f"{count} evenly spaced beams")
        view = sizing.view_keys(beams[-1], beams[0], count)
        keys = {"rows": "beams", "beams": beams[::-1].tolist(), **view}
        rows = count - 1 - beam_finding.nearest_beam(rays.elevation, beams)
        yield Rows(f"{count} beams, told apart by their elevations", keys, count, rows)


def _runs_in_order(samples: Sequence[Sample]) -> Iterator[list[np.ndarray]]:
    """Number each sample's points (n,) by their beam, if the files hold one after the other.

    KITTI's do. A beam ends straight ahead or, in a part of a turn, where the azimuth steps back.
    Each of these two readings is yielded if it gives a likely number of beams.
    """
    for cut in (False, True):
        runs = [runs_of(s.xyz, np.ones(s.xyz.shape[1], bool), cut=cut).astype(int) for s in samples]
        # A scan that has been cropped, or merged from parts, has fewer or more.
        counts = [run[-1] + 1 for run in runs]
        height = max(counts, key=lambda count: (counts.count(count), count))
        if height <= beam_finding.MAX_BEAMS and np.median(counts) >= 0.9 * height:
            yield [run.clip(max=height - 1) for run in runs]


def _rows_from_order(rays: Rays, samples: list[Sample], kept: list[np.ndarray]) -> Iterator[Rows]:
    """Yield ways to give rows by the points' order, if files hold the beams from the top down."""
    for runs in _runs_in_order(samples):
        rows = np.concatenate([run[index] for run, index in zip(runs, kept, strict=True)])
        middles = beam_finding.falling_runs(rows[rays.far], rays.elevation[rays.far])
        if middles is None:
            continue
        top, bottom = middles.max(), middles.min()
        yield _unfolded(rows, top, bottom, int(max(run[-1] for run in runs)) + 1)

        # Near the sensor, the upper beams may meet only one narrow thing, and so make one run.
        top = max(top, np.quantile(rays.elevation[rays.far], 0.999))
        height = round((top - bottom) / -np.median(np.diff(middles))) + 1
        if len(middles) < height <= beam_finding.MAX_BEAMS:
            beams = np.linspace(top, bottom, height)
            placed = [
                rows_by_elevation(sample.xyz[:, index], run[index], beams, measured=False)[0]
                for sample, run, index in zip(samples, runs, kept, strict=True)
            ]
            yield _unfolded(np.concatenate(placed), top, bottom, height)


def _unfolded(rows: np.ndarray, top: float, bottom: float, height: int) -> Rows:
    keys = {"rows": "unfold", **sizing.view_keys(top, bottom, height)}
    return Rows(f"{height} beams, one after the other in the files", keys, height, rows)


MAX_SCANS = 12
ENOUGH_POINTS = 600_000


def sample_scans(refs: list[ScanRef], sensor: Sensor) -> dict[str, Scan]:
    """Read up to 12 scans that have returns from all over `refs`, and return them by name."""
    plain = sensor.model_copy(update={"rows": "angle"})
    candidates = spread(list(range(len(refs))), 4 * MAX_SCANS)
    # Every eighth first, so that wherever this stops, the sample is spread out.
    indices = [index for start in (0, 4, 2, 6, 1, 3, 5, 7) for index in candidates[start::8]]
    # The first scan's followers come next, since files may hold the parts of a turn by turns.
    order = [refs[index] for index in dict.fromkeys([*range(min(4, len(refs))), *indices])]
    scans: dict[str, Scan] = {}
    for ref in order:
        scan = ref.read(plain)
        if (abs(scan.xyz) > 0).any(1).sum() >= MIN_RETURNS:
            scans[ref.source] = scan
        if len(scans) == MAX_SCANS or (
            len(scans) >= 7 and sum(map(len, scans.values())) > ENOUGH_POINTS
        ):
            break
    if not scans:
        raise UserError(f"{refs[0].source} and the scans beside it have next to no returns.")
    return scans
