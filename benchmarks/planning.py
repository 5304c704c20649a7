"""Obstacles beside Patchwork++ (`pip install pypatchworkpp`), and objects, on the test places.

KITTI and NUSCENES are models that were trained on the other places of kitti-90 and nuscenes-199.
Boxes are cast into the scans, on free road 5 to 12 m away. Cells of 20 cm between 3 and 20 m are
*missed* if they hold an obstacle and none is reported, and *blocked* if they are paved and one is.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks import runs
from benchmarks.runs import SETS
from benchmarks.transfer import COARSE, Frame, frames
from rangeseg import Segmenter, evaluate
from rangeseg.common.text import table
from rangeseg.config.load import load_config
from rangeseg.dataset.simulate.rays import Solid, distances

# A box, a person who lies, a bag and a pallet, in metres.
THINGS = ((0.5, 0.5, 0.3), (1.7, 0.5, 0.3), (0.35, 0.25, 0.25), (1.2, 0.8, 0.15))
# By the number of a scan's columns. Low plants, and points without a class, may be either.
ROAD, TERRAIN, UNSURE = {4: 40, 5: 24}, {4: 72, 5: 27}, {4: [0, 1, 70], 5: [0, 1, 30, 31]}
OBJECTS = {"kitti-90": ("car", "person"), "nuscenes-199": ("car", "pedestrian")}
Judge = Callable[[np.ndarray], np.ndarray]


def patchwork(points: np.ndarray) -> np.ndarray:
    import pypatchworkpp

    keys = pypatchworkpp.Parameters()
    keys.sensor_height, keys.enable_RNR = 1.73 if points.shape[1] == 4 else 1.84, False
    (finder := pypatchworkpp.patchworkpp(keys)).estimateGround(points[:, :4].astype(float))
    is_obstacle = np.ones(len(points), bool)
    is_obstacle[finder.getGroundIndices()] = False
    return is_obstacle


def is_found(
    judge: Judge, frame: Frame, size: tuple[float, ...], rng: np.random.Generator
) -> list[bool]:
    """Put a thing on the road, and tell whether most of it is an obstacle, if it has a place."""
    (points, ids), ranges = frame, np.linalg.norm(frame[0][:, :3], axis=1) + 1e-6
    is_road, away = ids == ROAD[points.shape[1]], np.hypot(*points[:, :2].T)
    for foot in rng.permutation(points[is_road & (away > 5) & (away < 12), :3])[:10]:
        if is_road[np.hypot(*(points[:, :2] - foot[:2]).T) < 1.5].all():
            centre, half = np.add(foot, (0, 0, size[2] / 2)), np.divide(size, 2)
            box = Solid("box", centre, half, 0, 0, yaw=rng.uniform(0, 180))
            to_box = distances(box, np.zeros(3), points[:, :3] / ranges[:, None])
            is_hit, changed = to_box < ranges, points.copy()
            changed[is_hit, :3] *= (to_box / ranges)[is_hit, None]
            changed[is_hit, 3] = rng.choice(points[:, 3])
            if (is_upper := is_hit & (changed[:, 2] > foot[2] + 0.08)).sum() >= 5:
                return [judge(changed)[is_upper].mean() > 0.5]
    return []


def obstacle_scores(judge: Judge, scans: list[Frame]) -> list[str]:
    rng, found, missed, blocked = np.random.default_rng(0), [], [], []
    for points, ids in scans:
        width, away = points.shape[1], np.hypot(*points[:, :2].T)
        near = (away > 3) & (away < 20) & (points[:, 2] < 0.3) & ~np.isin(ids, UNSURE[width])
        cells = np.unique(np.floor(points[near, :2] / 0.2) @ (1000, 1), return_inverse=True)[1]
        stands = ~np.isin(ids, COARSE["ground"][width == 5])
        reported, has_obstacle, is_unpaved = (
            np.bincount(cells, mask[near]) > 0
            for mask in (judge(points), stands, stands | (ids == TERRAIN[width]))
        )
        missed += (~reported[has_obstacle]).tolist()
        blocked.append(reported[~is_unpaved].sum())
        found += [hit for size in THINGS for hit in is_found(judge, (points, ids), size, rng)]
    return [f"{fmean(found):.0%}", f"{fmean(missed):.1%}", f"{fmean(blocked):.0f}"]


def with_instances(root: Path, places: list[int], objects: Path, folder: Path) -> None:
    """Link the places into `folder`, with instance ids. Their classes alone are its `true`."""
    for sequence in (f"sequences/{place:02d}" for place in places):
        for name in (f"{sequence}/labels", f"true/{sequence}/predictions"):
            (folder / name).mkdir(parents=True)
        (folder / sequence / "velodyne").symlink_to(root / sequence / "velodyne")
        for path in (root / sequence / "labels").iterdir():
            values = np.fromfile(path, "<u4")
            (values & 0xFFFF).tofile(folder / "true" / sequence / "predictions" / path.name)
            if root.name == "nuscenes-199":
                numbers = np.load(objects / f"{sequence[-2:]}.npz")[f"instances/{path.stem}"]
                # A tenth of the objects' points lie in no box, and are left out.
                is_thing = np.isin(values, [*COARSE["vehicle"][1], *COARSE["person"][1]])
                values = np.where(
                    is_thing & (numbers == 0), 0, values | numbers.astype("<u4") << 16
                )
            values.astype("<u4").tofile(folder / sequence / "labels" / path.name)


def object_scores(
    name: str, root: Path, model: Path, places: list[int], data: Path
) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        with_instances(root, places, data / "nuscenes-objects", Path(folder))
        columns = load_config(model / "arch.yaml", model / "data.yaml").sensor.columns
        overrides = {"split.valid": places, "dataset.sensor.columns": columns}
        keys = {"root": folder, "overrides": overrides}
        sources = {"true classes": Path(folder, "true"), "the model's": model}
        scores = {
            how: evaluate(source, data=model / "data.yaml", **keys)
            for how, source in sources.items()
        }
    return [
        [name, how, *(f"{each['panoptic']['by_class'][c]:.3f}" for c in OBJECTS[name])]
        for how, each in scores.items()
    ]


def object_milliseconds(segmenter: Segmenter, scans: list[Frame]) -> float:
    def seconds(function: Callable[[np.ndarray], object], points: np.ndarray) -> float:
        began = time.perf_counter()
        function(points)
        return time.perf_counter() - began

    return 1000 * median(
        seconds(segmenter.objects, p) - seconds(segmenter.obstacles, p) for p, _ in scans * 3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", type=Path, nargs=2, metavar=("KITTI NUSCENES"), help="run folders"
    )
    parser.add_argument("--data", type=Path, default=runs.DATA, help="holds the data sets")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/transfer"))
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    of_obstacles, of_objects = [], []
    for name, model in zip(OBJECTS, flags.models, strict=True):
        root, places = runs.unpacked(name, flags.data, flags.output.resolve()), SETS[name].folds[-1]
        scans, segmenter = list(frames(root, places, every=2)), Segmenter.load(model)
        judges = {"Patchwork++": patchwork, "the model": segmenter.obstacles}
        judges["starter"] = Segmenter.load("starter").obstacles
        of_obstacles += [
            [name, who, *obstacle_scores(judge, scans)] for who, judge in judges.items()
        ]
        of_objects += object_scores(name, root, model, places, flags.data)
        print(f"{name}: objects add {object_milliseconds(segmenter, scans):.1f} ms")
    print(table(("", "", "things found", "cells missed", "cells blocked"), of_obstacles))
    print(table(("", "panoptic quality from", "cars", "people"), of_objects))


if __name__ == "__main__":
    main()
