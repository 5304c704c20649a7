"""The zip files that the benchmarks' servers take."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from rangeseg.common import outputs
from rangeseg.common.text import printable
from rangeseg.config.data import Data
from rangeseg.dataset.layouts import layout_of
from rangeseg.dataset.scan import ScanRef


def incomplete(data: Data, refs: Sequence[ScanRef]) -> str | None:
    """A warning if these are not the benchmark's whole test split."""
    wanted = layout_of(data, "test").test_scans
    if wanted and len(refs) != wanted and data.split.test:
        return (
            f"the submission has {len(refs):,} scans, and the {data.layout} test split {wanted:,}"
        )
    return None


def write_submission(
    path: Path, folder: Path, refs: Sequence[ScanRef], extras: Mapping[str, str]
) -> None:
    """`extras` are further text files, by their path in the archive."""
    names = [PurePosixPath(ref.prediction) for ref in refs]
    with (
        outputs.delivering(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        # SemanticKITTI's validator looks for the folders' own entries.
        for parent in sorted({parent for name in names for parent in name.parents[:-1]}):
            archive.writestr(printable(f"{parent}/"), b"")
        for name in names:
            archive.write(folder / name, printable(str(name)))
        for extra, text in extras.items():
            archive.writestr(extra, text)
