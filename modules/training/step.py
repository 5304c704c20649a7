"""One optimiser step, without waiting for the device."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from rangeseg.common.cpu import adapt_spinning
from rangeseg.common.device import Compute, constant
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.exportable import look_up
from rangeseg.config.arch import Arch, Train
from rangeseg.dataset.classes import NO_CLASS, ClassMap
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.modules.checkpoint import OptimizerState, Weights
from rangeseg.modules.losses import Criterion, Loss, Term
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork
from rangeseg.modules.networks.cpu import speed_up
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.networks.sync_norm import synchronise_norms
from rangeseg.modules.networks.traits import traits_of
from rangeseg.modules.optim.optimizer import build_optimizer, freeze
from rangeseg.modules.optim.subnormals import flush_optimizer, flush_tiny
from rangeseg.modules.scores.confusion_matrix import count_pairs

# Fewer scans in a pass give batch norm poor statistics, and leave a GPU mostly waiting.
MIN_SCANS_PER_GPU = 2
# A GPU flushes tiny numbers only every so many steps, which are too few to make one subnormal.
GPU_FLUSH_STEPS = 16


class Outcome(NamedTuple):
    """This rank's part of a step, still on the device. A skipped step has zeros."""

    loss: Tensor  # sums over the ranks to the step's loss
    terms: Tensor  # (T,): likewise for each term of the loss, before its weight
    skipped: Tensor  # the same on all ranks
    unsound: Tensor  # whether a skip would be a fault, and not just fp16's scaler at work
    counts: Tensor  # pixels, (C + 1, C + 1)
    predicted: Tensor  # (H, W), of the first image; whole only for `logging.draw_training`


def synchronises_norms(config: Train, on_gpu: bool, ranks: int) -> bool:
    """Tell whether batch norm pools all ranks. That is slow, so `auto` does it only if it must."""
    if ranks == 1:
        return False
    if config.sync_bn == "auto":
        return on_gpu and config.batch_size < MIN_SCANS_PER_GPU * ranks * config.accumulate
    return config.sync_bn


class Buffers:
    """Some of a network's buffers, read and written as one vector."""

    def __init__(self, buffers: list[Tensor], device: torch.device) -> None:
        self.buffers, self.device = buffers, device

    def read(self) -> Tensor:
        """Return a copy of the network's buffers, such as its norms' means, as one vector."""
        if not self.buffers:
            return torch.zeros(0, device=self.device)
        return torch.cat([buffer.flatten() for buffer in self.buffers])

    def write(self, vector: Tensor) -> None:
        if not self.buffers:
            return
        parts = vector.split([buffer.numel() for buffer in self.buffers])
        shaped = [part.view_as(buffer) for part, buffer in zip(parts, self.buffers, strict=True)]
        torch._foreach_copy_(self.buffers, shaped)  # one kernel launch instead of one for each


