"""`bench MODEL`: how long each stage takes to label a scan, usually and at worst."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from rangeseg.common.errors import UserError
from rangeseg.common.memory import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, say, table, warn
from rangeseg.config.load import Config
from rangeseg.dataset.image.cloud import Cloud, to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.onnx.metadata import graph_input
from rangeseg.modules.onnx.onnx_labeller import OnnxLabeller
from rangeseg.modules.onnx.stages import BACK_PROJECTION, NETWORK, PROJECTION, StagedGraph, Timer
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model

MAX_SCANS, WARM_UP = 10, 2
WHOLE = "points to labels"

Stages = Callable[[Scan, Cloud, Timer], None]


def bench_labelling(
    model: Path,
    inputs: Sequence[Path],
    root: Path | None,
    topic: str | None,
    options: LabellerOptions,
    count: int,
) -> None:
    saved = open_model(model)
    config = saved.configured(options.overrides, root)
    scans = _scans(config, inputs, topic)
    times: dict[str, list[float]] = defaultdict(list)
    with advising_on_memory(LESS_IN_LABELLING):
        labeller = options.load(saved, config, warn)
        assert isinstance(labeller, TorchLabeller | OnnxLabeller)
        in_stages = (
            _of_checkpoint(labeller) if isinstance(labeller, TorchLabeller) else _of_graph(labeller)
        )

        @contextmanager
        def timed(stage: str) -> Iterator[None]:
            began = time.perf_counter()
            yield
            if isinstance(labeller, TorchLabeller):
                labeller.compute.synchronize()
            times[stage].append(1000 * (time.perf_counter() - began))

        turns = WARM_UP + count
        for source, scan in progress(islice(cycle(scans.items()), turns), turns, "timing"):
            with timed("checking the scan"):
                cloud = to_cloud(scan, config.sensor, source)
            in_stages(scan, cloud, timed)
            with timed(WHOLE):
                labeller.label(scan, to_cloud(scan, config.sensor, source), source).classes.cpu()

    quantiles = {stage: np.quantile(own[WARM_UP:], (0.5, 0.99)) for stage, own in times.items()}
    rows = [(stage, f"{usual:.1f}", f"{worst:.1f}") for stage, (usual, worst) in quantiles.items()]
    say(table(("ms", "median", "99th percentile"), rows))
    points = round(np.mean([len(scan) for scan in scans.values()]))
    say(
        f"{counted(count, 'scan')} of {points:,} points; {labeller}, "
        f"{counted(torch.get_num_threads(), 'thread')}; {1000 / quantiles[WHOLE][0]:.1f} scans/s"
    )


def _scans(config: Config, inputs: Sequence[Path], topic: str | None) -> dict[str, Scan]:
    """Read a few scans to time the model on into memory, so that the disk takes no part."""
    if inputs:
        refs = loose_scans(inputs, topic)
    else:
        try:
            refs = find_scans(config.data, "valid")
        except UserError as error:
            raise UserError(f"name some scans to time the model on, or its own: {error}") from error
    reader = Reader(config)
    return {ref.source: reader.scan(ref) for ref in spread(refs, MAX_SCANS)}


def _of_checkpoint(labeller: TorchLabeller) -> Stages:
    pipeline = labeller.pipeline

    @torch.no_grad()
    def run(_scan: Scan, cloud: Cloud, timed: Timer) -> None:
        with timed(PROJECTION):
            image = project(cloud.to(labeller.compute.device), pipeline.sensor)
            features = image.features
        with timed(NETWORK):
            back_project = pipeline.run_network(image, features)
        with timed(BACK_PROJECTION):
            back_project().classes.cpu()

    return run


def _of_graph(labeller: OnnxLabeller) -> Stages:
    """Return a function that times an ONNX model's stages, each as a graph of its own."""
    graph = StagedGraph(labeller.exported.content, labeller.session.of_stage)

    def run(scan: Scan, cloud: Cloud, timed: Timer) -> None:
        graph(graph_input(scan, cloud, labeller.config.sensor), timed=timed)

    return run
