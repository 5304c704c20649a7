"""Run under torchrun by test_processes.py: each rank writes down what it has computed."""

import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from rangeseg.common.device import choose_compute
from rangeseg.common.distributed.cluster import joined, launched_as
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.torch_labeller import restore_network
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks.sync_norm import synchronise_norms
from rangeseg.modules.training.step import TrainStep
from rangeseg.modules.training.validation import Validator, validation_reader

CPU = choose_compute("fp32", "cpu")


def confusions(run, ranks):
    """Of all 7 scans, and of fewer scans than ranks."""
    model = open_checkpoint(run)
    network, refs = (
        restore_network(model, model.config, None),
        find_scans(model.config.data, "valid"),
    )
    network.bn.running_mean += ranks.rank  # as after training, only rank 0's count
    criterion = Criterion(model.config.arch.loss, ClassMap(model.config.data))
    read = validation_reader(model.config, CPU, 0)
    validators = [
        Validator(model.config, part, read, criterion, CPU, ranks) for part in (refs, refs[:1])
    ]
    return np.stack([validate(network, 64).points.counts for validate in validators])


def skipped_cleanly(run, ranks):
    model = open_checkpoint(run)
    network = restore_network(model, model.config, None)
    train_step = TrainStep(network, model.config.arch, ClassMap(model.config.data), CPU, ranks)
    before = deepcopy(network.state_dict())
    images = torch.randn(1, model.config.sensor.channels, 16, 64)
    images *= np.nan if ranks.rank == ranks.size - 1 else 1
    outcome = train_step.step(
        [Batch(images, torch.ones(1, 16, 64), MicroBatch(0, (0,), (0,), 1, 1))], 0.1, 0
    )
    kept = (
        torch.equal(before[k], v) for k, v in network.state_dict().items() if v.is_floating_point()
    )
    return bool(outcome.skipped) and all(kept)


def norm_error(ranks):
    """Against one norm over all scans. Rank r has r + 1, and the last rank's are padding."""
    torch.manual_seed(0)
    scans = [3 * torch.randn(r + 1, 4, 3, 5) + 10 for r in range(ranks.size)]
    grads = [torch.randn_like(x) for x in scans]
    real = ranks.size - 1
    plain = torch.nn.BatchNorm2d(4)
    torch.nn.init.normal_(plain.weight)
    (own,) = synchronise_norms(deepcopy(plain))
    own.counted = ranks.rank < real

    everything = torch.cat(scans[:real]).requires_grad_()
    wanted = plain(everything)
    wanted.backward(torch.cat(grads[:real]))
    x = scans[ranks.rank].requires_grad_()
    found = own(x)
    found.backward(grads[ranks.rank] * own.counted)

    pairs = [(own.running_mean, plain.running_mean), (own.running_var, plain.running_var)]
    for mine, theirs in zip(own.parameters(), plain.parameters(), strict=True):
        pairs.append((ranks.sum(mine.grad), theirs.grad))
    if own.counted:
        part = slice(sum(range(ranks.rank + 1)), sum(range(ranks.rank + 2)))
        pairs += [(found, wanted[part]), (x.grad, everything.grad[part])]
    else:
        pairs.append((x.grad, 0))
    return max((a - b).abs().max().item() for a, b in pairs)


if __name__ == "__main__":
    trained, folder = map(Path, sys.argv[1:])
    with joined(launched_as(), CPU.device) as own:
        np.savez(
            folder / f"{own.rank}.npz",
            confusions=confusions(trained, own),
            skipped_cleanly=skipped_cleanly(trained, own),
            norm_error=norm_error(own),
        )
