"""`preview`: pictures of what the loader feeds the network."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.text import say
from rangeseg.config.load import Config
from rangeseg.dataset.assisted import assisted_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.dataset.sampling.samples import TrainingSamples, sampling_chances
from rangeseg.dataset.sensor.statistics import (
    with_class_shares,
    with_measured_beams,
    with_measured_features,
)
from rangeseg.dataset.truth import truth_of
from rangeseg.modules.drawing import views
from rangeseg.modules.user_code import UserCode, augmentations_in


def preview(
    config: Config, output: Path | None, count: int, overwrite: bool, code: Sequence[UserCode]
) -> None:
    """Write the first `count` training samples as pictures, with their augmentation."""
    folder = output or files.unused(Path("preview"))
    paths = [folder / f"{number:03d}.png" for number in range(count)]
    outputs.check_outputs(*paths, overwrite=overwrite)
    outputs.RESERVED.enter_context(files.locked(folder))
    truth = truth_of(Reader(config), "train")
    labelled = truth.is_meant_to_be_labelled() or not truth.refs
    refs = (truth.usable("train") or [*assisted_scans(config.data)]) if labelled else truth.refs
    config, on_beams = with_measured_beams(config, refs)
    config, notes = with_measured_features(config, refs)
    if labelled:
        config, _ = with_class_shares(config, refs)

    samples = TrainingSamples(config, refs, labelled=labelled, augmentations=augmentations_in(code))
    chances = sampling_chances(config, refs) if labelled else None
    plan = EpochPlan(len(refs), config.arch.train, chances)
    classes, sensor = samples.reader.classes, config.sensor
    # As pictures, x, y and z show little that the range does not.
    shown = [name for name in sensor.features if name not in ("x", "y", "z")] or sensor.features

    for path, (scan, features, target) in zip(paths, _sectors(samples, plan), strict=False):
        parts: dict[str, np.ndarray] = {}
        for name in shown:
            title = name if parts else f"{name}: {config.data.name} {refs[scan].id}"
            parts[title] = views.feature_view(features, name, sensor)
        if labelled:
            parts["target"] = views.class_view(target, features, classes)
        legend = target if labelled else target[:0]
        outputs.deliver(path, views.png(views.sheet(parts, features, sensor, classes, legend)))
    for note in notes + on_beams:
        say(note)
    say(f"wrote the first {len(paths)} training samples into {folder}")


def _sectors(
    samples: TrainingSamples, plan: EpochPlan
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the scan, the features and the target of each sector of a run, without an end."""
    for epoch in itertools.count():
        for micro_batch in itertools.chain.from_iterable(plan.remaining(epoch, 0)):
            batch = samples.batch(micro_batch)
            for sector in range(batch.real):
                scan = micro_batch.scans[sector // batch.sectors_per_scan]
                yield scan, batch.images[sector].numpy(), batch.targets[sector].numpy()
