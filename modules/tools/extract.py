"""`extract`: a bag's clouds as PCD files."""

import filecmp
from itertools import islice
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.streams import in_threads, progress
from rangeseg.common.text import counted, say
from rangeseg.dataset.bags import Bag, Frame
from rangeseg.dataset.writing import write_pcd


def extract(place: Path, output: Path, topic: str | None, every: int, overwrite: bool) -> None:
    files.check_folder(output)
    bag = Bag(place, topic)

    def write(item: tuple[Frame, memoryview]) -> None:
        frame, data = item
        path = output / f"{frame.name}.pcd"
        with files.atomic(path) as temporary:
            with temporary.open("wb") as file:
                write_pcd(frame.points(data), file)
            # The same file may be written again, so that a job that was stopped can be repeated.
            if path.exists() and not filecmp.cmp(path, temporary, shallow=False):
                files.check_outputs(path, overwrite=overwrite)

    frames = islice(progress(bag.frames(), bag.topic.count, "extracting"), 0, None, every)
    count = sum(1 for _ in in_threads(write, frames))
    say(f"wrote {counted(count, 'scan')} of {bag.topic.name} into {output}")
