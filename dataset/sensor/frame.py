"""Finding the sensor's pose, where the files are in a vehicle's frame or a levelled one.

Only in the sensor's own frame does each beam keep one elevation, so the search goes by that.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from rangeseg.config.sensor import Mount
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.sensor.beams import beam_tables, median_elevations, sharpness
from rangeseg.dataset.sensor.ground import Ground, angle_between, levelling
from rangeseg.dataset.sensor.rays import SAME_RAY, directions

SAMPLE_POINTS = 12_000
# Another frame must be sharper than that of the files by this much.
MIN_GAIN = 0.3
# No frame is sought for beams that are this sharp already.
SHARP = 1.2
USUAL_HEIGHT = 1.8  # of a sensor above the ground, in metres
Z_AXIS = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class SensorPose:
    """A sensor's pose in the files' frame."""

    axis: np.ndarray  # (3,), round which it turns
    origin: np.ndarray  # (3,), in metres

    def elevations(self, xyz: np.ndarray) -> np.ndarray:
        offsets = xyz - self.origin[:, None]
        sines = self.axis @ offsets / (np.sqrt((offsets * offsets).sum(0)) + 1e-9)
        return np.degrees(np.arcsin(sines.clip(-1, 1)))

    def moved(self, change: np.ndarray) -> "SensorPose":
        """Return this pose changed by `change` (5,): two tilts in degrees, a shift in metres."""
        tilted = rotation(*levelling(self.axis)).T @ [*np.radians(change[:2]), 1]
        return SensorPose(tilted / np.linalg.norm(tilted), self.origin + change[2:])

    def mount(self) -> Mount:
        # Adding 0 turns a rounded -0.0 into 0.0.
        angles = np.round(levelling(self.axis), 2) + 0
        shift = np.round(-rotation(*angles) @ self.origin, 3) + 0
        return Mount(rotation=tuple(angles.tolist()), translation=tuple(shift.tolist()))


AT_ORIGIN = SensorPose(Z_AXIS, np.zeros(3))


def _sample(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:SAMPLE_POINTS]


def frame_of_rings(xyz: np.ndarray, ring: np.ndarray, ground: Ground | None) -> SensorPose:
    """Fit the sensor's pose, from which each ring's points (3, N) have one elevation.

    The fit is by Gauss-Newton, and starts from the `ground`'s normal if that is known.
    """
    chosen = _sample(len(ring))
    xyz = xyz[:, chosen]
    _, ring_index = np.unique(ring[chosen], return_inverse=True)

    def misfit(frame: SensorPose, trust: np.ndarray) -> np.ndarray:
        """Return each point's height above the best cone of its ring, in metres."""
        offsets = xyz - frame.origin[:, None]
        height = frame.axis @ offsets
        radius = np.sqrt(np.maximum((offsets * offsets).sum(0) - height**2, 0))
        products = np.bincount(ring_index, trust * height * radius)
        slopes = products / np.bincount(ring_index, trust * radius**2)
        return height - slopes[ring_index] * radius

    def fitted(frame: SensorPose) -> SensorPose:
        trust = np.ones(len(ring_index))
        for _ in range(30):
            errors = misfit(frame, trust)
            nudged = [misfit(frame.moved(1e-4 * unit), trust) for unit in np.eye(5)]
            jacobian = (np.array(nudged) - errors).T / 1e-4
            weights = np.sqrt(trust)
            step = np.linalg.lstsq(jacobian * weights[:, None], -errors * weights, 1e-6)[0]
            frame = frame.moved(step)
            trust = 1 / (1 + (errors / (3 * np.median(np.abs(errors)) + 1e-6)) ** 2)
        return frame

    def spread(frame: SensorPose) -> float:
        """Return the points' mean deviation from their rings' elevations, in degrees."""
        return float(median_elevations(frame.elevations(xyz), ring_index)[2].mean())

    # Seen from the ground, the ground's rings are all level. So a second fit starts above it.
    up = ground.up if ground else Z_AXIS
    frames = [fitted(SensorPose(up, height * up)) for height in (0, USUAL_HEIGHT)]
    return _without_noise(min(frames, key=spread))


