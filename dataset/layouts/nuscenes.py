"""nuScenes-lidarseg, through its JSON tables."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.config.data import SPLITS, Data
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.layouts.base import Layout, MethodDescription, preset_keys
from rangeseg.dataset.scan import check_counts

SPLIT_FOLDERS = {"train": "train", "valid": "val", "test": "test"}
MINI_SPLIT = {"train": ["v1.0-mini"], "valid": ["103", "916"]}
SUBMISSION_META = {
    "use_camera": False,
    "use_lidar": True,
    "use_radar": False,
    "use_map": False,
}
BLOCK = 2**22  # characters


def _table(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON table a part at a time; the largest would take 5 GB as a whole."""
    path = folder / f"{name}.json"
    with reading(path), path.open(encoding="utf-8-sig") as file:
        text = ""
        while block := file.read(max(BLOCK, len(text))):
            text += block
            end = text.rfind("},") + 1
            try:
                rows = json.loads(text[:end] + "]")
            except ValueError:
                continue  # the cut is inside a row, so read on
            yield from rows
            text = "[" + text[end + 1 :]
        yield from json.loads(text)


@lru_cache(maxsize=3)
def _key_frames(folder: Path) -> dict[str, list[tuple[str, str]]]:
    """Return the token and the file of each LIDAR_TOP key frame, by the name of its scene."""
    with reading(folder):
        lidar = {s["token"] for s in _table(folder, "sensor") if s["channel"] == "LIDAR_TOP"}
        mounts = _table(folder, "calibrated_sensor")
        mounted = {m["token"] for m in mounts if m["sensor_token"] in lidar}
        names = {scene["token"]: scene["name"] for scene in _table(folder, "scene")}
        scene_of = {s["token"]: names[s["scene_token"]] for s in _table(folder, "sample")}
        frames = defaultdict(list)
        for row in _table(folder, "sample_data"):
            if row["is_key_frame"] and row["calibrated_sensor_token"] in mounted:
                frames[scene_of[row["sample_token"]]].append((row["token"], row["filename"]))
    return dict(frames)


def _scene(entry: str) -> str:
    return f"scene-{int(entry):04d}" if entry.isdecimal() else entry


def _table_folders(root: Path) -> list[Path]:
    """Return the folders of tables, the whole release's before those of its samples."""
    return sorted(filter(Path.is_dir, root.glob("v1.*")), reverse=True)


def _scenes(data: Data, root: Path, split: str) -> list[tuple[Path, str]]:
    """Return the table folder and the name of each scene in a split."""
    entries = [entry for name in SPLITS for entry in getattr(data.split, name)]
    named = {_scene(entry) for entry in entries}
    folders = [root / e for e in entries if e.startswith("v1.") and (root / e).is_dir()]
    homes, scenes = [*folders, *_table_folders(root)], []
    for entry in getattr(data.split, split):
        if root / entry in folders:
            rest = sorted(set(_key_frames(root / entry)) - named)
            scenes += [(root / entry, name) for name in rest]
        elif home := next((f for f in homes if _scene(entry) in _key_frames(f)), None):
            scenes.append((home, _scene(entry)))
        else:
            raise UserError(
                f"split.{split} names {_scene(entry)}, which is not in {root}. For the mini "
                "release, use --set split.train=v1.0-mini split.valid=103,916"
            )
    return scenes


def _label_files(folders: set[Path]) -> dict[str, str]:
    """Return each scan's label file by its token, from those table folders that list labels."""
    labels = {}
    for folder in folders:
        if (folder / "lidarseg.json").exists():
            with reading(folder / "lidarseg.json"):
                for row in _table(folder, "lidarseg"):
                    labels[row["sample_data_token"]] = row["filename"]
    return labels


class NuScenes(Layout):
    """The layout in which a split lists scenes, or a table folder for its remaining scenes."""

    test_scans = 6008

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        scenes = _scenes(data, root, split)
        labels = _label_files({label_root / folder.name for folder, _ in scenes})
        refs = []
        for folder, scene in scenes:
            for token, file in sorted(_key_frames(folder)[scene], key=lambda frame: frame[1]):
                label = labels.get(token, f"lidarseg/{folder.name}/{token}_lidarseg.bin")
                prediction = f"lidarseg/{SPLIT_FOLDERS[split]}/{Path(token).name}_lidarseg.bin"
                refs.append(
                    FileScan(f"{scene}/{token}", prediction, root / file, label_root / label)
                )
        return refs

    def all_entries(self, root: Path) -> list[str]:
        return [folder.name for folder in _table_folders(root)]

    def detect(self, root: Path) -> dict[str, Any] | None:
        whole, mini = (root / "v1.0-trainval").is_dir(), (root / "v1.0-mini").is_dir()
        if not (whole or mini):
            return None
        known = preset_keys("nuscenes", {"classes", "split", "scoring", "score_no_returns"})
        return known if whole else known | {"split": MINI_SPLIT}

    def encode(self, predicted: np.ndarray, classes: ClassMap) -> bytes:
        """Return one byte for each point: its class, since the server takes no ids."""
        return classes.submitted[predicted].astype("u1").tobytes()

    def decode(self, path: Path, points: int, classes: ClassMap) -> np.ndarray:
        predicted = read_labels(path)
        check_counts(path, len(predicted), points)
        if not np.isin(predicted, classes.scored).all():
            raise UserError(
                f"{path}: a nuScenes prediction holds only the classes 1 to {classes.count - 1}."
            )
        return predicted

    def submission_extras(self, split: str | None, method: MethodDescription) -> dict[str, str]:
        assert split
        meta = SUBMISSION_META | {"use_external": method.external_data}
        return {f"{SPLIT_FOLDERS[split]}/submission.json": json.dumps({"meta": meta})}
