"""Loading both config files, with the keys that name a network or a layout checked as well."""

from pathlib import Path

from rangeseg.config.load import Config, Overrides, load_config
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.layouts import LAYOUTS
from rangeseg.modules.networks import CUSTOM, NETWORKS


def configure(
    arch: str | Path | None,
    data: str | Path,
    overrides: Overrides = (),
    root: Path | None = None,
    *,
    custom_network: bool = False,
    preset_format: int = FORMAT,
) -> Config:
    """`load_config` cannot see these tables, which lie in the layers above it."""
    choices = {"train.pipeline": [*NETWORKS, CUSTOM], "layout": list(LAYOUTS)}
    config = load_config(arch, data, overrides, root, choices, preset_format)
    return config.changed({"train.pipeline": CUSTOM}) if custom_network else config
