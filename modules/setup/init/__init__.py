"""`init`: from a folder of scans to a working pair of config files."""

import shlex
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.files import relative_path
from rangeseg.common.streams import spread
from rangeseg.common.text import listed, say, warn
from rangeseg.config import yaml_io
from rangeseg.config.load import Config
from rangeseg.config.migrate import FORMAT
from rangeseg.config.schema import Section
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.setup.image_costs import RayCounts, count_rays
from rangeseg.modules.setup.init.new_scans import MEMORY, remember_scans, with_assisted
from rangeseg.modules.setup.init.propose import NO_CLASSES, Draft, propose

DEFAULT_RECIPE = "small"


def init(
    root: Path,
    output: Path,
    recipe: str | None,
    ignore: Sequence[int],
    overrides: Sequence[str],
    topic: str | None,
    poses: Path | None,
    classes: Sequence[str],
    assisted: Sequence[Path],
    overwrite: bool,
) -> None:
    """Measure the scans at `root`, and write arch.yaml and data.yaml into `output`."""
    arch, data = output / "arch.yaml", output / "data.yaml"
    if data.is_file() and not overwrite:
        raise UserError(
            f"{data} exists already. Pass --update to add new scans and ids to it, or --overwrite "
            "to start again."
        )
    outputs.reserve(arch, data, overwrite=overwrite)
    recipe = recipe or DEFAULT_RECIPE
    draft = propose(files.expand(root), recipe, ignore, overrides, topic, poses, classes)
    config, on_assisted = with_assisted(draft.config(), assisted)
    draft.findings += on_assisted
    losses = _losses(config, draft.train)
    for name, text in render(config, output).items():
        outputs.deliver(output / name, text, keep_earlier=True)
    (output / MEMORY).unlink(missing_ok=True)  # that of the files which were replaced
    remember_scans(output, config, draft.labelled)

    if not config.sensor.has_intensity:
        warn("the scans have no intensity. If a field holds it, set dataset.sensor.intensity_field")
    say("\n".join([f"Wrote {arch} and {data}.", *_summary(config, draft, losses), "Next:"]))
    both = ["-c", str(arch), "-d", str(data)]
    suggest = ["suggest", str(root), "--count", "10", "-o", "to-label"]
    command = (
        ["train", *both] if draft.labelled else suggest + (["--topic", topic] if topic else [])
    )
    say(f"  rangeseg {shlex.join(['check', *both])}\n  rangeseg {shlex.join(command)}")


def _summary(config: Config, draft: Draft, losses: RayCounts) -> list[str]:
    """Return a line each on the splits, the classes, the image, and the sensor."""
    sensor, split, classes = config.sensor, config.data.split, ClassMap(config.data)
    lines = [
        f"train: {listed(split.train or ['the assisted scans'])}",
        f"valid: {listed(split.valid)}",
    ]
    if config.plain()["data"]["classes"] != NO_CLASSES:
        ignored = ", ".join(map(str, sorted(classes.ignored_ids))) or "none (see --ignore)"
        lines.append(f"classes: {classes.count}; ignored ids: {ignored}")
    if merged := [f"{entry.name} {entry.ids}" for entry in config.data.classes if entry.ids[1:]]:
        lines.append(f"as the benchmark has it, these merge several ids: {', '.join(merged)}")
    lost = {"beside the view": losses.beside_view, "beyond the range limits": losses.beyond_limits}
    shares = "".join(f", {losses.share(n):.1%} {cause}" for cause, n in lost.items() if n)
    # Without beams, the rays are so dense that one pixel is meant to stand for several.
    meant = ", as is meant for this sensor" if draft.hides_by_design else ""
    lines.append(
        f"image: {sensor.img_prop.height} x {sensor.img_prop.width}, rows by {sensor.rows}; "
        f"of the rays, {losses.share(losses.hidden):.1%} are hidden{meant}{shares}"
    )
    return [*lines, f"found: {'; '.join(draft.findings)}"]


def _losses(config: Config, train: list[ScanRef]) -> RayCounts:
    """Count the rays of a few training scans that the configured image loses."""
    reader = Reader(config)
    refs = spread(train, 8)
    counts = [count_rays(reader.cloud(ref, labelled=False), config) for ref in refs]
    return sum(counts[1:], counts[0])


HEAD = f"# Written by `rangeseg init`. docs/keys.md lists all keys.\nformat: {FORMAT}"
ON_CLASSES = """\
# Each class has a name, the ids that mean it, a colour as red, green and blue, and whether it is
# left out of the loss and the score. Predictions give its first id. `rangeseg init --update` adds
# the ids that are new."""


def render(config: Config, folder: Path) -> dict[str, str]:
    """Return the texts of arch.yaml and data.yaml for `folder`.

    They hold every key, so that no later change of a preset or a default alters their meaning.
    """
    root = relative_path(Path(config.data.root or "."), folder.resolve())
    data = config.with_data(root=root).data
    # Without `content`, training measures the shares, so they follow every edit of the table.
    data_lines = [*_lines(data, left_out=("classes", "content")), ON_CLASSES, "classes:"]
    data_lines += [f"- {yaml_io.in_one_line(entry.plain())}" for entry in data.classes]
    texts = {"arch.yaml": _lines(config.arch), "data.yaml": data_lines}
    return {name: "\n".join([HEAD, *lines, ""]) for name, lines in texts.items()}


def _lines(section: Section, indent: str = "", left_out: Collection[str] = ()) -> list[str]:
    """Return a section's YAML lines. A key that differs from its default gets a comment."""
    lines = []
    for key, value in section:
        field = type(section).model_fields[key]
        if isinstance(value, Section):
            lines += [f"{indent}{key}:", *_lines(value, f"{indent}  ")]
        elif key not in left_out:
            if value != field.get_default(call_default_factory=True):
                description = textwrap.wrap(" ".join((field.description or "").split()), 90)
                lines += [f"{indent}# {line}" for line in description]
            lines += [indent + line for line in yaml_io.dump({key: value}).splitlines()]
    return lines
