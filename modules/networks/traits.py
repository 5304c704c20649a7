"""The traits that a network declares, so that no other code needs to know its name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """What a network needs. Its class or function declares that in the attribute `traits`."""

    # Three more channels follow its features: each pixel's x, y and z in metres, with z upright.
    coordinates: bool = False
    # In training, it is called with `targets`: the classes (B, H, W), and -100 where none counts.
    targets: bool = False
    # The only height and width that it takes. Other images reach it in windows of that size.
    input_size: tuple[int, int] | None = None
    # The keys of the section `network` that it gets as keywords. `sensor` stands for the sensor's.
    keys: tuple[str, ...] = ()
    # It may be sped up: it takes channels-last tensors, its convolutions may be cast to 16 bits or
    # recomputed, and every step uses all of its weights.
    optimise: bool = False
    # The features that may come first in its input. If there are none, any feature may.
    first_features: tuple[str, ...] = ()
    # From the sensor's features to the names of the channels that its first layer reads.
    input_names: Callable[[Sequence[str]], list[str]] = list


def traits_of(network: object) -> Traits:
    """Return the traits of a network, or of the class or function that builds it."""
    return getattr(network, "traits", Traits())
