"""`train --seeds`: the same run once for each seed, one after the other."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from rangeseg.common.distributed.cluster import joining_job
from rangeseg.common.errors import UserError
from rangeseg.common.text import say
from rangeseg.config.load import sets
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.run import run


def train_runs(request: Request, seeds: Sequence[int] | None) -> bool:
    """Train one run, or one for each of `seeds`. Return False if a signal has stopped one."""
    with joining_job(request.device) as job:
        if not seeds:
            return run(request, job).finished
        _check_seeds(request, seeds)
        name = job.ranks.on_main(request.run_name)  # the ranks' clocks may differ
        runs = [replace(request, name=f"{name}-seed{seed}", seed=seed) for seed in seeds]
        job.ranks.on_main(lambda: _check_folders(runs, name))
        for one in runs:
            begun = job.ranks.on_main(lambda: _first_begun(runs))
            if not run(replace(one, as_long_as=begun), job).finished:
                if job.ranks.is_main:
                    say(f"To continue with all seeds, {_repeating(name)}")
                return False
        if job.ranks.is_main:
            folders = [str(one.folder().path) for one in runs]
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
    return next((one.folder() for one in runs if one.folder().resumable), None)


def _repeating(name: str) -> str:
    return f"repeat the command with: {shlex.join(['-n', name, '--resume', 'auto'])}"


def _check_folders(runs: Sequence[Request], name: str) -> None:
    """Now, and not hours later when the turn of a seed comes."""
    for one in runs:
        folder = one.folder()
        if not folder.resumable:
            folder.refuse_if_used()
        elif not one.resume:
            raise UserError(
                f"{folder.path} holds a run already. Choose another name with -n, or to continue, "
                f"{_repeating(name)}"
            )
