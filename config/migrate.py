"""Lifts what an earlier rangeseg has stored to today's form. No other module knows an older form.

Each function takes the plain content of one kind of file, and returns it as this release would
have written it. A key that did not exist yet gets the value that keeps the old behaviour, which
need not be today's default. So a default is free to change.

Format 1 is that of version 0.1.0. Its first files lack keys that its last ones have. Its keys and
class tables are in CENet's spelling, which cenet.py translates whenever a configuration is loaded.

To change a stored form or a preset, raise `FORMAT`, add the step below or copy the preset into
config/former, and store samples of the last release under tests/stored.
"""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from rangeseg.common import ledger
from rangeseg.common.errors import UserError, refuse
from rangeseg.config.cenet import move_keys, put, take
from rangeseg.config.presets import PRESETS
from rangeseg.config.schema import Tree, match
from rangeseg.config.yaml_io import read_mapping

FORMAT = 3
# The two U-Nets. Up to format 2 both were called `unet`, and `voxel_size` chose between them.
UNETS = ("unet", "voxel_unet")
# Before this format, a U-Net got 512 columns if no file gave it any.
FIRST_WITH_FULL_WIDTH = 3
# In a prediction folder's record, this begins a source that is not known by its content.
_BY_TIME = "time:"
# The entries of an ONNX file's metadata that rangeseg reads. Other tools may have added theirs.
_EXPORT_KEYS = (
    *("form", "precision", "sensor", "post", "rangeseg"),
    *("class_names", "class_ids", "class_colors_rgb", "ignored_classes"),
)

# The keys that were added during format 1, with the values that describe the runs before them.
_ADDED_IN_FORMAT_1: Tree = {
    "arch": {
        "train": {
            "column_stride": 0,
            "losses": {"cross_entropy": 1.0, "lovasz": 1.5, "boundary": 1.0},
            "loss_pixels": 0,
            "epoch_steps": 0,
            "sync_bn": "auto",
            "augment": {"intensity_scale": 0, "intensity_drop": 0},
            "cpu_speedups": True,
            "validation_scans": 0,
        },
        "dataset": {
            "sensor": {
                "features": ["range", "x", "y", "z", "intensity"],
                "beams": [],
                "value_type": "float32",
                "xyz_scale": 1,
                "fillers": [],
                "filler_range": 0,
                "up": [0, 0, 1],
            }
        },
    },
    "data": {
        "topic": None,
        "label_type": "uint32",
        "skip_unlabelled": False,
        "score_no_returns": True,
    },
}
# The architecture keys that format 2 has added, with the values that describe the runs before them.
_KEYS_OF_FORMAT_2: Tree = {"network": {"voxel_size": 0}, "train": {"augment": {"objects": 0}}}
# The keys that the first checkpoints of format 2 lack, with the values for "not known".
_ADDED_IN_FORMAT_2: Tree = {"also_seen": [], "label_digests": {}}
# The keys that format 3 has added, with the values that describe the runs before them.
_KEYS_OF_FORMAT_3: Tree = {
    "arch": {
        "network": {"args": {}},
        "optimizer": {"cosine": {"restarts": []}, "fine_tuning": 1},
        "dataset": {"sensor": {"body": []}},
        "post": {"same_range": 0},
        "train": {"pretrained": "none", "augment": {"faults": 0}},
    },
    "data": {
        "split": {"train_share": 1, "assisted": [], "gap": 0},
        "poses": [],
        "train_label_root": None,
        "train_label_folder": None,
        "scored_classes": [],
    },
}
# The keys that 0.1.0 had added to CENet's section `train`, and their names today.
_SPELLING_OF_FORMAT_1 = {
    "train.channels": "network.channels",
    "train.blocks": "network.blocks",
    "train.column_stride": "network.column_stride",
    "train.head_channels": "network.head_channels",
    "train.losses": "loss.terms",
    "train.loss_pixels": "loss.pixels",
    "train.optimizer": "optimizer.name",
    "train.decay_norms": "optimizer.decay_norms",
    "train.clip_norm": "optimizer.clip_norm",
    "train.ema": "optimizer.ema",
    "train.one_cycle": "optimizer.one_cycle",
    "train.save_minutes": "logging.save_minutes",
    "train.save_epochs": "logging.save_epochs",
}
# The architecture presets of earlier formats are whole copies, NAME-FORMAT.yaml.
_FORMER_PRESETS = PRESETS / "former"
_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def lift_file(content: Tree, kind: str, source: object, preset_format: int) -> tuple[Tree, int]:
    """Return a file's keys in today's form, and the format whose preset it means if it names one.

    `kind` is "arch" or "data". A file that states no format, as CENet's do, is read as format 1,
    and means the presets of `preset_format`.
    """
    stated = take(content, "format")
    version = readable_format(stated[0] if stated else 1, source)
    if version < 3 and kind == "arch":
        # Beside these presets, `unet` was their own network, which has voxels.
        if any(match(name, ["small", "large"]) for name in take(dict(content), "preset")):
            for name in take(content, "network.name"):
                put(content, "network.name", "voxel_unet" if match(name, ["unet"]) else name)
        _lift_arch_keys(content, version, source)
    elif version < 3:
        for keys in take(dict(content), "arch_defaults"):
            _lift_arch_keys(keys, version, source)
        for by_network in take(dict(content), "network_defaults"):
            for keys in by_network.values() if isinstance(by_network, dict) else ():
                _lift_arch_keys(keys, version, source)
            for keys in take(deepcopy(by_network), "unet"):
                by_network.setdefault("voxel_unet", keys)
    return content, version if stated else preset_format


