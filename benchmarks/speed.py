"""The product against the plain baseline, in turns, on real scans.

Each side runs in a process of its own, so that neither gets the other's allocator or caches.
With --tricks, the product is timed against itself without one of its CPU tricks at a time.
"""

import argparse
import itertools
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import baseline
from rangeseg.common.cpu import tune_allocator
from rangeseg.common.device import choose_compute, has_bf16, peak_memory
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.text import table
from rangeseg.config.load import load_config
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.modules.inference import back_projection
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks import build_network, cpu
from rangeseg.modules.training.step import TrainStep

Work = Callable[[], object]
# Of the plain res network at 64 x 512; a training step has three such passes for each of 2 scans.
FORWARD_FLOP = 217e9
LOADS = 24
# Each trick, and the cases in which it takes part.
TRICKS = {
    "winograd": [("step", "fp32"), ("labelling", "fp32")],
    "recomputing": [("step", "fp32")],
    "allocator": [("step", "fp32"), ("labelling", "fp32"), ("step", "bf16")],
}


class Cases:
    """Each method prepares one row, and returns the work to time."""

    def __init__(self, root: Path, product: bool, device: str, precision: str) -> None:
        self.product = product
        self.compute = choose_compute(precision, device)
        settings = ["split.train=0", "dataset.sensor.wrap=false"]
        self.config = load_config("res", "semantic-kitti", settings, root)
        self.arch, self.refs = self.config.arch, find_scans(self.config.data, "train")
        self.samples = TrainingSamples(self.config, self.refs)
        self.classes = self.samples.reader.classes
        plain = TrainingSamples(self.config.changed(["train.augment.probability=0"]), self.refs)
        self.batch = plain.batch(MicroBatch(0, (0, 1), (0, 1), 2, 1.0))
        self.targets = self.batch.targets.long().to(device)
        self.weights = torch.tensor(self.classes.weights(0.001), device=device).float()
        torch.manual_seed(0)
        self.plain = baseline.Res().to(device)
        self.network = build_network(self.config)
        self.network.load_state_dict(self.plain.state_dict())

    def step(self) -> Work:
        if self.product:
            train_step = TrainStep(self.network, self.arch, self.classes, self.compute, Ranks())
            return lambda: train_step.step([self.batch], 1e-4, 0)
        optimizer = torch.optim.SGD(self.plain.parameters(), 1e-4, 0.9, weight_decay=1e-4)
        scaler = torch.GradScaler(self.compute.device.type, enabled=self.compute.on_gpu)
        images = self.batch.images.contiguous()
        return lambda: baseline.train_step(
            self.plain,
            optimizer,
            scaler,
            images.to(self.compute.device),
            self.targets,
            self.weights,
        )

    def losses_untrained(self) -> Work:
        return self._losses(0.3 * torch.randn(4, 2, 20, 64, 512))

    def losses_trained(self) -> Work:
        """Confident and mostly right, which leaves the product the most to sort."""
        right = F.one_hot(self.targets, 20).permute(0, 3, 1, 2)
        return self._losses(7 * right + 2 * torch.randn(4, 2, 20, 64, 512))

    def _losses(self, logits: torch.Tensor) -> Work:
        layout = torch.channels_last if self.product else torch.contiguous_format
        heads = [head.clone(memory_format=layout).requires_grad_() for head in logits]
        criterion = Criterion(self.arch.loss, self.classes)

        def work() -> object:
            if self.product:
                return torch.autograd.grad(criterion(heads, self.targets).total, heads)
            total = baseline.loss([head.softmax(1) for head in heads], self.targets, self.weights)
            return torch.autograd.grad(total, heads)

        return work

    def loading(self) -> Work:
        torch.set_num_threads(1)
        lookup = np.zeros(65536, np.int64)
        lookup[list(self.config.data.class_of_id)] = list(self.config.data.class_of_id.values())
        turns, rng = itertools.count(), np.random.default_rng(0)

        def work() -> None:
            for turn in itertools.islice(turns, LOADS):
                ref = self.refs[turn % len(self.refs)]
                assert ref.label
                if self.product:
                    self.samples.batch(MicroBatch(0, (turn,), (turn % len(self.refs),), 1, 1.0))
                else:
                    baseline.load_sample(ref.scan, ref.label, lookup, 512, rng)

        return work

    def knn(self) -> Work:
        cloud = self.samples.reader.cloud(self.refs[0])
        image, labels = project(cloud, self.config.sensor), self.targets[0]
        view = baseline.project(cloud.points.T.numpy(), 512)
        if self.product:
            params = self.config.arch.post.knn
            return lambda: back_projection.knn(labels, image, params, self.classes)
        return lambda: baseline.knn(view, labels)

    def labelling(self) -> Work:
        if not self.product:
            self.plain.eval()
            path = self.refs[0].scan
            return lambda: baseline.label_scan(
                self.plain, np.fromfile(path, "<f4").reshape(-1, 4), 2048
            )
        config = self.config.changed(["dataset.sensor.img_prop.width=2048"])
        pipeline, reader = PointPipeline(self.network, config, self.compute), self.samples.reader

        @torch.no_grad()
        def work() -> object:
            cloud = to_cloud(reader.scan(self.refs[0]), config.sensor, "scan")
            return pipeline(cloud.to(self.compute.device)).classes.cpu()

        return work


