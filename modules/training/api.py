"""`train`: resolve the request, build the parts, and run them."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch

from rangeseg.common.files import expand
from rangeseg.config.load import Overrides
from rangeseg.modules.training.build import build
from rangeseg.modules.training.job import Job, joining_job
from rangeseg.modules.training.rehearsal import fitted_to_minutes
from rangeseg.modules.training.request import Place, Request
from rangeseg.modules.training.resolve import resolve
from rangeseg.modules.training.run import TrainResult, run
from rangeseg.modules.user_code import Given, load_user_code


def train(
    arch: Place | None = None,
    data: Place | None = None,
    *,
    root: Place | None = None,
    logs: Place = "logs",
    name: str | None = None,
    overrides: Overrides = (),
    pretrained: Place | None = None,
    resume: Place | None = None,
    network: Given | None = None,
    loss: Given | Sequence[Given] | None = None,
    device: str | torch.device | None = None,
    minutes: float | None = None,
) -> TrainResult:
    """Train in this process, as one rank of the job if torchrun or srun started it."""
    request = Request(
        arch=arch,
        data=data,
        root=expand(root) if root else None,
        logs=logs,
        name=name,
        overrides=overrides,
        pretrained=pretrained,
        resume=resume,
        network=network,
        loss=loss,
        device=device,
        minutes=minutes,
    )
    return train_once(request)


def train_once(request: Request) -> TrainResult:
    with joining_job(request.device) as job:
        return train_in(job, request)


def train_in(job: Job, request: Request) -> TrainResult:
    code = load_user_code(request.network, request.loss)
    with ExitStack() as held:  # the lock on the run's folder
        start = job.ranks.on_main(lambda: resolve(request, code, held))
        if start.needs_timing:
            start = fitted_to_minutes(start, code, job, request.began)
        parts = build(start, code, job)
        del start  # with its copy of the weights
        return run(parts, request, code, job, held)
