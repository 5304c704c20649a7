"""Finds which files of a folder are scans, and which label files belong to each of them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from rangeseg.common.errors import reading
from rangeseg.common.files import natural
from rangeseg.dataset.formats import HEADERS, READERS, TEXT_SUFFIXES, text
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import LABEL_SUFFIXES
from rangeseg.dataset.scan import ScanRef

LABEL_FOLDERS = ("labels", "label", "annotations", "semantic_mask")
NO_SCAN_FOLDERS = (*LABEL_FOLDERS, "lidarseg", "predictions", "instance_mask")
# Tables of numbers that lie beside scans, and are none.
NO_SCANS = re.compile(r"pose|calib|^time|traj|odom|ground_?truth|^(gps|gnss|imu|oxts)", re.I)
# What `predict` writes beside a prediction, for looking at.
BY_PRODUCTS = (".confidence.npy", ".probabilities.npy", ".labelled.ply")
MAX_UNNAMED_COLUMNS = 11  # a pose has 12


def stem_of(name: str) -> str:
    """Return a file's name, or its path, without the suffix of its format."""
    return name[:-8] if name.lower().endswith(".pcd.bin") else os.path.splitext(name)[0]


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _scan_names(folder: Path, names: list[str], among_others: bool) -> list[str]:
    """Return those `names` in a folder that are scans. Strings are much faster than paths."""
    names = [name for name in names if suffix_of(name) in READERS and name[0] != "."]
    names = [name for name in names if not name.endswith(BY_PRODUCTS)]
    names = [
        name
        for name in names
        if suffix_of(name) not in TEXT_SUFFIXES or _is_text_scan(folder / name, among_others)
    ]
    # Beside a scan of another format, an .npy file of the same name holds its labels.
    others = {stem_of(name) for name in names if suffix_of(name) != ".npy"}
    return [name for name in names if suffix_of(name) != ".npy" or stem_of(name) not in others]


def _has_binary_scans(names: Iterable[str]) -> bool:
    binary = READERS.keys() - {".npy", *TEXT_SUFFIXES}
    return any(suffix_of(name) in binary for name in names)


def scan_names_in(folder: Path) -> list[str]:
    names = os.listdir(folder)
    return _scan_names(folder, names, _has_binary_scans(names))


def scan_files(place: Path) -> list[Path]:
    """Return the scan files at or below `place`, in natural order."""
    if place.is_file():
        return [place]
    listing = {}
    for parent, folders, names in os.walk(place, followlinks=True):
        folders[:] = [f for f in folders if f.lower() not in NO_SCAN_FOLDERS and f[0] != "."]
        listing[Path(parent)] = names
    among_others = any(map(_has_binary_scans, listing.values()))
    files = [
        folder / name
        for folder, names in listing.items()
        for name in _scan_names(folder, names, among_others)
    ]
    return sorted(files, key=natural)


def _is_text_scan(file: Path, among_others: bool) -> bool:
    """Tell a text scan from labels, poses and notes. The test is stricter beside binary scans."""
    if NO_SCANS.search(file.name):
        return False
    with reading(file):
        table = text.peek(file)
    most_columns = 5 if among_others else MAX_UNNAMED_COLUMNS
    return table is not None and (bool(table.names) or table.width <= most_columns)


# Last words of files that hold one value for each point, and are not its true class.
NO_TRUTH = re.compile(r"pred|inst|conf|prob|score|mask|labelled", re.I)
SPELLINGS = [spelling for word in LABEL_FOLDERS for spelling in (word, word.title())]


def _without_last_word(stem: str) -> str:
    """Strip a trailing word such as `_vls128` from a stem. A trailing number is no word."""
    return re.sub(r"(?<=\d)[_.-]+[A-Za-z][A-Za-z\d]*$", "", stem)


def shared_file(label: Path, scans: Sequence[Path]) -> str:
    return (
        f"{label} could be the labels of {scans[0]} and of {scans[1]}. Give each scan its own "
        "file, in a folder 'labels' beside it."
    )


