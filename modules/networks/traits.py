"""The traits that a network declares, so that no other code needs to know its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """The value of a network's class attribute `traits`. A network without one has these defaults.

    A network that works on groups of `column_stride` columns says so by its base class instead,
    which is `GroupedNetwork`.
    """

    # The features that may come first in its input. If there are none, any feature may.
    first_features: tuple[str, ...] = ()
    # The keys of the section `network` that have no effect on it, and are refused.
    unused_keys: tuple[str, ...] = ()
    # Whether it has activations of the image's full size, by which its memory can be estimated.
    full_size_activations: bool = True
