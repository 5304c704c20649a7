"""The second stage of `train`: build the trainer. It can still refuse, and writes no file."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from rangeseg.common.device import choose_compute, choose_device
from rangeseg.common.distributed.cluster import Job
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.distributed.signals import StopRequest
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.dataset.sampling.loader import Loader
from rangeseg.dataset.sampling.object_cache import load_objects
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.modules.checkpoint import TrainState
from rangeseg.modules.losses.user_terms import user_terms
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.networks.pretrained import load_pretrained
from rangeseg.modules.training.devices import check_memory
from rangeseg.modules.training.observers import Observer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resume import continued_records
from rangeseg.modules.training.saver import Saver
from rangeseg.modules.training.scorekeeper import Scorekeeper
from rangeseg.modules.training.start import Start, resolve
from rangeseg.modules.training.step import TrainStep
from rangeseg.modules.training.trainer import Trainer
from rangeseg.modules.training.trial import try_network
from rangeseg.modules.training.validation import Validator, validation_reader
from rangeseg.modules.user_code import UserCode, augmentations_in, given_by

# A network's room is measured on so many batches, which give their spread to within 7%.
MEASURED_BATCHES = 96


def build_trainer(start: Start, code: Sequence[UserCode], job: Job) -> tuple[Trainer, list[str]]:
    """Return a trainer that has no observers yet, and lines on its weights and its memory."""
    config, ranks = start.config, job.ranks
    arch, classes = config.arch, ClassMap(config.data)
    compute = choose_compute(arch.train.precision, job.device)
    notes = check_memory(config, len(start.train), compute, ranks.size)

    torch.backends.cudnn.benchmark = True
    torch.manual_seed(arch.train.seed)
    network = build_network(config, *given_by("--network", code))
    set_wrapping(network, arch.wraps_in_training)
    if start.pretrained:
        notes += load_pretrained(network, start.pretrained, config)
    terms = user_terms(given_by("--loss", code), config, compute.device)
    train_step = TrainStep(network, arch, classes, compute, ranks, terms)
    state = TrainState()
    if start.resumed:
        assert start.resumed.state and start.resumed.optimizer
        train_step.restore(start.resumed.weights, start.resumed.optimizer)
        state = start.resumed.state

    workers = min(arch.train.workers, ranks.cores)
    samples = TrainingSamples(
        config,
        start.train,
        compute.device,
        workers,
        augmentations=augmentations_in(code),
        known_objects=load_objects(start.folder.objects, start.facts.files_digest),
    )
    plan = EpochPlan(
        len(start.train), arch.train, np.array(start.facts.chances) if start.facts.chances else None
    )
    if any(part.flag != "--loss" for part in code):  # a loss has been tried above
        first_batch = samples.batch(plan.remaining(0, 0)[0][0])
        for part in given_by("--network", code):
            try_network(train_step, first_batch, config, part)
    # By now the user's code has imported all its parts.
    records, on_edits = continued_records(
        start.facts.user_code, code, start.folder.path, state.step
    )
    parameters = sum(parameter.numel() for parameter in network.parameters())
    facts = replace(start.facts, config=config.plain(), parameters=parameters, user_code=records)
    loader = Loader(samples.load, workers, pin=compute.on_gpu)
    make_room = getattr(network, "make_room", None)  # for shapes that would depend on the scans
    if make_room and (compute.on_gpu or arch.train.compile):
        sample = arch.train.model_copy(update={"epoch_steps": MEASURED_BATCHES})
        # One rank's few scans vary more than a whole batch. All ranks measure those of rank 0.
        steps = EpochPlan(len(start.train), sample, plan.chances).remaining(0, 0, 0, ranks.size)
        loaded = loader([passes[0] for passes in steps])
        make_room(samples.finish(scans).images for scans in loaded)
    read = validation_reader(config, compute, workers)
    validator = Validator(
        config, start.valid, read, train_step.criterion, compute, ranks, facts.overlaps_training
    )
    observers: list[Observer] = []
    trainer = Trainer(
        arch=arch,
        state=state,
        plan=plan,
        loader=loader,
        samples=samples,
        train_step=train_step,
        validator=validator,
        scores=Scorekeeper(train_step, plan, start.train, len(start.valid), observers),
        saver=Saver(start.folder, facts, train_step, saved_step=state.step),
        observers=observers,
        ranks=ranks,
        stop=job.stop,
    )
    return trainer, notes + on_edits


def trial_trainer(request: Request) -> tuple[Trainer, list[str]]:
    """Build the trainer of a new run in this process alone, for timing it. It must not save."""
    job = Job(Ranks(), choose_device(request.device), StopRequest())
    with tempfile.TemporaryDirectory() as logs:
        start = resolve(replace(request, logs=logs), ExitStack())
    return build_trainer(start, request.code, job)