class TrainStep:
    """The network in training, with its loss, its optimiser and the average of its weights."""

    def __init__(
        self,
        network: nn.Module,
        arch: Arch,
        classes: ClassMap,
        compute: Compute,
        ranks: Ranks,
        user_terms: Mapping[str, Term] | None = None,
    ) -> None:
        self.arch, self.classes, self.compute, self.ranks = arch, classes, compute, ranks
        config = arch.train
        device = compute.device
        self.sound = True  # false if a step has failed half-way through changing the weights

        synchronised = synchronises_norms(config, compute.on_gpu, ranks.size)
        self.synced_norms = synchronise_norms(network) if synchronised else []
        self.network = network.to(device).train()
        self.parameters = freeze(network, config.freeze)
        self.average = deepcopy(network).requires_grad_(False) if arch.optimizer.ema else None
        self.statistics = Buffers([b for b in network.buffers() if b.is_floating_point()], device)
        self.counters = Buffers([b for b in network.buffers() if b.dtype == torch.long], device)

        self.criterion = Criterion(arch.loss, classes, device, user_terms)
        self.traits = traits_of(network)
        self.loss_names: list[str] | None = None  # of the network's own losses, once it has run
        self.barred = torch.from_numpy(classes.ignored).to(device)[:, None, None] * -1e30
        self.optimizer = build_optimizer(self.parameters, arch.optimizer)
        self.scaler = torch.GradScaler(device.type, enabled=compute.precision == "fp16")

        # `forward` is the network with all that makes it fast wrapped round it.
        forward: Any = network if config.compile else speed_up(network, config, device)
        self.loss_of: Callable[[Sequence[Tensor], Tensor], Loss] = self.criterion
        if config.compile:
            forward = torch.compile(forward, dynamic=False)
            self.loss_of = torch.compile(self.criterion.__call__, dynamic=False)
        forward = CheckedNetwork(forward, self.traits, classes.count, arch.trains_aux_heads)
        self.parallel = self._over_all_ranks(forward) if ranks.size > 1 else None
        self.forward: Any = self.parallel or forward

    def _over_all_ranks(self, network: nn.Module) -> DistributedDataParallel:
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first
        # step, which would change the order of sums, and so the bits, after a resume.
        search = not (self.compute.on_gpu and self.traits.optimise)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return DistributedDataParallel(
                network, broadcast_buffers=False, find_unused_parameters=search
            )

    @property
    def eval_network(self) -> nn.Module:
        """The network that is validated and published."""
        return self.network if self.average is None else self.average

    @property
    def term_names(self) -> list[str]:
        """The names of an `Outcome`'s terms: those of the loss, and then the network's own."""
        return [*self.criterion.terms, *(self.loss_names or ())]

    def step(self, batches: Sequence[Batch], lr: float, step: int) -> Outcome:
        """Sum the gradients of the micro-batches, then update the weights if all is finite."""
        adapt_spinning()
        statistics_before = self.statistics.read()
        passes = self._run_passes(batches, statistics_before)
        *summed, predictions = zip(*passes, strict=True)
        loss, terms, counts = (reduce(torch.add, parts) for parts in summed)
        unsound = self._is_unsound(loss)

        self.sound = False
        skipped = self._update_weights(lr)
        statistics = torch.where(skipped, statistics_before, self.statistics.read())
        if not self.compute.on_gpu or step % GPU_FLUSH_STEPS == 0:
            flush_optimizer(self.optimizer)
            flush_tiny([statistics])
        self.statistics.write(statistics)
        self._update_average(step)
        self.sound = True

        return Outcome(
            loss=torch.where(skipped, constant(0, loss), loss),
            terms=torch.where(skipped, constant(0, terms), terms),
            skipped=skipped,
            unsound=unsound,
            counts=torch.where(skipped, constant(0, counts), counts),
            predicted=predictions[0],
        )

    def _is_unsound(self, loss: Tensor) -> Tensor:
        """Tell whether skipping this step is a fault, and not just fp16's scaler adjusting."""
        if not self.scaler.is_enabled():
            return torch.ones_like(loss, dtype=torch.bool)
        return loss.isnan() | (self.scaler.scale(constant(1, loss)) <= 1)

    def _run_passes(
        self, batches: Sequence[Batch], statistics_before: Tensor
    ) -> list[tuple[Tensor, ...]]:
        """Run each batch forward and backward. If one fails, restore the norms' statistics."""
        counters_before = self.counters.read()
        self.optimizer.zero_grad()
        passes = []
        try:
            for batch in batches:
                with self._exchanging_gradients(batch is batches[-1]):
                    passes.append(self._forward_and_backward(batch))
        except Exception:
            with suppress(RuntimeError):  # a GPU that has failed takes no further work
                self.sound = False
                self.statistics.write(statistics_before)
                self.counters.write(counters_before)
                self.sound = True
            raise
        return passes

    def _exchanging_gradients(self, wanted: bool) -> AbstractContextManager[object]:
        return self.parallel.no_sync() if self.parallel and not wanted else nullcontext()

    def _forward_and_backward(self, batch: Batch) -> tuple[Tensor, ...]:
        """Run one pass. Return its loss, its terms, its confusion, and one image's classes."""
        images = batch.images.to(self.compute.device, non_blocking=True)
        targets = batch.targets.to(self.compute.device, non_blocking=True)
        real, weight = batch.real, batch.micro_batch.weight
        for norm in self.synced_norms:
            norm.counted = not batch.micro_batch.is_padding

        targets, groups = self.targets_at_logits(images, targets)
        with self.compute.autocast():
            heads, losses = self.forward(images, self.shown(targets, real))
        # Without a real scan, the loss must still reach every head. Its weight is 0 then.
        scored = heads if real in (0, len(images)) else [head[:real] for head in heads]
        loss = self._with_losses(self.loss_of(scored, targets[: len(scored[0])]), losses)
        # Zero times a non-finite number is NaN. So a bad loss or statistic spoils the gradient,
        # which all ranks share, and they all skip.
        spoilt = 0 * (loss.total.detach() + self.statistics.read().sum())
        # DDP takes the ranks' mean, and the weights are shares of a sum.
        self.scaler.scale(loss.total).backward(spoilt + weight * self.ranks.size)
        share = spoilt.add(loss.total.detach(), alpha=weight)

        logits, size = heads[0].detach(), targets.shape[1:]
        predicted = self._classes_of(self.criterion.counted(logits, size))
        truth = self.criterion.counted(targets[:, None], size)
        counts = count_pairs(predicted[:real], truth[:real], self.classes.count)
        if self.arch.logging.draw_training:
            predicted = self._classes_of((groups.widened(logits) if groups else logits)[:1])
        return share, loss.terms * weight, counts, predicted[0]

    def targets_at_logits(
        self, images: Tensor, targets: Tensor
    ) -> tuple[Tensor, ColumnGroups | None]:
        """Return the targets (B, H, w) of the network's logits, and its groups if it has any."""
        if isinstance(self.network, GroupedNetwork) and self.network.trains_on_groups:
            groups = ColumnGroups(images[:, :1], self.network.stride)
            return groups.of_nearest(targets), groups
        return targets, None

    def shown(self, targets: Tensor, real: int) -> Tensor:
        """Return `targets` as a network that asks for them gets them: `NO_CLASS` where none counts.

        That is at empty pixels, at ignored classes, and in the padding after `real` images.
        """
        if not self.traits.targets:
            return targets
        table = [NO_CLASS if ignored else c for c, ignored in enumerate(self.classes.ignored)]
        shown = look_up(constant([*table, NO_CLASS], targets.long()), targets.long())
        shown[real or len(shown) :] = NO_CLASS  # a pass without a real image has a weight of 0
        return shown

    def check_losses(self, losses: dict[str, Tensor]) -> None:
        self.loss_names = sorted(losses) if self.loss_names is None else self.loss_names
        if sorted(losses) != self.loss_names or losses.keys() & self.criterion.terms:
            raise UserError(
                f"the network gave the losses {sorted(losses)}. They must be the same in every "
                f"step, and be named otherwise than {', '.join(self.criterion.terms)}."
            )

    def _with_losses(self, loss: Loss, losses: dict[str, Tensor]) -> Loss:
        """Add the network's own `losses` to the loss of its logits."""
        self.check_losses(losses)
        if not losses:
            return loss
        values = torch.stack([losses[name] for name in sorted(losses)])
        return Loss(loss.total + values.sum(), torch.cat([loss.terms, values.detach()]))

    def _classes_of(self, logits: Tensor) -> Tensor:
        """Return the best class (B, H, W) of logits (B, C, H, W), which is never an ignored one."""
        return (logits + self.barred).max(1).indices

    def _update_weights(self, lr: float) -> Tensor:
        """Take the optimiser's step. Return whether it was skipped for a non-finite gradient."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if clip_norm := self.arch.optimizer.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, clip_norm, norm)
        skipped = ~(norm < torch.inf)  # `isfinite` takes four launches
        if not self.scaler.is_enabled():
            # This is how a scaler, if there is one, tells a fused optimiser to skip.
            self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return skipped

    def _update_average(self, step: int) -> None:
        if self.average is None:
            return
        # A short memory at first, or the random start would linger.
        decay = min(self.arch.optimizer.ema, (1 + step) / (10 + step))
        averages = _floats_of(self.average)
        get_ema_multi_avg_fn(decay)(averages, _floats_of(self.network), step)
        flush_tiny(averages)

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState(
            live_weights=None if self.average is None else self.network.state_dict(),
            optimizer=self.optimizer.state_dict(),
            scaler=self.scaler.state_dict(),
        )

    def restore(self, weights: Weights, stored: OptimizerState) -> None:
        self.eval_network.load_state_dict(weights)
        if stored.live_weights:
            self.network.load_state_dict(stored.live_weights)
        self.optimizer.load_state_dict(stored.optimizer)
        if stored.scaler:
            self.scaler.load_state_dict(stored.scaler)


def _floats_of(network: nn.Module) -> list[Tensor]:
    """Return the network's weights and its norms' statistics."""
    return [t for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]
