"""`extract`: a bag's clouds as files."""

from itertools import islice
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.streams import in_threads, progress
from rangeseg.common.text import counted, say
from rangeseg.dataset.bags import Bag, BagCloud
from rangeseg.dataset.formats.writing import as_file, check_format, fields_of_points, for_labelling
from rangeseg.dataset.scan import CHECKED, is_as_proposed


def extract(
    place: Path,
    output: Path,
    topic: str | None,
    every: int,
    file_format: str | None,
) -> None:
    """Write each cloud of a bag as a file for an editor, or without a format as a plain PCD."""
    files.check_folder(output)
    check_format(file_format)
    bag = Bag(place, topic)
    next(islice(bag.frames(), 2, None), None)  # two sensors that take turns show by the third cloud

    def write(item: tuple[BagCloud, bytes]) -> None:
        frame, data = item
        points = frame.points(data)
        if file_format:
            fields, proposal = fields_of_points(points), {}
            if is_as_proposed(fields):  # a labelled bag's cloud is there to be corrected
                proposal = {name: fields.pop(name, None) for name in ("confidence", CHECKED)}
                proposal["ids"] = fields.pop("label")
            points = for_labelling(fields, len(points), file_format, **proposal)
        suffix = file_format or "pcd"
        outputs.put_scan(output / f"{frame.name}.{suffix}", as_file(points, suffix))

    frames = islice(progress(bag.frames(), bag.count, "extracting"), 0, None, every)
    with files.locked(output):
        count = sum(1 for _ in in_threads(write, frames))
    say(f"wrote {counted(count, 'scan')} of {bag.topic.name} into {output}")
