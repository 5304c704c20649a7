"""What `benchmarks.gpu` times: the same three jobs, done by the product and by the baseline."""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, Dataset

from benchmarks import baseline
from rangeseg.common import files
from rangeseg.common.cpu import tune_allocator
from rangeseg.common.device import Compute, choose_compute
from rangeseg.common.streams import cores
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.simulate.streets import write_streets
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.training.build import trial_trainer
from rangeseg.modules.training.request import Request

CASES = ("training", "validation", "labelling")
STREETS = 12  # different simulated scans in each split
SHORT_SHARE = 0.1  # of an epoch, for warming up and for the profile
TIMED_SECONDS = 2


@dataclass(frozen=True)
class Size:
    """How many scans a preset is timed on, and what differs from the preset."""

    train_scans: int
    valid_scans: int
    changes: tuple[str, ...] = ()
    labelling_width: int = 2048

    @classmethod
    def of(cls, preset: str, small: bool) -> "Size":
        return cls(4, 4, SMALL, 64) if small else FULL[preset]

    def settings(self) -> list[str]:
        return [*self.changes, "split={train: [0], valid: [1]}"]


# `large` gets the epoch of its goal: SemanticKITTI's 19,130 quarter scans and 4,071 to validate.
FULL = {"large": Size(4783, 4071), "res": Size(600, 128)}
SMALL = (
    *("network.channels=4", "train.batch_size=2", "train.workers=1"),
    "dataset.sensor.img_prop.width=64",
)


def write_scans(root: Path, small: bool) -> None:
    """Write ROOT/PRESET. Simulating is slow, so a few scans are linked under many names."""
    streets, columns = (2, 64) if small else (STREETS, 2048)
    write_streets(root / "streets", streets, streets, hard=True, columns=columns)
    for preset in FULL:
        size = Size.of(preset, small)
        for sequence, count in (("00", size.train_scans), ("01", size.valid_scans)):
            for file in root.glob(f"streets/sequences/{sequence}/*/*"):
                link = root / preset / file.relative_to(root / "streets")
                link.parent.mkdir(parents=True, exist_ok=True)
                for frame in range(int(file.stem), count, streets):
                    os.link(file, link.with_stem(f"{frame:06d}"))


def read_points(ref: ScanRef) -> np.ndarray:
    return np.fromfile(ref.scan, "<f4").reshape(-1, 4)


class Product:
    """The trainer of `rangeseg train -c PRESET`. Each job returns the number of its scans."""

    def __init__(
        self, preset: str, root: Path, size: Size, compute: Compute, compiled: bool
    ) -> None:
        tune_allocator()
        settings = [*size.settings(), f"train.compile={compiled}"]
        request = Request(preset, "semantic-kitti", root, overrides=settings, device=compute.device)
        self.trainer, _ = trial_trainer(request)
        self.size, self.compute = size, compute
        config = self.trainer.validator.config.changed(
            {"dataset.sensor.img_prop.width": size.labelling_width}
        )
        self.pipeline = PointPipeline(self.trainer.train_step.eval_network, config, compute)
        if compiled:
            self.pipeline.network = torch.compile(self.pipeline.network)
        self.scans = [read_points(ref) for ref in self.trainer.validator.refs[:STREETS]]

    def training(self, share: float = 1) -> int:
        """Take that share of an epoch's steps, which are its last ones."""
        plan, state = self.trainer.plan, self.trainer.state
        skipped = state.done = int((1 - share) * plan.steps)
        self.trainer.train_epoch()
        state.next_epoch()
        return plan.samples - skipped * plan.config.batch_size

    def validation(self, share: float = 1) -> int:
        refs = self.trainer.validator.refs
        # The last scans, so that a warm-up meets the short last batch too.
        batch = self.trainer.validator.batch_size()
        refs = refs[int((1 - share) * len(refs)) // batch * batch :]
        network, width = self.trainer.train_step.eval_network, self.trainer.arch.width_at(0)
        return replace(self.trainer.validator, refs=refs)(network, width).scans

    @torch.no_grad()
    def labelling(self, share: float = 1) -> int:
        for points in self.scans:
            cloud = to_cloud(Scan(points[:, :3], points[:, 3]), self.pipeline.sensor, "scan")
            image = project(cloud.to(self.compute.device), self.pipeline.sensor)
            self.pipeline.label(image)["classes"].cpu()
        return len(self.scans)


class Items(Dataset[Any]):
    """`load` of each scan."""

    def __init__(self, refs: list[ScanRef], load: Callable[[ScanRef], Any]) -> None:
        self.refs, self.load = refs, load

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.refs[index])


def _training_sample(classes: np.ndarray, width: int, ref: ScanRef) -> tuple[Tensor, Tensor]:
    assert ref.label
    return baseline.load_sample(ref.scan, ref.label, classes, width, np.random.default_rng())


def _validation_sample(classes: np.ndarray, width: int, ref: ScanRef) -> dict[str, np.ndarray]:
    assert ref.label
    view = baseline.project(read_points(ref), width)
    truth = classes[np.fromfile(ref.label, np.uint32) & 0xFFFF]
    return view | {"truth": truth, "target": truth[view["winner"]] * (view["winner"] >= 0)}


