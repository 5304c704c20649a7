"""The second stage of `train`: from a checked start to the parts of a trainer. No file changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rangeseg.common.device import Compute, choose_compute, has_precision
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.text import counted
from rangeseg.config.load import Config
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.sampling.epoch_plan import EpochPlan, MicroBatch
from rangeseg.dataset.sampling.loader import Loader
from rangeseg.dataset.sampling.samples import Loaded, TrainingSamples
from rangeseg.modules.checkpoint import RunFacts
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.checkpoint.state import TrainState
from rangeseg.modules.losses.user_terms import user_terms
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.training.job import Job
from rangeseg.modules.training.limits import check_memory
from rangeseg.modules.training.pretrained import load_pretrained
from rangeseg.modules.training.resolve import Start
from rangeseg.modules.training.resume import relative_root
from rangeseg.modules.training.run_data import RunData
from rangeseg.modules.training.saver import Saver
from rangeseg.modules.training.step import TrainStep
from rangeseg.modules.training.validation import Validator, validation_reader
from rangeseg.modules.user_code import UserCode


@dataclass(frozen=True)
class Parts:
    """All that a `Trainer` needs and that could still be refused."""

    run_data: RunData
    is_new: bool
    state: TrainState
    plan: EpochPlan
    loader: Loader[MicroBatch, Loaded]
    samples: TrainingSamples
    train_step: TrainStep
    validator: Validator
    saver: Saver
    notes: list[str]  # for the top of the log


def build(start: Start, code: Sequence[UserCode], job: Job) -> Parts:
    run_data, ranks = start.run_data, job.ranks
    config = run_data.config
    train = config.arch.train
    compute = choose_compute(train.precision, job.device)
    memory_notes = check_memory(config, len(run_data.train), compute, ranks.size)

    train_step, weight_notes = build_train_step(config, code, compute, ranks, start.pretrained)
    state = TrainState()
    if start.resumed:
        assert start.resumed.state and start.resumed.optimizer
        train_step.restore(start.resumed.weights, start.resumed.optimizer)
        state = start.resumed.state

    facts = _facts(start, train_step)
    workers = min(train.workers, ranks.cores)
    summary = _summary(run_data, train_step, facts, workers)
    samples = TrainingSamples(config, run_data.train, compute.device, workers)
    return Parts(
        run_data=run_data,
        is_new=start.resumed is None,
        state=state,
        plan=EpochPlan(len(run_data.train), train, run_data.chances),
        loader=Loader(samples.load, workers, pin=compute.on_gpu),
        samples=samples,
        train_step=train_step,
        validator=Validator(
            config,
            run_data.valid,
            validation_reader(config, compute, workers),
            train_step.criterion,
            compute,
            ranks,
            run_data.overlaps_training,
        ),
        saver=Saver(start.folder, facts, config.arch, train_step, ranks, saved_step=state.step),
        notes=[*summary, *start.notes, *memory_notes, *weight_notes],
    )


def build_train_step(
    config: Config,
    code: Sequence[UserCode],
    compute: Compute,
    ranks: Ranks,
    pretrained: SavedModel | None = None,
) -> tuple[TrainStep, list[str]]:
    """With the run's first weights. The lines say what was taken from `pretrained`."""
    own_network = next((own for own in code if own.flag == "--network"), None)
    own_losses = [own for own in code if own.flag == "--loss"]
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(config.arch.train.seed)
    network = build_network(config, own_network)
    set_wrapping(network, config.arch.wraps_in_training)
    notes = load_pretrained(network, pretrained, config) if pretrained else []
    terms = user_terms(own_losses, config, compute.device)
    return TrainStep(network, config.arch, ClassMap(config.data), compute, ranks, terms), notes


def _facts(start: Start, train_step: TrainStep) -> RunFacts:
    run_data = start.run_data
    trained_on, validated_on = run_data.train_keys, run_data.valid_keys
    pretrained = start.pretrained.digest if start.pretrained else None
    preset_format = FORMAT
    if start.resumed:
        # A scan that has been removed since was still trained on.
        earlier = start.resumed.facts
        trained_on = [*earlier.trained_on, *trained_on]
        validated_on = [*earlier.validated_on, *validated_on]
        pretrained, preset_format = earlier.pretrained, earlier.preset_format
    return RunFacts(
        config=run_data.config.plain(),
        profile=run_data.profile,
        trained_on=list(dict.fromkeys(trained_on)),
        relative_root=relative_root(run_data.config, start.folder.path),
        fingerprint=run_data.fingerprint,
        validated_on=list(dict.fromkeys(validated_on)),
        user_code=start.user_code,
        parameters=sum(parameter.numel() for parameter in train_step.network.parameters()),
        pretrained=pretrained,
        minutes=start.minutes,
        preset_format=preset_format,
        also_seen=list(dict.fromkeys(run_data.also_seen)),
        label_digests=run_data.label_digests,
    )


def _summary(run_data: RunData, train_step: TrainStep, facts: RunFacts, workers: int) -> list[str]:
    config, compute, ranks = run_data.config, train_step.compute, train_step.ranks
    train, size = config.arch.train, config.sensor.img_prop
    terms = [f"{weight:g} x {name}" for name, weight in train_step.criterion.weights.items()]
    lines = [
        f"network: {config.arch.network.name}, {facts.parameters:,} parameters, "
        f"image {size.height} x {size.width}",
        f"features: {', '.join(config.sensor.features)}",
        f"loss: {' + '.join(terms)}",
        f"device: {ranks.size} x {compute}; {workers} loader workers each",
        f"scans: {len(run_data.train):,} to train, {len(run_data.valid):,} to validate",
        f"post-processing: {config.arch.post}",
    ]
    if train.sectors_per_scan > 1:
        lines.append(
            f"a step: {train.sectors_per_scan} sectors of each of {train.batch_size} scans"
        )
    if train.epoch_steps:
        purpose = f", for --minutes {facts.minutes:g}" if facts.minutes else ""
        epochs = counted(train.max_epochs, "epoch")
        lines.append(f"length: {epochs} of {counted(train.epoch_steps, 'step')}{purpose}")
    if train.batch_size % ranks.size:
        one_batch = EpochPlan(train.batch_size, train.model_copy(update={"epoch_steps": 0}))
        steps = [one_batch.remaining(0, 0, rank, ranks.size)[0] for rank in range(ranks.size)]
        shares = " + ".join(str(sum(part.real for part in step)) for step in steps)
        lines.append(
            f"batch_size {train.batch_size} is shared as {shares}; each counts by its size"
        )
    if ranks.size > 1:
        scope = "all ranks' scans" if train_step.synced_norms else "each rank's own scans"
        lines.append(f"batch norm: over {scope} (train.sync_bn)")
    if not has_precision(compute.device, compute.precision):
        lines.append(f"warning: this device emulates {compute.precision}, which is slow")
    if run_data.overlaps_training:
        lines.append("warning: validation scans are in the training split; scores are of SEEN DATA")
    return lines
