"""SemanticKITTI and SemanticPOSS: sequences/NN/{velodyne,labels,tag}."""

from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.common.files import natural
from rangeseg.config.data import Data
from rangeseg.dataset.scan import ScanRef

TEST_SCANS = 20_351


def sequences_in(root: Path) -> Path | None:
    """The downloads unpack into dataset/sequences; CENet's users point at either level."""
    places = [root / "sequences", root / "dataset" / "sequences"]
    places += [root] * (root.name == "sequences")
    return next((place for place in places if place.is_dir()), None)


def ref_of(scan: Path, labels: Path | None) -> ScanRef:
    sequence, frame = scan.parent.parent, scan.stem
    return ScanRef(
        f"{sequence.name}/{frame}",
        scan,
        labels and labels / sequence.name / "labels" / f"{frame}.label",
        f"sequences/{sequence.name}/predictions/{frame}.label",
        sequence / "tag" / f"{frame}.tag" if (sequence / "tag").is_dir() else None,
    )


def find(data: Data, root: Path, label_root: Path, split: str) -> list[ScanRef]:
    sequences = sequences_in(root)
    if sequences is None:
        raise UserError(f"{root} has no folder 'sequences'. Point --root at the folder that has.")
    labels = sequences_in(label_root) or label_root / "sequences"
    refs, missing = [], []
    for entry in getattr(data.split, split):
        padded = entry.isdecimal() and not (sequences / entry).is_dir()
        name = f"{int(entry):02d}" if padded else entry
        found = sorted((sequences / name / "velodyne").glob("[!.]*.bin"), key=natural)
        refs += [ref_of(scan, labels) for scan in found]
        missing += [name] * (not found)
    if missing:
        there = sorted(folder.parent.name for folder in sequences.glob("*/velodyne"))
        raise UserError(
            f"split.{split} names the sequences {', '.join(missing)}, but {sequences} has no "
            f"scans for them (it has: {', '.join(there) or 'none'}). "
            f"Change the list, as in --set 'split.{split}=[0]'."
        )
    return refs
