"""Recomputing cheap tensors in the backward pass instead of keeping them.

A batch norm keeps its input for the backward pass anyway, and all that follows up to the next
convolution is quick to compute from that. So while the network runs, each such result is given a
recipe, and autograd keeps the recipe in the place of the tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

Recipe = Callable[[], Tensor]
# Narrower layers hold little memory, and recomputing would be a large part of their time.
MIN_CHANNELS = 64
STEM_LAYERS = 3
ACTIVATIONS = (F.hardswish, F.leaky_relu, F.silu, F.relu)


class Recipes(TorchFunctionMode):
    """A mode that sees each torch function of the network, and notes how to repeat its result."""

    def __init__(self) -> None:
        super().__init__()
        # Tensor -> its recipe, which gives a new tensor, and the version that the recipe is for.
        self._noted = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recipe: Recipe | None
        if func is F.batch_norm and kwargs["training"] and _is_wide(args[0]):
            result, recipe = self._batch_norm(*args, **kwargs)
        else:
            # Before the call, which may change its first argument in place.
            recipe = self._recipe_for(func, args, kwargs)
            result = func(*args, **kwargs)
        if recipe is not None:
            self._noted[result] = recipe, result._version
        return result

    def _recipe_for(self, func: Any, args: Sequence[Any], kwargs: Any) -> Recipe | None:
        """Return a recipe for this call's result if the call is cheap and that saves memory."""
        if func in ACTIVATIONS and (source := self._noted_recipe(args[0])):
            return lambda: func(source(), **{**kwargs, "inplace": True})
        if func is Tensor.add_ and (first := self._noted_recipe(args[0])):
            if not isinstance(args[1], Tensor):
                return None
            second = self.recipe_of(args[1])
            return lambda: first().add_(second(), **kwargs)
        if func is F.interpolate and _is_wide(args[0]):
            small, others = self.recipe_of(args[0]), args[1:]
            return lambda: func(small(), *others, **kwargs)
        if func is torch.cat and args[1:] == (1,) and self._noted_recipe(args[0][0]):
            return self._joining(args[0])
        return None

    def _batch_norm(
        self, x: Tensor, running_mean: Tensor, running_var: Tensor, **settings: Any
    ) -> tuple[Tensor, Recipe]:
        weight, bias = settings["weight"], settings["bias"]
        result, mean, inverse_std = torch.native_batch_norm(
            x, weight, bias, running_mean, running_var, True, settings["momentum"], settings["eps"]
        )
        source, variance = self.recipe_of(x), inverse_std.detach() ** -2

        def again() -> Tensor:
            return torch.native_batch_norm(source(), weight, bias, mean, variance, False, 0, 0)[0]

        return result, again

    def _joining(self, tensors: Sequence[Tensor]) -> Recipe:
        recipes = [self.recipe_of(x) for x in tensors]
        widths = [x.shape[1] for x in tensors]
        shape, dtype = (len(tensors[0]), sum(widths), *tensors[0].shape[2:]), tensors[0].dtype
        for x in tensors:
            dtype = torch.promote_types(dtype, x.dtype)

        def again() -> Tensor:
            # Map by map, since this is the moment of a step's peak memory.
            joined = torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
            for part, recipe in zip(joined.split(widths, 1), recipes, strict=True):
                part.copy_(recipe())
            return joined

        return again

    def _noted_recipe(self, tensor: Tensor) -> Recipe | None:
        """Return the tensor's recipe, or None if it has none or was changed in place since."""
        recipe, version = self._noted.get(tensor, (None, None))
        return recipe if version == tensor._version else None

    def recipe_of(self, tensor: Tensor) -> Recipe:
        """Return the tensor's noted recipe, or else one that simply keeps the tensor."""
        if recipe := self._noted_recipe(tensor):
            return recipe
        kept, version = tensor.detach(), tensor._version

        def unchanged() -> Tensor:
            # Autograd skips this check of its own for all that passes through its hooks.
            if kept._version != version:
                raise RuntimeError(
                    "a tensor needed for gradient computation has been modified by an inplace "
                    "operation"
                )
            return kept

        return unchanged


def _is_wide(x: Tensor) -> bool:
    return x.requires_grad and x.dim() == 4 and x.shape[1] >= MIN_CHANNELS


def _follow(recipe: Recipe) -> Tensor:
    with torch.no_grad():
        return recipe()


class Recomputing(nn.Module):
    """A wrapper that runs a network so that autograd keeps recipes in the place of tensors."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor, **extras: Tensor) -> Any:
        recipes = Recipes()
        with recipes, torch.autograd.graph.saved_tensors_hooks(recipes.recipe_of, _follow):
            return self.network(image, **extras)


def with_recomputing(network: nn.Module) -> nn.Module:
    """Wrap `network` in `Recomputing` if that saves much memory, and else return it as it is.

    It pays if a batch norm of the stem is wide, since that works at full resolution, or if a
    quarter of all batch norms are.
    """
    norms = (m for m in network.modules() if type(m) is nn.BatchNorm2d and m.training)
    wide = [norm.num_features >= MIN_CHANNELS for norm in norms]
    if any(wide[:STEM_LAYERS]) or 4 * sum(wide) > len(wide):
        return Recomputing(network)
    return network