def _lift_arch_keys(keys: Any, version: int, source: object) -> None:
    """Give some architecture keys today's spelling, in place."""
    problems: list[str] = []
    move_keys(keys, _SPELLING_OF_FORMAT_1, f"{source}: ", problems)
    refuse(problems)
    # In format 1 this was a switch, and either setting took one sector of each scan.
    for sectors in take(keys, "train.sectors"):
        is_switch = str(sectors).lower() in ("true", "false", "yes", "no", "on", "off", "0")
        put(keys, "train.sectors", 1 if is_switch and version == 1 else sectors)


def read_preset(name: str, kind: str, version: int) -> Tree:
    """Return the keys that a preset had in the format `version`, in today's form."""
    copies = (_FORMER_PRESETS / f"{name}-{number}.yaml" for number in range(version, FORMAT))
    path = next(filter(Path.is_file, copies), PRESETS / kind / f"{name}.yaml")
    content = lift_file(read_mapping(path), kind, name, version)[0]
    if version == 1 and name in ("nuscenes", "rellis-3d"):
        content["network_defaults"] = None
    return content


def data_keys_of_run(stored: Tree, version: int) -> Tree:
    """Return the keys that a run of that format keeps, as their defaults have changed since."""
    return {"scoring": stored["scoring"]} if version == 1 and "scoring" in stored else {}


def with_unet_named(below: Tree, keys: Tree) -> Tree:
    """Return the `keys` of the section `network`, to be laid over those `below`.

    A `voxel_size` still chooses between the two U-Nets, and the name `unet` means no voxels.
    """
    if not match(keys.get("name", below.get("name")), UNETS):
        return keys
    if "voxel_size" not in keys:
        return keys | {"voxel_size": 0} if match(keys.get("name"), ["unet"]) else keys
    has_voxels = bool(str(keys["voxel_size"]).strip("0."))
    return keys | {"name": "voxel_unet" if has_voxels else "unet"}


def lift_checkpoint(content: Tree, source: object) -> Tree:
    """Return a checkpoint's dict in today's form."""
    version = readable_format(content["rangeseg_format"], source)
    if version == FORMAT:
        return content
    lifted = _ADDED_IN_FORMAT_2 | (_checkpoint_of_format_1(content) if version == 1 else content)
    lifted |= {"rangeseg_format": FORMAT, "config": _lift_config(content["config"], version)}
    lifted |= {"files_digest": "", "overlaps_training": False, "chances": [], "changes": []}
    lifted["user_code"] = [record | {"modules": {}} for record in lifted["user_code"]]
    return _without_wrapper(lifted) if _has_users_network(content["config"]) else lifted


def _has_users_network(config: Tree) -> bool:
    arch = config["arch"]
    return "custom" in (arch.get("network", {}).get("name"), arch["train"].get("pipeline"))


def _without_wrapper(content: Tree) -> Tree:
    """Lift a user's network, which was held in a wrapper called `module`, and in channels-last."""
    train = content["config"]["arch"]["train"]
    train["freeze"] = [part.removeprefix("module.") for part in train.get("freeze", [])]
    for key in ("state_dict", "live_weights"):
        if content.get(key):
            content[key] = {name.removeprefix("module."): w for name, w in content[key].items()}
    # A fused optimiser takes its state to lie in memory as the weights do.
    for state in content.get("optimizer", {}).get("state", {}).values():
        state.update({name: tensor.contiguous() for name, tensor in state.items()})
    return content


def _checkpoint_of_format_1(content: Tree) -> Tree:
    weights = content["state_dict"].items()
    parameters = sum(w.numel() for name, w in weights if not name.endswith(_NORM_BUFFERS))
    added: Tree = {
        "relative_root": ".",
        "fingerprint": "",
        "validated_on": [],
        "user_code": [],
        "parameters": parameters,
        "pretrained": None,
        "minutes": None,
        "preset_format": 1,
    }
    lifted = added | content
    for scans in ("trained_on", "validated_on"):
        lifted[scans] = _lift_scan_keys(lifted[scans])
    if "state" in content:
        lifted["state"] = {"term_sums": {}, "term_samples": 0} | content["state"]
    return lifted