def serve(pipe: Connection, root: Path, side: str, case: str, device: str, precision: str) -> None:
    """`side` is "baseline", "product", or the name of the trick that the product is to lack."""
    product = side != "baseline"
    if product and side != "allocator":
        tune_allocator()
    if side == "winograd":
        cpu.use_winograd = lambda network: None
    if side == "recomputing":
        cpu.with_recomputing = lambda network: network
    torch.backends.cudnn.benchmark = True
    cases = Cases(root, product, device, precision)
    work = getattr(cases, case)()
    while pipe.recv():
        start = time.perf_counter()
        work()
        cases.compute.synchronize()
        pipe.send((time.perf_counter() - start, peak_memory(cases.compute.device)))


def compare(
    root: Path, case: str, device: str, precision: str, turns: int, rival: str = "baseline"
) -> list[tuple[list[float], int]]:
    """Seconds and peak bytes of the rival, then of the product. The first turn is a warm-up."""
    context, sides = multiprocessing.get_context("spawn"), []
    for side in (rival, "product"):
        near, far = context.Pipe()
        process = context.Process(target=serve, args=(far, root, side, case, device, precision))
        process.start()
        sides.append((near, process))
    results: list[list[tuple[float, int]]] = [[], []]
    for _ in range(turns + 1):
        for (pipe, _process), result in zip(sides, results, strict=True):
            time.sleep(0.1)  # until the other side's threads have stopped spinning
            pipe.send(True)
            result.append(pipe.recv())
    for pipe, process in sides:
        pipe.send(False)
        process.join()
    return [([seconds for seconds, _ in result[1:]], result[-1][1]) for result in results]


def convolution_peak() -> float:
    """FLOP/s of the fastest of 30 direct fp32 convolutions that fit the cache."""
    x = torch.randn(1, 128, 32, 256).to(memory_format=torch.channels_last)
    weight = torch.randn(128, 128, 3, 3).to(memory_format=torch.channels_last)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        F.conv2d(x, weight, padding=1)
        times.append(time.perf_counter() - start)
    return 2 * 32 * 256 * weight.numel() / min(times)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kind = torch.backends.cpu.get_cpu_capability()
    return (
        f"{found[1] if found else platform.processor()} ({kind}), {torch.get_num_threads()} threads"
    )


def tricks(root: Path, turns: int) -> str:
    """What each trick gains by itself, with the others in place."""
    rows = []
    for trick, cases in TRICKS.items():
        for case, precision in cases:
            if precision == "bf16" and not has_bf16(torch.device("cpu")):
                continue
            without, with_it = compare(root, case, "cpu", precision, turns, rival=trick)
            slow, fast = statistics.median(without[0]), statistics.median(with_it[0])
            large, small = without[1] / 2**20, with_it[1] / 2**20
            times = [f"{slow * 1000:.0f} / {fast * 1000:.0f}", f"{fast / slow - 1:+.0%}"]
            memories = [f"{large:.0f} / {small:.0f}", f"{small / large - 1:+.0%}"]
            rows.append([f"{trick}, {case} {precision}", *times, *memories])
    return table(("trick", "ms without / with", "time", "MiB without / with", "memory"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="whole SemanticKITTI scans, with sequence 00")
    parser.add_argument(
        "--turns", type=int, default=5, help="of the slow rows; others get 3 times as many"
    )
    parser.add_argument("--only", nargs="*", help="cases, such as step or knn")
    parser.add_argument("--tricks", action="store_true", help="time each CPU trick alone")
    flags = parser.parse_args()
    if flags.tricks:
        print(processor(), tricks(flags.root, flags.turns), sep="\n")
        return
    rows = [
        (case, "cpu", "fp32")
        for case in ("step", "losses_untrained", "losses_trained", "loading", "knn", "labelling")
    ]
    for device, precision, there in (
        ("cpu", "bf16", has_bf16(torch.device("cpu"))),
        ("cuda", "auto", torch.cuda.is_available()),
    ):
        rows += [(case, device, precision) for case in ("step", "labelling") if there]
        if not there:
            print(f"skipped: {device} {precision}, which this machine lacks")
    peak = convolution_peak()
    print(f"{processor()}, torch {torch.__version__}, convolution peak {peak / 1e9:.0f} GFLOP/s")

    flop = {"step": 6 * FORWARD_FLOP, "labelling": 4 * FORWARD_FLOP}
    lines = []
    for case, device, precision in rows:
        if flags.only and case not in flags.only:
            continue
        sides = compare(
            flags.root, case, device, precision, flags.turns * (1 if case in flop else 3)
        )
        medians = [statistics.median(times) for times, _ in sides]
        unit = 1000 / (LOADS if case == "loading" else 1)
        lines.append(
            [
                f"{case}, {device} {precision}",
                *(
                    f"{m * unit:.1f} ({min(t) * unit:.1f}-{max(t) * unit:.1f})"
                    for m, (t, _) in zip(medians, sides, strict=True)
                ),
                f"{medians[0] / medians[1]:.2f}x",
                " / ".join(f"{memory / 2**20:.0f}" for _, memory in sides),
                " / ".join(f"{flop[case] / m / peak:.0%}" for m in medians)
                if case in flop and device == "cpu"
                else "",
            ]
        )
    print(table(("case", "baseline ms", "product ms", "ratio", "peak MiB", "of peak"), lines))


if __name__ == "__main__":
    main()
