"""From a cloud's fields to labels, obstacles and objects, with the checks that `predict` makes."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from rangeseg_ros.drift import MIN_RETURNS, Profile, drift, profile_of_points
from rangeseg_ros.geometry import heights_above_ground
from rangeseg_ros.ground import fit_ground, levelling
from rangeseg_ros.model import open_model
from rangeseg_ros.model_input import calibrated, model_input, rotation
from rangeseg_ros.objects import Found, find_objects

# In metres. By the geometry alone, whatever stands higher above the ground is an obstacle.
RISE = 0.12


class Perceived(NamedTuple):
    """What a cloud of N points shows. A point that is neither obstacle nor ground is no return."""

    labels: np.ndarray  # (N,)
    confidence: np.ndarray  # (N,)
    is_obstacle: np.ndarray  # (N,)
    is_ground: np.ndarray  # (N,)
    objects: list[Found]
    faults: list[str]  # the ways in which the cloud is unlike the training data


class Perception:
    """All that it knows of the sensor and the classes comes from the model's metadata."""

    def __init__(self, path: str, threads: int) -> None:
        self.session, self.about = open_model(path, threads)
        about, keys = self.about, self.about["sensor"]
        outputs = {output.name for output in self.session.get_outputs()}
        if "confidence" not in outputs:
            raise ValueError(f"{path} gives no confidence. Export the model again.")
        self.outputs = [name for name in ("labels", "confidence", "obstacle") if name in outputs]
        self.trained = about.get("rangeseg", {}).get("profile", {})
        self.latest: Profile = {}

        features = keys.get("features", ["range", "x", "y", "z", "intensity"])
        self.sensor = SimpleNamespace(**{"xyz_scale": 1} | keys | {"features": features})
        self.sensor.mount = SimpleNamespace(**keys["mount"])
        self.sensor.rows_are_given = keys["rows"] in ("ring", "unfold")
        self.sensor.means = dict(zip(features, keys["img_means"], strict=True))
        self.sensor.stds = dict(zip(features, keys["img_stds"], strict=True))
        self.fields = [name for name in about["columns"][4:] if name in features]

        count = len(about["class_ids"])
        self.class_of_id = np.full(2**16, count)
        self.class_of_id[about["class_ids"]] = range(count)
        unnamed = [*about.get("ground_classes", ()), *about["ignored_classes"], count]
        self.is_named = ~np.isin(range(count + 1), unnamed)
        self.sizes = {c: size for c, size in enumerate(about.get("object_sizes", ())) if size}

    def __call__(self, fields: dict[str, np.ndarray], *, with_objects: bool) -> Perceived:
        """Perceive a cloud, whose values (N,) are given by their names in lower case."""
        cloud = calibrated(fields, self.about["sensor"])
        points = model_input(fields, self.about, cloud)
        labels, confidence, *of_model = self.session.run(self.outputs, {"points": points})
        faults = self._faults(points, cloud.xyz, cloud.valid)
        classes, up = self.class_of_id.take(labels), self.about["sensor"].get("up", (0, 0, 1))
        if of_model and not faults:
            is_obstacle, sizes, is_named = of_model[0], self.sizes, self.is_named.take(classes)
        else:
            is_obstacle, up = _by_geometry(cloud.xyz, cloud.returned)
            sizes, is_named = {}, np.zeros(len(labels), bool)

        objects = []
        if with_objects and not faults:
            turn = rotation(*np.radians(levelling(np.array(up, float))))
            back = rotation(*np.radians(self.sensor.mount.rotation)).T / self.sensor.xyz_scale
            to_input = np.c_[back @ turn.T, -back @ self.sensor.mount.translation]
            xyz = np.einsum("ij,jn->in", turn.astype("f4"), cloud.xyz) if any(up[:2]) else cloud.xyz
            objects = find_objects(xyz, classes, confidence, is_obstacle, is_named, sizes, to_input)
        is_ground = cloud.returned & ~is_obstacle
        return Perceived(labels, confidence, is_obstacle, is_ground, objects, faults)

    def _faults(self, points: np.ndarray, xyz: np.ndarray, valid: np.ndarray) -> list[str]:
        if np.count_nonzero(valid) < MIN_RETURNS:
            return [f"it has only {np.count_nonzero(valid)} returns"]
        further = [points[:, self.about["columns"].index(name)] for name in self.fields]
        values = np.array([*xyz, points[:, 3] * self.sensor.intensity_scale, *further])
        values[3:][~np.isfinite(values[3:])] = 0
        self.latest = profile_of_points(values, valid, self.fields, self.sensor, self.latest)
        return [finding.text for finding in drift(self.latest, self.trained, self.sensor)]


def _by_geometry(xyz: np.ndarray, returned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mask the returns (3, N) that stand above the ground, and return that with the way up (3,).

    Where no ground is found, all are obstacles.
    """
    returns, is_obstacle = xyz[:, returned], returned.copy()
    if not (returns.size and (ground := fit_ground(returns))):
        return is_obstacle, np.array([0, 0, 1.0])
    turn = rotation(*np.radians(levelling(ground.up))).astype("f4")
    upright = np.einsum("ij,jn->in", turn, returns)
    # With no ground in sight below it, a roof or a crown would pass for the ground itself.
    is_high = upright[2] + ground.depth > 0.5 + 0.1 * np.hypot(upright[0], upright[1])
    is_obstacle[returned] = is_high | (heights_above_ground(upright) > RISE)
    return is_obstacle, ground.up
