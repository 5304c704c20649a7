"""`train --seeds`: the same run once for each seed, one after the other."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from rangeseg.common.errors import UserError
from rangeseg.common.text import say
from rangeseg.config.load import sets
from rangeseg.modules.training.api import train_in
from rangeseg.modules.training.job import joining_job
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.run_folder import RunFolder


def train_seeds(request: Request, seeds: Sequence[int]) -> bool:
    """True if all runs have finished, false if one has stopped on request."""
    _check_seeds(request, seeds)
    with joining_job(request.device) as job:
        name = job.ranks.on_main(request.run_name)  # the ranks' clocks may differ
        runs = [replace(request, name=f"{name}-seed{seed}", seed=seed) for seed in seeds]
        job.ranks.on_main(lambda: _check_folders(runs, name))
        for run in runs:
            begun = job.ranks.on_main(lambda: _first_begun(runs))
            if not train_in(job, replace(run, as_long_as=begun)).finished:
                if job.ranks.is_main:
                    say(f"To continue with all seeds, {_repeating(name)}")
                return False
        if job.ranks.is_main:
            folders = [str(run.folder().path) for run in runs]
            say(f"For the mean and the spread: {shlex.join(['rangeseg', 'compare', *folders])}")
    return True


def _check_seeds(request: Request, seeds: Sequence[int]) -> None:
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds names a seed twice, and both runs would be the same.")
    if sets(request.overrides, "train.seed"):
        raise UserError("--seeds and --set train.seed both choose the seed. Give one.")
    if request.names_a_run:
        raise UserError(
            "--resume RUN continues one run, whose seed is fixed. To continue with all seeds, "
            "repeat the first command with --resume auto."
        )


def _first_begun(runs: Sequence[Request]) -> RunFolder | None:
    return next((run.folder() for run in runs if run.folder().resumable), None)


def _repeating(name: str) -> str:
    return f"repeat the command with: {shlex.join(['-n', name, '--resume', 'auto'])}"


def _check_folders(runs: Sequence[Request], name: str) -> None:
    """Now, and not hours later when the turn of a seed comes."""
    for run in runs:
        folder = run.folder()
        if not folder.resumable:
            folder.refuse_if_used()
        elif not run.resume:
            raise UserError(
                f"{folder.path} holds a run already. Choose another name with -n, or to continue, "
                f"{_repeating(name)}"
            )
