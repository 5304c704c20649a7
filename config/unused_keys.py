"""Finds the keys that a user has set although they have no effect, as in a false ablation."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatch

from rangeseg.common.errors import refuse
from rangeseg.config.arch import Arch, Network
from rangeseg.config.load import Config

# The keys of the section `network` that only a network itself reads.
NETWORK_KEYS = ("activation", "channels", "blocks", "voxel_size", "head_channels")
# The augmentations that a scan gets only with `train.augment.probability`.
BY_CHANCE = (
    *("drop", "mirror", "shift", "rotate", "scale", "jitter"),
    *("intensity_scale", "intensity_drop", "beam_drop"),
)


def why_unused(key: str, arch: Arch, network_keys: Collection[str] = NETWORK_KEYS) -> str | None:
    """Return the setting under which a dotted `key` has no effect, or None if it has one.

    `network_keys` are those of the section `network` that the network reads.
    """
    augment, schedule, method = arch.train.augment, arch.optimizer.schedule, arch.post.method
    schedules = {"cosine", "decay", "one_cycle"} - {schedule}
    unread = [f"network.{name}" for name in NETWORK_KEYS if name not in network_keys]
    by_chance = [f"train.augment.{name}" for name in BY_CHANCE]
    cycles = ["optimizer.cosine.first_cycle", "optimizer.cosine.cycle"]
    # Each rule has the keys, whether they are unused now, and the reason.
    rules: list[tuple[list[str], bool, str]] = [
        (unread, True, f"on the network {arch.network.name}"),
        (["network.name"], arch.network.name == "custom", "beside --network"),
        (["dataset.sensor.coordinates"], True, "since the network declares it"),
        ([f"optimizer.{name}.*" for name in schedules], True, f"with the schedule {schedule}"),
        (cycles, bool(arch.optimizer.cosine.restarts), "with optimizer.cosine.restarts"),
        (["loss.aux_weight"], not arch.network.aux_heads, "without network.aux_heads"),
        (["post.knn.*"], method not in ("knn", "nearest"), f"with post.method {method}"),
        (by_chance, not augment.probability, "while train.augment.probability is 0"),
        (["train.augment.shift_scale"], not augment.shift, "while train.augment.shift is 0"),
        (["*.paste_classes"], not (augment.objects or augment.polar_paste), "with nothing pasted"),
    ]
    reasons = (why for keys, holds, why in rules if holds and any(fnmatch(key, k) for k in keys))
    return next(reasons, None)


def without_unread_keys(config: Config, network_keys: Collection[str]) -> Config:
    """Return `config` with the defaults of the keys that its network does not read.

    A preset or a whole file may have set them, and they must not tell two runs apart.
    """
    unread = {key: getattr(Network(), key) for key in NETWORK_KEYS if key not in network_keys}
    network = config.arch.network.model_copy(update=unread)
    return replace(config, arch=config.arch.model_copy(update={"network": network}))


def refuse_unused_keys(config: Config, network_keys: Collection[str]) -> None:
    """Refuse the keys that the user has set without effect. Turning a part off is always true.

    A file may hold settings to switch between, as CENet's do, so there only the network's count.
    """
    values, usual, problems = config.flat(), Network().model_dump(mode="json"), []
    for key, (source, value) in config.chosen.items():
        name = key.removeprefix("network.")
        counts = source == "--set" or (name in NETWORK_KEYS and values[key] != usual[name])
        if (
            counts
            and value
            and value != "custom"
            and (why := why_unused(key, config.arch, network_keys))
        ):
            problems.append(f"{source}: {key} has no effect {why}. Leave it out.")
    refuse(problems)
