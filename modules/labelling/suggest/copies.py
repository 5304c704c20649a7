"""The folder that `suggest` writes: copies of the chosen frames, and the ranking of all."""

import csv
import io
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from rangeseg.common import files, outputs
from rangeseg.common.errors import reading
from rangeseg.common.text import as_cell
from rangeseg.dataset.layouts.pairing import Pairing
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.labelling.suggest.choice import Candidate, Status

RANKING = "ranking.csv"
HEADER = ("rank", "scan", "status", "file", "novelty", "uncertainty", "sha256")


def write_choice(
    output: Path, ranking: list[Candidate], as_files: Callable[[ScanRef], dict[str, bytes]]
) -> None:
    """Copy the chosen frames into `output`, in the place of an earlier choice, and rank all there.

    `as_files` gives the content of a scan's files by their names. Namesakes keep their folders.
    """
    chosen = [frame.ref for frame in ranking if frame.status is Status.CHOSEN]
    uses = Counter(name.lower() for ref in chosen for name in as_files(ref))

    def placed(ref: ScanRef) -> dict[Path, bytes]:
        contents = as_files(ref)
        is_shared = any(uses[name.lower()] > 1 for name in contents)
        folder = output / PurePosixPath(ref.id).parent if is_shared else output
        return {folder / name: content for name, content in contents.items()}

    # All are checked before the first is written, and only one is in memory at a time.
    earlier = _untouched_copies(output)
    new = [
        path
        for ref in chosen
        for path, content in placed(ref).items()
        if path not in earlier and outputs.needs_writing(path, content)
    ]
    outputs.check_outputs(*new, overwrite=False)
    for path in earlier:
        path.unlink()
    copies: dict[ScanRef, tuple[str, str]] = {}
    for ref in chosen:
        for path, content in placed(ref).items():
            outputs.put_scan(path, content)
            copies.setdefault(ref, (path.relative_to(output).as_posix(), outputs.digest(content)))
    files.write(output / RANKING, _as_csv(ranking, copies))


def _untouched_copies(output: Path) -> set[Path]:
    """Return the scans that an earlier `suggest` copied here, if unchanged and unlabelled."""
    if not (output / RANKING).is_file():
        return set()
    with reading(output / RANKING), (output / RANKING).open(encoding="utf-8", newline="") as file:
        digests = {row.get("file"): row.get("sha256") for row in csv.DictReader(file)}
    folder = output.resolve()
    pairing = Pairing(folder.parent, folder.parent)
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {
        output / name
        for name in names
        if (digest := digests.get(as_cell(name)))
        and digest == outputs.digest(folder / name)
        and not any(map(Path.is_file, pairing.labels_of(folder / name)))
    }


def _as_csv(ranking: list[Candidate], copies: dict[ScanRef, tuple[str, str]]) -> str:
    """Return the text of ranking.csv. `copies` has the name and the digest of each chosen file."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(HEADER)
    for rank, frame in enumerate(ranking, 1):
        name, digest = copies.get(frame.ref, ("", ""))
        figures = (frame.novelty, frame.uncertainty)
        cells = ("" if value in (None, math.inf) else f"{value:.4f}" for value in figures)
        scan = as_cell(frame.ref.id)
        writer.writerow([rank, scan, frame.status.value, as_cell(name), *cells, digest])
    return text.getvalue()
