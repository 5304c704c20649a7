"""Lifts what an earlier rangeseg has stored to today's form. No other module knows an older form.

Each function takes the plain content of one kind of file, and returns it as this release would
have written it. A key that did not exist yet gets the value that keeps the old behaviour, which
need not be today's default. So a default is free to change.

Format 1 is that of version 0.1.0. Its first files lack keys that its last ones have. Its keys and
class tables are in CENet's spelling, which cenet.py translates whenever a configuration is loaded.

To change a stored form, raise `FORMAT`, add the step below, and store samples of the last release
under tests/stored.
"""

from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.config.schema import Tree, match

FORMAT = 2
# In a prediction folder's record, this begins a source that is not known by its content.
BY_TIME = "time:"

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
_FORMER_SENSOR: Tree = {
    "features": [
        *("log_range", "intensity", "height_above_ground", "reach_step_up", "reach_step_down"),
        *("reach_step_left", "reach_step_right", "z_step_up", "z_step_down", "slope_up"),
        *("slope_down", "roughness"),
    ]
}
# For each format, the keys in which its presets differ from today's.
_FORMER_PRESETS: dict[int, dict[str, Tree]] = {
    1: {
        "small": {
            "network": {"voxel_size": 0},
            "loss": {"pixels": 2048, "weight_epsilon": 0.1},
            "optimizer": {"decay_norms": True},
            "train": {"augment": {"objects": 0, "scale": 0.2}},
            "dataset": {"sensor": _FORMER_SENSOR},
        },
        "large": {
            "network": {"voxel_size": 0, "blocks": [2, 2, 2, 2]},
            "train": {"max_epochs": 100, "batch_size": 8, "sectors": 1, "augment": {"objects": 0}},
            "optimizer": {
                "momentum": 0.9,
                "weight_decay": 0.1,
                "decay_norms": True,
                "one_cycle": {"max_lr": 0.01},
            },
            "dataset": {"sensor": _FORMER_SENSOR},
        },
    }
}
# For each format, the data presets that had no `network_defaults` yet.
_WITHOUT_NETWORK_DEFAULTS = {1: ("nuscenes", "rellis-3d")}
_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def lift_arch_file(content: Tree, source: object) -> Tree:
    """Return an architecture file's keys in today's form, without its `format` line."""
    version, content = _split_off_format(content, source)
    return lift_arch_keys(content) if version == 1 else content


def lift_data_file(content: Tree, source: object) -> Tree:
    """Return a data file's keys in today's form, without its `format` line."""
    version, content = _split_off_format(content, source)
    if version > 1:
        return content
    for key, value in content.items():
        if match(key, ["arch_defaults"]):
            content[key] = lift_arch_keys(value)
        elif match(key, ["network_defaults"]) and isinstance(value, dict):
            content[key] = {name: lift_arch_keys(keys) for name, keys in value.items()}
    return content


def lift_arch_keys(keys: Any) -> Any:
    """Return some architecture keys, in any spelling, in today's form. Others pass unchanged.

    In format 1, `train.sectors` was a switch, and either setting took one sector of each scan.
    """
    if not isinstance(keys, dict):
        return keys
    lifted = dict(keys)
    for section, train in keys.items():
        if match(section, ["train"]) and isinstance(train, dict):
            lifted[section] = {
                key: 1 if match(key, ["sectors"]) and _is_switch(value) else value
                for key, value in train.items()
            }
    return lifted


def _is_switch(value: object) -> bool:
    return str(value).lower() in ("true", "false", "yes", "no", "on", "off", "0")


def former_preset(name: str, content: Tree, version: int) -> Tree:
    """Return today's `content` of an architecture preset as it was in the format `version`."""
    return _with_missing(_FORMER_PRESETS.get(version, {}).get(name, {}), content)


def former_data_preset(name: str, content: Tree, version: int) -> Tree:
    """Return today's `content` of a data preset as it was in the format `version`."""
    if name in _WITHOUT_NETWORK_DEFAULTS.get(version, ()):
        return content | {"network_defaults": None}
    return content


def lift_checkpoint(content: Tree, source: object) -> Tree:
    """Return a checkpoint's dict in today's form."""
    if _readable(content["rangeseg_format"], source) == FORMAT:
        return (
            content if content.keys() >= _ADDED_IN_FORMAT_2.keys() else _ADDED_IN_FORMAT_2 | content
        )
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
        **_ADDED_IN_FORMAT_2,
    }
    lifted = added | content
    lifted["rangeseg_format"] = FORMAT
    lifted["config"] = _lift_config(content["config"])
    for scans in ("trained_on", "validated_on"):
        lifted[scans] = _lift_scan_keys(lifted[scans])
    if "state" in content:
        lifted["state"] = {"term_sums": {}, "term_samples": 0} | content["state"]
    return lifted


def lift_prediction_record(content: Tree, source: object) -> Tree:
    """Return the record of a prediction folder in today's form."""
    if _readable(content.get("format", 1), source) == FORMAT and "digests" in content:
        return content
    settings = {"format": "label"} | content["settings"]
    config = (
        content["config"] if content.get("format") == FORMAT else _lift_config(content["config"])
    )
    # A scan was known by its name, size and time, and the written files had no digests.
    sources = {name: f"{BY_TIME}{source}" for name, source in content["sources"].items()}
    lifted = {"config": config, "settings": settings, "sources": sources}
    return content | lifted | {"format": FORMAT, "digests": {}, "marks": {}}


def lift_export(metadata: Tree, source: object) -> Tree:
    """Return the metadata of an ONNX file in today's form."""
    own: Tree = metadata["rangeseg"] if "rangeseg" in metadata else _from_public_metadata(metadata)
    own = {"pretrained": False} | own
    if _readable(own["format"], source) == FORMAT:
        return metadata | {"rangeseg": own}
    config, trained_on = _lift_config(own["config"]), _lift_scan_keys(own["trained_on"])
    own = own | {"format": FORMAT, "config": config, "trained_on": trained_on}
    return {"precision": "fp32"} | metadata | {"rangeseg": own}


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


def _lift_config(config: Tree) -> Tree:
    """Lift the configuration that a checkpoint, a prediction folder or an export stores."""
    config = _with_missing(config, _ADDED_IN_FORMAT_1)
    config["arch"]["train"]["sectors"] = 1
    config["arch"] = _with_missing(config["arch"], _KEYS_OF_FORMAT_2)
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


def _split_off_format(content: Tree, source: object) -> tuple[int, Tree]:
    """Return a YAML file's format and its other keys. CENet's files count as format 1."""
    stated = next((value for key, value in content.items() if match(key, ["format"])), 1)
    others = {key: value for key, value in content.items() if not match(key, ["format"])}
    return _readable(stated, source), others


def _readable(stated: object, source: object) -> int:
    """Return the stated format as a number, and refuse one that this release does not know."""
    text = str(stated)
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise UserError(f"{source}: format should be a number from 1 to {FORMAT}; got {text[:60]}.")
    if int(text) > FORMAT:
        raise UserError(
            f"{source} has format {text}, and this rangeseg reads up to {FORMAT}. Upgrade rangeseg."
        )
    return int(text)
