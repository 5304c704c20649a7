"""`--loss`: a user's own terms beside the built-in ones."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rangeseg.common.errors import UserError, describe, did_you_mean
from rangeseg.config.load import Config
from rangeseg.config.schema import match
from rangeseg.dataset.classes import NO_CLASS, ClassMap
from rangeseg.modules.losses import TERMS, Term, extras_of
from rangeseg.modules.user_code import UserCode


def with_user_terms(config: Config, parts: Sequence[UserCode]) -> Config:
    """Return `config` with the user's terms in `loss.terms`, at weight 1 unless it names them.

    A user's term takes the place of a built-in one of the same name.
    """
    user_names = [code.name for code in parts]
    for name in user_names:
        if user_names.count(name) > 1:
            raise UserError(f"--loss: two terms are called '{name}'. Rename one of them.")
    losses: dict[str, float] = {}
    for given, weight in config.arch.loss.terms.items():
        term = given if given in user_names else match(given, user_names) or match(given, TERMS)
        if term is None:
            hint = did_you_mean(given, [*TERMS, *user_names])
            raise UserError(
                f"loss.terms: there is no term '{given}'. {hint} "
                f"For one of your own, pass --loss FILE.py:{given}"
            )
        if term in losses:
            raise UserError(f"loss.terms: '{given}' is the same term as '{term}'. Keep one.")
        losses[term] = weight
    for name in user_names:
        losses.setdefault(name, 1)
    return config.changed({"loss.terms": losses})


def user_terms(parts: Sequence[UserCode], config: Config, device: torch.device) -> dict[str, Term]:
    """Return the user's terms by name. Each is tried once, so that a mistake shows early."""
    classes = ClassMap(config.data)
    size = config.sensor.img_prop
    with torch.random.fork_rng(devices=[]):
        for code in parts:
            logits = torch.randn(2, classes.count, size.height, size.width).to(device)
            logits.requires_grad_()
            targets = torch.randint(classes.count, (2, size.height, size.width)).to(device)
            targets[:, 0] = NO_CLASS if classes.void == classes.count else classes.void
            weights = logits.new_tensor(classes.weights(config.arch.loss.weight_epsilon))
            try:
                _as_term(code, device)(logits, targets, weights, logits.softmax(1)).backward()
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"{code}: {describe(error)}") from error
    return {code.name: _as_term(code, device) for code in parts}


def _as_term(code: UserCode, device: torch.device) -> Term:
    """Return the user's function or class as a term of the loss that checks its own result."""
    function: Any = code.target
    if inspect.isclass(code.target):
        try:
            inspect.signature(code.target).bind()
        except TypeError as error:
            raise UserError(f"{code}: a class must need no arguments ({error}).") from error
        function = code.target()
    if isinstance(function, nn.Module):
        if any(parameter.requires_grad for parameter in function.parameters()):
            raise UserError(f"{code}: it has parameters, and only the network's are trained.")
        function.to(device)

    declared = function.forward if isinstance(function, nn.Module) else function
    wanted = extras_of(declared)
    try:
        inspect.signature(declared).bind("logits", "targets", **dict.fromkeys(wanted))
    except TypeError as error:
        raise UserError(f"{code}: a term takes (logits, targets), but {error}.") from error

    def term(
        logits: Tensor, targets: Tensor, class_weights: Tensor, probabilities: Tensor
    ) -> Tensor:
        # Copies, so that a change in place does not reach the other terms.
        offered = {"class_weights": class_weights, "probabilities": probabilities}
        extras = {name: offered[name].clone() for name in wanted}
        value = function(logits.clone(), targets.clone(), **extras)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
            raise UserError(f"{code}: a term must give a tensor of one value; got {found}.")
        if logits.requires_grad and not value.requires_grad:
            raise UserError(
                f"{code}: its result has no gradient, so it would train nothing. Compute it from "
                "the logits without argmax or detach; for a zero, return 0 * logits.sum()."
            )
        return value.reshape(()).float()

    return term