def in_label_folder(refs: Sequence[ScanRef], name: str, moved: bool) -> list[ScanRef]:
    """Apply `train_label_folder`: drop the `refs` that are themselves files of a folder `name`.

    If `moved`, the other scans take their labels from that folder. It stands in the place of a
    folder `labels`, or else of the one that holds the usual labels.
    """

    @cache
    def files_beside(usual: Path, has_scans: bool) -> tuple[Path, dict[str, Path]]:
        parts = list(usual.parts) + [name] * has_scans
        named = [i for i, part in enumerate(parts) if part in (*SPELLINGS, "lidarseg")]
        parts[named[-1] if named and named[-1] >= len(parts) - 3 else -1] = name
        folder = Path(*parts)
        return folder, {stem_of(file.name): file for file in sorted(folder.glob("[!.]*"))}

    kept: list[ScanRef] = []
    for ref in refs:
        if isinstance(ref, FileScan) and name in ref.id.split("/")[:-1]:
            continue
        if moved and isinstance(ref, FileScan) and ref.label:
            folder, files = files_beside(ref.label.parent, ref.label.parent == ref.scan.parent)
            label = files.get(stem_of(ref.label.name), folder / ref.label.name)
            ref = replace(ref, label=label, rivals=())
        kept.append(ref)
    return kept


