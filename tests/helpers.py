import json
import re
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.dataset.scan import Scan

CHECKOUT = Path(__file__).resolve().parent.parent
SHARED = CHECKOUT.parent / "shared"
TINY = [
    "network.channels=4",
    "network.blocks=[1,1,1,1]",
    "train.batch_size=2",
    "train.max_epochs=1",
    "train.workers=0",
    "train.precision=fp32",
    "dataset.sensor.img_prop={width: 64, height: 16}",
]
# The same for a user's network, on which the keys of the built-in ones have no effect.
TINY_IMAGE = [setting for setting in TINY if not setting.startswith("network.")]
# The networks that read nothing but the features.
IMAGE_NETWORKS = ["unet", "res", "hardnet", "fid"]
# The files of `init -o own`, and the shortest training on them.
BOTH = ["-c", "own/arch.yaml", "-d", "own/data.yaml"]
QUICK = [
    "--set",
    "network.channels=4",
    "train.max_epochs=1",
    "train.epoch_steps=20",
    "train.workers=0",
    "train.precision=fp32",
]


def kitti(*settings, root=None):
    """CENet's settings, which do not wrap."""
    return load_config("res", "semantic-kitti", ["dataset.sensor.wrap=false", *settings], root)


def kitti_classes():
    return ClassMap(kitti().data)


def cloud_of(points, sensor):
    points = np.asarray(points, np.float32).reshape(-1, 4)
    return to_cloud(Scan(points[:, :3], points[:, 3]), sensor, "test")


def batch_of(config, scans=(0, 1), first=0, refs=None):
    """The training batch of those scans, which stand in the epoch's plan from `first` on."""
    samples = TrainingSamples(config, refs or find_scans(config.data, "train"))
    positions = tuple(range(first, first + len(scans)))
    return samples.batch(MicroBatch(0, positions, scans, len(scans), 1))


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


def events(run):
    return EventAccumulator(str(run)).Reload()


def command(*arguments):
    return [sys.executable, str(CHECKOUT / "train.py"), *map(str, arguments)]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def logged_steps(run):
    log = run / "log.txt"
    return (
        [int(n) for n in re.findall(r"^step (\d+): epoch", log.read_text(), re.M)]
        if log.exists()
        else []
    )


def save_cloud(path, points):
    """x, y, z, intensity, label (N, 5) in the format of the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names, values, text = (
        ["x", "y", "z", "intensity", "label"],
        points.astype("<f4"),
        "ascii" in path.name,
    )
    match path.suffix.lower():
        case ".bin":
            values[:, :4].tofile(path)
        case ".npy":
            np.save(path, points[:, :4])
        case ".pcd":
            import pypcd4

            kind = "ascii" if text else "binary_compressed" if "packed" in path.name else "binary"
            pypcd4.PointCloud.from_points(list(values.T), names, [np.float32] * 5).save(
                path, pypcd4.Encoding(kind)
            )
        case ".ply":
            kind = "ascii" if text else "binary_little_endian"
            head = f"ply\nformat {kind} 1.0\nelement vertex {len(points)}\n"
            head += "".join(f"property float {name}\n" for name in names) + "end_header\n"
            lines = "".join(" ".join(map(str, row)) + "\n" for row in points.tolist()).encode()
            path.write_bytes(head.encode() + (lines if text else values.tobytes()))
        case _:
            import laspy

            cloud = laspy.create(point_format=6)
            cloud.add_extra_dim(laspy.ExtraBytesParams("label", "u2"))
            cloud.header.scales = [0.001] * 3
            cloud.header.offsets = points[0, :3].round(-2) if len(points) else [0] * 3
            cloud.x, cloud.y, cloud.z = points[:, :3].T
            cloud.intensity, cloud.label = points[:, 3:].T.astype("u2")
            cloud.write(path)
    return path


def signal_at(monkeypatch, owner, name, call):
    """Ask the run to stop just before that call of the method."""
    plain, calls = getattr(owner, name), []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGUSR1)
        return plain(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def spoiling(label):
    """The flags for a loss term that gives a label file the id 77, once the run has begun."""
    code = label.parents[3] / "spoil.py"
    code.write_text(
        "import os, numpy\n"
        "def spoil(logits, targets):\n"
        f"    path = {str(label)!r}\n"
        "    ids = numpy.fromfile(path, '<u4')\n"
        "    ids[0] = 77\n"
        "    ids.tofile(f'{path}{os.getpid()}')\n"
        "    os.replace(f'{path}{os.getpid()}', path)\n"
        "    return logits.sum() * 0\n"
    )
    return ["--loss", f"{code}:spoil"]


def heed_ctrl_c():
    """A shell makes its background jobs ignore Ctrl-C, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
