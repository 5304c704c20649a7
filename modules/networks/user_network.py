"""`--network`: a user's own module in the place of a built-in network."""

from collections.abc import Callable

from torch import Tensor, nn

from rangeseg.common.errors import UserError
from rangeseg.modules.networks.traits import Traits

# (input channels, classes) -> the module.
Factory = Callable[[int, int], nn.Module]


class Custom(nn.Module):
    """A wrapper that checks what the user's module returns, and gives it as a list of logits."""

    traits = Traits(full_size_activations=False)

    def __init__(self, factory: Factory, in_channels: int, classes: int, aux: bool) -> None:
        super().__init__()
        self.classes = classes
        self.aux = aux
        self.module = factory(in_channels, classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        result = self.module(image)
        heads = [result] if isinstance(result, Tensor) else list(result)
        wanted = (len(image), self.classes, *image.shape[2:])
        if heads[0].shape != wanted:
            raise UserError(
                f"the network gave logits of shape {tuple(heads[0].shape)}, not {wanted}."
            )
        return heads if self.aux else heads[:1]
