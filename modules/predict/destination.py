"""Where a job's labels go, a folder or a bag, and which further files it writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.dataset.bags import bag_files
from rangeseg.dataset.bags.writer import check_bag_libraries
from rangeseg.dataset.formats.writing import check_format
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.layouts.base import MethodDescription
from rangeseg.dataset.record import LABEL_FILES

BAG_SUFFIX = ".mcap"
UNNAMED_METHOD = MethodDescription("rangeseg")


@dataclass(frozen=True)
class Destination:
    """The flags that say what `predict` or `propagate` writes."""

    output: Path
    file_format: str = LABEL_FILES  # or the suffix of the clouds that take their place
    extras: Sequence[str] = ()  # the arrays to save too: "confidence" and "probabilities"
    html: Path | None = None
    overwrite: bool = False
    submission: Path | None = None  # the zip file for a benchmark's server
    method: MethodDescription = UNNAMED_METHOD  # what the submission says of it
    instances: bool = False  # whether each point also gets the number of its object

    @property
    def is_bag(self) -> bool:
        return self.output.suffix.lower() == BAG_SUFFIX

    @property
    def has_clouds(self) -> bool:
        return self.file_format != LABEL_FILES

    @property
    def needs(self) -> set[str]:
        """The outputs that a model must give beside the classes."""
        shows_confidence = self.is_bag or self.html or self.has_clouds
        return {*self.extras, "confidence"} if shows_confidence else set(self.extras)

    def check(self, inputs: Sequence[Path]) -> None:
        """Refuse, before the work, outputs that could not or must not be written after it."""
        check_format(self.file_format)
        if self.is_bag:
            self._check_bag(inputs)
            return
        if self.output.is_file():
            raise UserError(f"{self.output} is a file, and -o takes a folder or NAME{BAG_SUFFIX}.")
        if self.submission and self.has_clouds:
            raise UserError("--zip packs label files. Leave out --format.")
        files.check_folder(self.output)
        outputs.reserve(self.submission, self.html, overwrite=self.overwrite)
        folder = self.output.resolve()
        for flag, path in (("--zip", self.submission), ("--html", self.html)):
            if path and path.resolve() in (folder, *folder.parents):
                raise UserError(
                    f"{flag} {path} is a folder of the predictions. Give a file's name."
                )

    def _check_bag(self, inputs: Sequence[Path]) -> None:
        """Refuse the flags that need a folder, and a bag that would join one of the `inputs`."""
        flags = {"--zip": self.submission, "--format": self.has_clouds}
        flags["--probabilities"] = "probabilities" in self.extras
        if flag := next((flag for flag, value in flags.items() if value), None):
            raise UserError(f"{flag} is for a folder, and {self.output} is a bag. Leave it out.")
        check_bag_libraries()
        bag = self.output.resolve()
        for place in (place for place in inputs if place.exists() and is_bag(place)):
            if bag in map(Path.resolve, bag_files(place)) or bag.parent == place.resolve():
                raise UserError(f"{self.output} would be a part of {place}. Choose another -o.")
        outputs.reserve(self.output, self.html, overwrite=self.overwrite)
