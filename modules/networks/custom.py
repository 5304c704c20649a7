"""A user's own network. Only a flag or an argument leads here, never a file's content."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from torch import Tensor, nn

from rangeseg.common.errors import UserError, first_line

Factory = Callable[[int, int], nn.Module]


def import_factory(name: str) -> Factory:
    """`package.module:Name` or `path/file.py:Name`."""
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(f"--network {name}: write FILE.py:NAME or MODULE:NAME.")
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise UserError(f"--network {name}: there is no file {place}.")
        sys.path.insert(0, str(Path(place).resolve().parent))
        place = Path(place).stem
    try:
        return getattr(import_module(place), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"--network {name}: {first_line(error)}.") from None


class Custom(nn.Module):
    """Gives a user's module the contract of `Network`."""

    def __init__(self, factory: Factory | str, classes: int, aux: bool) -> None:
        super().__init__()
        self.classes, self.aux = classes, aux
        self.module = (import_factory(factory) if isinstance(factory, str) else factory)(5, classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        result = self.module(image)
        heads = [result] if isinstance(result, Tensor) else list(result)
        wanted = (len(image), self.classes, *image.shape[2:])
        if heads[0].shape != wanted:
            raise UserError(
                f"the network gave logits of shape {tuple(heads[0].shape)}, not {wanted}."
            )
        return heads if self.aux else heads[:1]