class Baseline:
    """The usual trainer, with as many loader workers. Its validation scores points, too."""

    def __init__(
        self, preset: str, root: Path, size: Size, compute: Compute, compiled: bool
    ) -> None:
        torch.backends.cudnn.benchmark = True
        config = load_config(preset, "semantic-kitti", size.settings(), root)
        data, keys, width = config.data, config.arch.train, config.sensor.img_prop.width
        self.size, self.device = size, compute.device
        self.network: Any = baseline.Res(config.arch.network.channels).to(self.device)
        if compiled:
            self.network = torch.compile(self.network)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 1e-3, 0.9, weight_decay=1e-4)
        self.scaler = torch.GradScaler(self.device.type, enabled=compute.on_gpu)
        self.weights = torch.tensor(ClassMap(data).weights(0.001), device=self.device).float()
        classes = np.zeros(65536, np.int64)
        classes[list(data.class_of_id)] = list(data.class_of_id.values())
        train, valid = find_scans(data, "train"), find_scans(data, "valid")
        options = {"num_workers": min(keys.workers, cores()), "persistent_workers": True}
        self.train_batches = DataLoader(
            Items(train, partial(_training_sample, classes, width)),
            keys.batch_size,
            shuffle=True,
            pin_memory=compute.on_gpu,
            **options,
        )
        self.valid_batches = DataLoader(
            Items(valid, partial(_validation_sample, classes, width)),
            keys.batch_size,
            collate_fn=list,
            **options,
        )
        self.scans = [read_points(ref) for ref in valid[:STREETS]]

    def training(self, share: float = 1) -> int:
        self.network.train()
        scans = 0
        for batch in islice(self.train_batches, math.ceil(share * len(self.train_batches))):
            images, targets = (tensor.to(self.device) for tensor in batch)
            baseline.train_step(
                self.network, self.optimizer, self.scaler, images, targets, self.weights
            )
            scans += len(images)
        return scans

    @torch.no_grad()
    def validation(self, share: float = 1) -> int:
        self.network.eval()
        for views in self.valid_batches:
            images, targets = (
                torch.from_numpy(np.stack([view[key] for view in views])).to(self.device)
                for key in ("image", "target")
            )
            with torch.autocast(self.device.type, torch.float16, enabled=images.is_cuda):
                heads = self.network(images)
                baseline.loss(heads, targets, self.weights).item()
            for view, labels in zip(views, heads[0].argmax(1), strict=True):
                truth = torch.from_numpy(view["truth"]).to(self.device)
                (truth * 20 + baseline.knn(view, labels)[0]).bincount(minlength=400)
        return self.size.valid_scans

    def labelling(self, share: float = 1) -> int:
        self.network.eval()
        for points in self.scans:
            baseline.label_scan(self.network, points, self.size.labelling_width)
        return len(self.scans)


def rate(job: Callable[..., int], compute: Compute) -> float:
    """Return scans a second, after a short round in which kernels are chosen or compiled."""
    job(SHORT_SHARE)
    compute.synchronize()
    scans, start = 0, time.perf_counter()
    while not scans or (compute.on_gpu and time.perf_counter() - start < TIMED_SECONDS):
        scans += job()
        compute.synchronize()
    return scans / (time.perf_counter() - start)


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of (start, end) spans."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def profile_epoch(side: Product, compute: Compute) -> dict[str, Any]:
    """Return the costliest operations of a shortened epoch, and how much of it the GPU worked."""
    # On a GPU the host is left untraced, since that would slow it and so starve the device.
    activity = ProfilerActivity.CUDA if compute.on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        start = time.perf_counter()
        side.training(SHORT_SHARE)
        side.validation(SHORT_SHARE)
        compute.synchronize()
        microseconds = 1e6 * (time.perf_counter() - start)
    order = "self_device_time_total" if compute.on_gpu else "self_cpu_time_total"
    costs = profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=110)
    kernels = [e.time_range for e in profiler.events() if e.device_type == DeviceType.CUDA]
    busy = covered([(span.start, span.end) for span in kernels]) / microseconds
    return {"profile": costs, "busy": busy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["product", "baseline"])
    parser.add_argument("preset", choices=FULL)
    parser.add_argument("scans", type=Path)
    parser.add_argument("device")
    parser.add_argument("output", type=Path)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--small", action="store_true")
    flags = parser.parse_args()
    compute = choose_compute("auto", flags.device)
    if flags.small:
        # Tracing shows whether the code compiles. Generating C++ would take many minutes more.
        torch.compile = partial(torch.compile, backend="eager")
    kind = Product if flags.side == "product" else Baseline
    size = Size.of(flags.preset, flags.small)
    side = kind(flags.preset, flags.scans / flags.preset, size, compute, flags.compile)
    results: dict[str, Any] = {}
    for case in CASES:
        results[case] = rate(getattr(side, case), compute)
        files.write(flags.output, json.dumps(results))  # now, in case the time runs out
    if isinstance(side, Product):
        files.write(flags.output, json.dumps(results | profile_epoch(side, compute)))


if __name__ == "__main__":
    main()