class Pairing:
    """Pairs the scans below `root` with the files below `label_root`. It lists each folder once.

    `scan_folders` is a pattern for the names of the folders that a folder `labels` stands beside.
    """

    def __init__(self, root: Path, label_root: Path, scan_folders: str = "[!.]*") -> None:
        self.root, self.label_root, self.scan_folders = root, label_root, scan_folders
        self._scans, self._possible = cache(scan_names_in), cache(self._possible_places)
        self.places = cache(self._existing_places)
        self._claims, self._owners = cache(self._find_claims), cache(self._find_owners)

    def labels_of(self, scan: Path) -> list[Path]:
        """Return the scan's label files, the nearest first, or else the path for one."""
        labels: list[Path] = []
        for place in self.places(scan.parent):
            for name in self._claims(scan.parent, place).get(scan.name, ()):
                # A scan that has labels of its own leaves a further file to its other owner.
                if not labels or len(self._owners(place)[name]) == 1:
                    labels.append(place / name)
        if labels:
            return labels
        places = filter(self._is_label_folder, self.places(scan.parent))
        usual = self.label_root / scan.parent.relative_to(self.root)
        if self.scan_folders == scan.parent.name:
            usual = usual.with_name("labels")
        return [next(places, usual) / f"{stem_of(scan.name)}.label"]

    def problems(self, scans: Sequence[Path], below: Iterable[Path] = ()) -> Iterator[str]:
        """Yield a message on each label file, by `scans` or `below`, with no scan or two."""
        wanted = set(scans)
        places = [
            place for folder in {scan.parent for scan in scans} for place in self.places(folder)
        ]
        for top in below:
            walked = (Path(parent) for parent, _, _ in os.walk(top, followlinks=True))
            places += filter(self._is_label_folder, walked)
        for place in sorted(set(places)):
            owners = self._owners(place)
            for name, claimants in owners.items():
                if len(claimants) > 1:
                    claimants = [scan for scan in claimants if place / name in self.labels_of(scan)]
                    # The same scan may be there in a second format, which nothing reads.
                    kinds = {scan.suffix for scan in claimants if scan in wanted}
                    if len(claimants := [scan for scan in claimants if scan.suffix in kinds]) > 1:
                        yield shared_file(place / name, claimants)
            for name in self._orphans(place):
                yield (
                    f"{place / name} has no scan. Give it the name of its scan, or move it away."
                )

    def _is_label_folder(self, place: Path) -> bool:
        return any(part in SPELLINGS for part in place.relative_to(self.label_root).parts)

    def could_hold_labels(self, place: Path, folder: Path) -> bool:
        """Tell whether files in the folder `place` would count as labels of scans in `folder`."""
        return place in self._possible(folder)

    def _possible_places(self, folder: Path) -> dict[Path, None]:
        """Return the folders that may hold the labels of the scans in `folder`, the nearest first.

        They are the folder itself, and those whose path has `labels` as one more part, or in the
        place of one.
        """
        parts = folder.relative_to(self.root).parts
        paths = [parts]
        for depth in reversed(range(len(parts) + 1)):
            for rest in (parts[depth + 1 :], parts[depth:]):
                paths += [(*parts[:depth], word, *rest) for word in SPELLINGS]
        return dict.fromkeys(self.label_root.joinpath(*path) for path in paths)

    def _existing_places(self, folder: Path) -> list[Path]:
        places: list[Path] = []
        for place in filter(Path.is_dir, self._possible(folder)):
            # Where letter case does not matter, two spellings are one folder.
            if not any(map(place.samefile, places)):
                places.append(place)
        return places

    def _label_names(self, place: Path) -> list[str]:
        """Return the names of the files in `place` that could hold labels."""
        suffixes = list(LABEL_SUFFIXES)
        scans = []
        if self._is_label_folder(place):
            suffixes += [".bin", *HEADERS]
        elif self.label_root != self.root:
            suffixes += HEADERS
        else:
            scans = self._scans(place)
        names = {n for n in os.listdir(place) if suffix_of(n) in suffixes and n[0] != "."}
        return sorted(names - set(scans), key=lambda n: (suffixes.index(suffix_of(n)), n))

    def _find_claims(self, folder: Path, place: Path) -> dict[str, list[str]]:
        """Map each scan's name in `folder` to the names of its label files in `place`."""
        stems = {scan: stem_of(scan) for scan in self._scans(folder)}
        by_stem: dict[str, list[str]] = defaultdict(list)
        by_start: dict[str, list[str]] = defaultdict(list)
        for name in self._label_names(place):
            by_stem[stem_of(name)].append(name)
        # GOOSE ends a scan's name with its sensor, and that of its labels with another word.
        for stem in by_stem.keys() - stems.values():
            start = _without_last_word(stem)
            if not NO_TRUTH.search(stem.removeprefix(start)):
                by_start[start] += [n for n in by_stem[stem] if suffix_of(n) not in HEADERS]
        if not by_start:
            return {scan: by_stem.get(stem, []) for scan, stem in stems.items()}
        uses = Counter(map(_without_last_word, set(stems.values())))
        claims = {}
        for scan, stem in stems.items():
            start = _without_last_word(stem)
            alike = by_start[start] if uses[start] == len(by_start[start]) == 1 else []
            claims[scan] = by_stem.get(stem, alike)
        return claims

    def _find_owners(self, place: Path) -> dict[str, list[Path]]:
        """Map each label file's name in the folder `place` to the scans that it would belong to."""
        parts = place.relative_to(self.label_root).parts
        folders = [] if self._is_label_folder(place) else [self.root.joinpath(*parts)]
        for depth in (depth for depth, part in enumerate(parts) if part in SPELLINGS):
            above = self.root.joinpath(*parts[:depth])
            beside = (path for path in above.glob(self.scan_folders) if path.name not in SPELLINGS)
            folders += [path.joinpath(*parts[depth + 1 :]) for path in (above, *sorted(beside))]
        owners = defaultdict(list)
        for folder in filter(Path.is_dir, folders):
            for scan, names in self._claims(folder, place).items():
                for name in names:
                    owners[name].append(folder / scan)
        return owners

    def _orphans(self, place: Path) -> Iterator[str]:
        owners = self._owners(place)
        usual = {suffix_of(name) for name in owners}
        for name in self._label_names(place):
            stem, suffix = stem_of(name), suffix_of(name)
            if name in owners or NO_TRUTH.search(re.split(r"[\W_]", stem)[-1]):
                continue
            # Notes, poses and calibrations are called .txt and .npy too.
            numbered = suffix in usual and re.search(r"\d", stem)
            if numbered or suffix == ".label" or suffix in HEADERS:
                yield name
