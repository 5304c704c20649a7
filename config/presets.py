"""The built-in config files. This module stays light, since `--help` lists them."""

from pathlib import Path

PRESETS = Path(__file__).parent


def preset_names(kind: str) -> list[str]:
    """Return the names of the presets of one `kind`, which is "arch" or "data"."""
    return sorted(preset.stem for preset in (PRESETS / kind).glob("*.yaml"))