def frame_of_beams(scans: list[np.ndarray], ground: Ground | None) -> SensorPose | None:
    """Search for a pose from which the scans (3, N) show much sharper beams; None if none does."""
    xyz = np.hstack(scans)
    distance = directions(xyz)[2]
    xyz = xyz[:, distance > min(2.5, np.median(distance))]
    xyz = xyz[:, _sample(xyz.shape[1])]
    if xyz.shape[1] < 500 or (at_origin := sharpness(AT_ORIGIN.elevations(xyz))) > SHARP:
        return None
    axes = [Z_AXIS, _axis_along_beams(scans[0])]
    if ground:
        axes.append(ground.up * np.sign(ground.up[2]))
    guesses = [_best_origin(xyz, axis) for axis in _distinct(axes)]
    frames = [_sharpened(xyz, guess) for guess in guesses]
    best = _without_noise(max(frames, key=lambda frame: sharpness(frame.elevations(xyz))))
    moved = angle_between(best.axis, Z_AXIS) > 0 or best.origin.any()
    elevations = best.elevations(xyz)
    if moved and sharpness(elevations) > at_origin + MIN_GAIN and beam_tables(elevations):
        return best
    return None


def _distinct(axes: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for axis in axes:
        if all(angle_between(axis, other) > 0.3 for other in kept):
            kept.append(axis)
    return kept


def _axis_along_beams(xyz: np.ndarray) -> np.ndarray:
    """Estimate the axis round which the sensor turns, from the steps between neighbouring rays.

    A ray's nearest neighbour is mostly of its own beam, and so at a right angle to the axis.
    """
    units = xyz / np.linalg.norm(xyz, axis=0)
    some = units[:, _sample(units.shape[1])[:300]].T
    gaps, nearest = scipy.spatial.KDTree(units.T).query(some, 8)
    # The very nearest are the ray itself, and its further returns.
    first = (gaps > np.radians(SAME_RAY)).argmax(1)
    along = units.T[nearest[np.arange(len(some)), first]] - some
    along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-12
    # Any two steps along beams give the axis. The best guess is the one that most agree with.
    guesses = np.cross(along, np.roll(along, 1, 0))
    guesses /= np.linalg.norm(guesses, axis=1, keepdims=True) + 1e-12
    agreeing = np.abs(guesses @ along.T) < 0.03
    votes = np.where(np.abs(guesses[:, 2]) > 0.3, agreeing.sum(1), 0)
    inliers = along[agreeing[votes.argmax()]]
    axis = np.linalg.eigh(inliers.T @ inliers)[1][:, 0]
    return axis if axis[2] > 0 else -axis


def _best_origin(xyz: np.ndarray, axis: np.ndarray) -> SensorPose:
    """Try heights of the sensor along `axis`, and return the pose with the sharpest beams."""
    frames = [SensorPose(axis, height * axis) for height in np.arange(-10, 51) * 0.06]
    return max(frames, key=lambda frame: sharpness(frame.elevations(xyz), 0.15))


def _sharpened(xyz: np.ndarray, frame: SensorPose) -> SensorPose:
    """Refine a pose by hill climbing on its beams' sharpness, in ever smaller steps."""
    for blur in (0.3, 0.15, 0.08, 0.04, 0.02):
        steps = np.diag(blur * np.array([1, 1, 0.8, 0.8, 0.15]))
        steps = np.vstack([steps, -steps, steps / 3, -steps / 3])
        best = sharpness(frame.elevations(xyz), blur)
        for _ in range(12):
            reached = best
            for step in steps:
                trial = frame.moved(step)
                if (score := sharpness(trial.elevations(xyz), blur)) > best:
                    frame, best = trial, score
            if best < reached + 1e-3:
                break
    return frame


def _without_noise(frame: SensorPose) -> SensorPose:
    """Return the pose without a tilt or a shift so small that it is only the fit's error."""
    axis = frame.axis if angle_between(frame.axis, Z_AXIS) > 0.05 else Z_AXIS
    origin = frame.origin if np.linalg.norm(frame.origin) > 0.25 else np.zeros(3)
    return SensorPose(axis, origin)
