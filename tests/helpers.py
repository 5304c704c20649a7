import json
import zlib
from pathlib import Path

import numpy as np
import torch

from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import to_cloud
from rangeseg.dataset.scan import Scan

CHECKOUT = Path(__file__).resolve().parent.parent
SHARED = CHECKOUT.parent / "shared"
TINY = [
    "train.channels=4",
    "train.blocks=[1,1,1,1]",
    "train.batch_size=2",
    "train.max_epochs=1",
    "train.workers=0",
    "train.precision=fp32",
    "dataset.sensor.img_prop={width: 64, height: 16}",
]


def kitti(*settings, root=None):
    """CENet's settings, which do not wrap."""
    return load_config("res", "semantic-kitti", ["dataset.sensor.wrap=false", *settings], root)


def kitti_classes():
    return ClassMap(kitti().data)


def cloud_of(points, sensor):
    points = np.asarray(points, np.float32).reshape(-1, 4)
    return to_cloud(Scan(points[:, :3], points[:, 3]), sensor, "test")


def read_points(path):
    return np.fromfile(path, "<f4").reshape(-1, 4)


def history(run):
    """metrics.jsonl without its timings."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if k != "train_seconds"} for row in rows]


def stored(run, name="last.pt"):
    return torch.load(run / name, weights_only=True)


def same_weights(one, other):
    first, second = stored(one)["state_dict"], stored(other)["state_dict"]
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def reference_weights(shapes):
    """The weights behind the expected network outputs, which follow from each key."""
    weights = {}
    for key, shape in shapes.items():
        n = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if len(shape) == 4:
            n = n / np.sqrt(np.prod(shape[1:]))
        elif key.endswith("running_var"):
            n = 1 + 0.1 * abs(n)
        else:
            n = 0.1 * n + key.endswith("weight")
        weights[key] = torch.tensor(n).float() if shape else torch.tensor(0)
    return weights
