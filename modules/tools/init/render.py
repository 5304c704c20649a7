"""A configuration as two YAML files, each key under its description."""

import textwrap
from collections.abc import Collection
from pathlib import Path

from rangeseg.common.files import relative_path
from rangeseg.config import yaml_io
from rangeseg.config.arch import Arch
from rangeseg.config.load import PRESET, Config, load_arch, preset_of
from rangeseg.config.migrate import FORMAT
from rangeseg.config.schema import Section

HEAD = f"# Written by `rangeseg init`. docs/keys.md lists all keys.\nformat: {FORMAT}"
# What has been measured is written even where it has the default value.
ALWAYS = {
    *(f"dataset.sensor.{key}" for key in ("fov_up", "fov_down", "rows")),
    *("dataset.sensor.img_prop.width", "dataset.sensor.img_prop.height", "layout", "scoring"),
}
ON_PRESET = "# The keys below are laid over this preset, which has the network and its training."
ON_CLASSES = """\
# Each class has a name, the ids that mean it, a colour as red, green and blue, and whether it is
# left out of the loss and the score. Predictions give its first id. `rangeseg init --update` adds
# the ids that are new."""


def render(config: Config, folder: Path, recipe: str) -> dict[str, str]:
    """Return the texts of arch.yaml and data.yaml for `folder`. `recipe` is the value of -c."""
    root = relative_path(Path(config.data.root or "."), folder.resolve())
    data = config.with_data(root=root).data
    # Without `content`, training measures the shares, so they follow every edit of the table.
    data_lines = _lines(data, None, left_out=("classes", "content"))
    data_lines += [ON_CLASSES, "classes:"]
    data_lines += [f"- {yaml_io.in_one_line(entry.plain())}" for entry in data.classes]

    preset = preset_of(recipe)
    arch_lines = [ON_PRESET, f"{PRESET}: {preset}"] if preset else []
    arch_lines += _lines(config.arch, load_arch(preset) if preset else Arch())
    texts = {"arch.yaml": arch_lines, "data.yaml": data_lines}
    return {name: "\n".join([HEAD, *lines, ""]) for name, lines in texts.items()}


def _lines(
    section: Section, base: Section | None, where: str = "", left_out: Collection[str] = ()
) -> list[str]:
    """Return YAML lines, with comments, for the keys that differ from `base` or their defaults."""
    lines, indent = [], "  " * where.count(".")
    for key, value in section:
        field = type(section).model_fields[key]
        usual = getattr(base, key) if base else field.get_default(call_default_factory=True)
        if key in left_out:
            continue
        if isinstance(value, Section):
            if inner := _lines(value, usual if base else None, f"{where}{key}."):
                lines += [f"{indent}{key}:", *inner]
        elif where + key in ALWAYS or value != usual:
            comment = f"{indent}# "
            description = " ".join((field.description or "").split())
            lines += textwrap.wrap(
                description, 100, initial_indent=comment, subsequent_indent=comment
            )
            lines += [indent + line for line in yaml_io.dump({key: value}).splitlines()]
    return lines
