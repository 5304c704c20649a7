"""The methods of back-projection: each one's score and time, as means over some models."""

import argparse
import time
from pathlib import Path
from statistics import fmean, median

import torch

from rangeseg.common.text import table, warn
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.predict.load_labeller import LabellerOptions
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix

METHODS = ("none", "nearest", "knn", "blend", "smooth")


def measure(path: Path, method: str) -> tuple[float, float]:
    """The mIoU of the classes present on the model's validation scans, and the median ms."""
    model = open_checkpoint(path)
    config = model.configured({"post.method": method})
    loaded = LabellerOptions(device="cpu").load(model, config, warn)
    scores, times = ConfusionMatrix.empty(loaded.classes), []
    for scan, cloud in map(Reader(config).scan_and_cloud, find_scans(config.data, "valid")):
        began = time.perf_counter()
        classes = loaded.predict(scan, cloud)["classes"]
        times.append(1000 * (time.perf_counter() - began))
        scores += ConfusionMatrix.of(classes, cloud.classes, loaded.classes)
    return scores.miou_present, median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for method in METHODS:
        scores, times = zip(*(measure(path, method) for path in flags.models), strict=True)
        rows.append((method, f"{fmean(scores):.4f}", f"{fmean(times):.0f}"))
    print(table(("post.method", "mIoU of present", "ms a scan"), rows))


if __name__ == "__main__":
    main()