def lift_prediction_record(content: Tree, source: object) -> Tree:
    """Return the record of a prediction folder in today's form."""
    version = readable_format(content.get("format", 1), source)
    content = {"counts": {}, "inputs": []} | content
    content |= {"format": FORMAT, "config": _lift_config(content["config"], version)}
    if "digests" not in content:
        settings = {"format": "label"} | content["settings"]
        # A scan was known by its name, size and time, and the written files had no digests.
        sources = {name: f"{_BY_TIME}{source}" for name, source in content["sources"].items()}
        content |= {"settings": settings, "sources": sources, "digests": {}, "marks": {}}
    file_format = content["settings"]["format"]
    for name, key in content["sources"].items():
        if key.startswith(_BY_TIME):
            stem = name.rpartition(".")[0]
            labels = name if file_format == "label" else f"{stem}.{file_format}"
            for file in (labels, f"{stem}.confidence.npy"):
                content["digests"].setdefault(file, "")
    return content


def is_earlier_source(source: str, short_key: str, modified: float) -> bool:
    """Tell whether a record's `source` names a scan of that `short_key` and time of change."""
    return source == f"{_BY_TIME}{short_key}:{int(modified)}"


def lift_export(stored: dict[str, str], source: object) -> Tree:
    """Return rangeseg's entries in an ONNX file's metadata, parsed and in today's form."""
    metadata = {key: json.loads(stored[key]) for key in _EXPORT_KEYS if key in stored}
    entry: Tree = (
        metadata["rangeseg"] if "rangeseg" in metadata else _from_public_metadata(metadata)
    )
    entry = {"pretrained": False} | entry
    version = readable_format(entry["format"], source)
    if version == 1:
        entry["trained_on"] = _lift_scan_keys(entry["trained_on"])
    entry |= {"format": FORMAT, "config": _lift_config(entry["config"], version)}
    return {"precision": "fp32"} | metadata | {"rangeseg": entry}


def data_of_earlier_export(digest: str) -> Tree:
    """Return the keys that say where an exported model's scans are, if 0.2.0 has noted them."""
    notes = ledger.recall(digest, "exports")
    return json.loads(notes[-1]) if notes else {}


def _from_public_metadata(metadata: Tree) -> Tree:
    """Rebuild rangeseg's own entry for the first exports, which held only sensor and classes."""
    names, ids, colours = (metadata[f"class_{key}"] for key in ("names", "ids", "colors_rgb"))
    ignored = metadata["ignored_classes"]
    classes = [
        {"name": name, "ids": [raw_id], "color": colour, "ignore": index in ignored}
        for index, (name, raw_id, colour) in enumerate(zip(names, ids, colours, strict=True))
    ]
    config = {
        "arch": {"dataset": {"sensor": metadata["sensor"]}, "post": metadata["post"]},
        "data": {"classes": classes, "split": {}},
    }
    return {"format": 1, "config": config, "profile": {}, "trained_on": []}


def _lift_config(config: Tree, version: int) -> Tree:
    """Lift the configuration that a checkpoint, a prediction folder or an export stores."""
    if version == 1:
        config = _with_missing(config, _ADDED_IN_FORMAT_1)
        config["arch"]["train"]["sectors"] = 1
        _lift_arch_keys(config["arch"], version, "the stored configuration")
    if version < 3:
        config = _with_missing(
            _with_missing(config, {"arch": _KEYS_OF_FORMAT_2}), _KEYS_OF_FORMAT_3
        )
        network, sensor = config["arch"]["network"], config["arch"]["dataset"]["sensor"]
        has_voxels = network.get("name") == "unet" and network["voxel_size"] > 0
        config["arch"]["dataset"] = {"sensor": sensor | {"coordinates": has_voxels}}
    return config


def _with_missing(tree: Tree, added: Tree) -> Tree:
    """Return a copy of `tree` that has the keys of `added` which it lacked."""
    result = dict(tree)
    for key, value in added.items():
        if isinstance(value, dict) and key != "losses":  # that table is one value
            result[key] = _with_missing(tree.get(key, {}), value)
        else:
            result.setdefault(key, value)
    return result


def _lift_scan_keys(keys: list[str]) -> list[str]:
    """Turn ID:SIZE into ID:SIZE:#, a key whose digest is empty and so matches any content."""
    return [key if key.rpartition(":")[2].startswith("#") else f"{key}:#" for key in keys]


def readable_format(stated: object, source: object) -> int:
    """Return the stated format as a number, and refuse one that this release does not know."""
    text = str(stated)
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise UserError(f"{source}: format should be a number from 1 to {FORMAT}; got {text[:60]}.")
    if int(text) > FORMAT:
        raise UserError(
            f"{source} has format {text}, and this rangeseg reads up to {FORMAT}. Upgrade rangeseg."
        )
    return int(text)
