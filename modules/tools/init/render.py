"""A configuration as two YAML files, each key under its description."""

import textwrap
from collections.abc import Collection
from pathlib import Path

from rangeseg.common.files import relative_path
from rangeseg.config import class_table, yaml_io
from rangeseg.config.load import Config
from rangeseg.config.migrate import FORMAT
from rangeseg.config.schema import Section

HEAD = f"# Written by `rangeseg init`. docs/keys.md lists all keys.\nformat: {FORMAT}"
# Written even where they have their default value, since users often change them.
ALWAYS = {
    *("pipeline", "channels", "max_epochs", "batch_size", "workers"),
    *("fov_up", "fov_down", "width", "height", "features", "rows", "intensity_scale"),
    *("translation", "rotation", "min_range", "layout"),
}
ON_CLASSES = """\
# Each class has a name, the ids that mean it, a colour as red, green and blue, and whether it is
# left out of the loss and the score. Predictions give its first id. `rangeseg init --update` adds
# the ids that are new."""


def render(config: Config, folder: Path, one_table: bool = False) -> dict[str, str]:
    """The texts of both files, for saving in `folder`."""
    root = relative_path(Path(config.data.root or "."), folder.resolve())
    data = config.with_data(root=root).data
    if one_table:
        # Without `content`, training measures the shares, so they follow every edit of the table.
        data_lines = _lines(data, left_out=(*class_table.TABLES, "content"))
        data_lines += [ON_CLASSES, f"{class_table.KEY}:"]
        data_lines += [f"- {yaml_io.in_one_line(entry)}" for entry in class_table.as_entries(data)]
    else:
        data_lines = _lines(data)
    texts = {"arch.yaml": _lines(config.arch), "data.yaml": data_lines}
    return {name: "\n".join([HEAD, *lines, ""]) for name, lines in texts.items()}


def _lines(section: Section, indent: str = "", left_out: Collection[str] = ()) -> list[str]:
    lines = []
    for key, value in section:
        field = type(section).model_fields[key]
        if key in left_out:
            continue
        if isinstance(value, Section):
            if inner := _lines(value, indent + "  "):
                lines += [f"{indent}{key}:", *inner]
        elif key in ALWAYS or value != field.get_default(call_default_factory=True):
            comment = f"{indent}# "
            description = " ".join((field.description or "").split())
            lines += textwrap.wrap(
                description, 100, initial_indent=comment, subsequent_indent=comment
            )
            lines += [indent + line for line in yaml_io.dump({key: value}).splitlines()]
    return lines
