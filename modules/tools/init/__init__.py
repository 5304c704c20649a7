"""`init`: from a folder of scans to a working pair of config files."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.common.text import say, warn
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.tools.image_costs import RayCounts, count_rays
from rangeseg.modules.tools.init.new_scans import Memory, listed
from rangeseg.modules.tools.init.propose import propose
from rangeseg.modules.tools.init.render import render

DEFAULT_RECIPE = "small"


def init(
    root: Path,
    output: Path,
    recipe: str | None,
    ignore: Sequence[int],
    overrides: Sequence[str],
    topic: str | None,
    overwrite: bool,
) -> None:
    arch, data = output / "arch.yaml", output / "data.yaml"
    if data.is_file() and not overwrite:
        raise UserError(
            f"{data} exists already. Pass --update to add new scans and ids to it, or --overwrite "
            "to start again."
        )
    files.check_outputs(arch, data, overwrite=overwrite)
    recipe = recipe or DEFAULT_RECIPE
    draft = propose(files.expand(root), recipe, ignore, overrides, topic)
    config = draft.config()
    losses = _losses(config, draft.train)
    for name, text in render(config, output, recipe).items():
        outputs.deliver(output / name, text)
    Memory().write(output, config, draft.labelled)

    sensor, split = config.sensor, config.data.split
    classes = ClassMap(config.data)
    ignored = ", ".join(map(str, sorted(classes.ignored_ids))) or "none (see --ignore)"
    both = shlex.join(["-c", str(arch), "-d", str(data)])
    size = sensor.img_prop
    for finding in draft.findings:
        say(f"found: {finding}")
    say(
        f"image: {size.height} x {size.width}, rows by {sensor.rows}, {sensor.fov_up:g} to "
        f"{sensor.fov_down:g} degrees high, {sensor.span:g} wide; ranges from {sensor.min_range:g} "
        f"to {sensor.max_range:g} m\n"
        f"of the rays, {losses.share(losses.hidden):.1%} are hidden, "
        f"{losses.share(losses.beside_view):.1%} beside the view and "
        f"{losses.share(losses.beyond_limits):.1%} beyond the range limits"
    )
    if not sensor.has_intensity:
        warn("the scans have no intensity. If a field holds it, set dataset.sensor.intensity_field")
    if config.data.content:
        say(f"classes: {classes.count}; ignored ids: {ignored}")
        merged = [f"{entry.name} {entry.ids}" for entry in config.data.classes if entry.ids[1:]]
        if merged:
            say(f"as the benchmark has it, these classes merge several ids: {', '.join(merged)}")
    say(
        f"train: {listed(split.train)}\nvalid: {listed(split.valid)}\n"
        f"Wrote {arch} and {data}. Next:\n  rangeseg check {both}"
    )
    say(f"  rangeseg {'train' if config.data.content else 'preview'} {both}")
    if not config.data.content:
        suggest = ["rangeseg", "suggest", str(root), "--count", "10", "-o", "to-label"]
        say(f"  {shlex.join([*suggest, *(['--topic', topic] if topic else [])])}")


def _losses(config: Config, train: list[ScanRef]) -> RayCounts:
    """Count the rays of a few training scans that the configured image loses."""
    reader = Reader(config)
    refs = spread(train, 8)
    counts = [count_rays(reader.cloud(ref, labelled=False), config) for ref in refs]
    return sum(counts[1:], counts[0])
