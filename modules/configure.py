"""Loading both config files, with the keys that name a network or a layout checked as well."""

from pathlib import Path

from rangeseg.config.load import Config, Overrides, load_config
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.layouts import LAYOUTS
from rangeseg.modules.networks import CUSTOM, NETWORKS, suited_to_network
from rangeseg.modules.user_code import UserCode


def configure(
    arch: str | Path | None,
    data: str | Path,
    overrides: Overrides = (),
    root: Path | None = None,
    network: UserCode | None = None,
    preset_format: int = FORMAT,
) -> Config:
    """Load both files as `load_config` does, and check them against the networks and layouts."""
    choices = {"network.name": [*NETWORKS, CUSTOM], "layout": list(LAYOUTS)}
    config = load_config(arch, data, overrides, root, choices, preset_format)
    if network:
        config = config.changed({"network.name": CUSTOM})
    return suited_to_network(config, network)
