"""Tries a user's network on one batch, so that a mistake shows before the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch

from rangeseg.common.errors import UserError, describe
from rangeseg.config.load import Config
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.training.step import TrainStep
from rangeseg.modules.user_code import UserCode


def try_network(step: TrainStep, batch: Batch, config: Config, code: UserCode) -> None:
    """Run a copy of the network on a batch as training does, and on an image as validation does."""
    network = deepcopy(step.network)
    checked = CheckedNetwork(network, step.traits, step.classes.count, config.arch.trains_aux_heads)
    images, targets = (part[:2].to(step.compute.device) for part in (batch.images, batch.targets))
    with _naming(code, ""), step.compute.autocast():
        targets, _ = step.targets_at_logits(images, targets)
        heads, losses = checked(images, step.shown(targets, len(images)))
        step.check_losses(losses)
    whole = images.new_zeros(1, *images.shape[1:3], config.arch.width_at(0))
    columns = min(images.shape[3], whole.shape[3])
    whole[..., :columns] = images[:1, ..., :columns]
    advice = (
        " That was on a whole image. If it takes only one size, declare Traits(input_size=...)."
    )
    with _naming(code, advice), step.compute.autocast(), torch.no_grad():
        checked.eval()(whole)
    source, weight = config.chosen.get("loss.aux_weight", ("", 0))
    if source == "--set" and weight and len(heads) == 1:
        raise UserError(f"--set: loss.aux_weight has no effect, since {code} has one head.")


@contextmanager
def _naming(code: UserCode, advice: str) -> Iterator[None]:
    try:
        yield
    except (UserError, RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(f"{code}: {describe(error)}{advice}") from error
