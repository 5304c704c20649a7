"""An ONNX file in the place of a checkpoint: writing and reading its metadata, and its labeller."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch

from rangeseg.common.errors import UserError, reading
from rangeseg.common.outputs import digest
from rangeseg.config.arch import Arch
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import Config, effect_of, restore_config
from rangeseg.config.migrate import FORMAT, data_of_earlier_export, lift_export
from rangeseg.config.schema import Affects
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.identity import without_names
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.image.features import input_columns
from rangeseg.dataset.image.rows import ring_order
from rangeseg.dataset.scan import INTENSITY_FIELDS, Scan
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.labeller import Labeller, Timer
from rangeseg.modules.inference.pipeline import Extras, Outputs
from rangeseg.modules.onnx.graph import with_outputs
from rangeseg.modules.onnx.runtimes import Session, StagedGraph, choose_runtime

# The column after x, y, z and the intensity, if rows do not follow from the angle.
RING_COLUMN = 4
IMAGE_ROW = "image row"
NEEDS_32_BITS = (
    "32-bit floats, since 16 bits move points into other pixels and voxels. In OpenVINO set "
    "INFERENCE_PRECISION_HINT to f32, and in TensorRT leave fp16 off"
)
# Exported files get shared, so these keys of the data file are cleared in them.
PRIVATE: dict[str, Any] = {
    "name": "data",
    "root": None,
    "label_root": None,
    "train_label_root": None,
    "topic": None,
    "poses": [],
    "split": {},
}


def graph_columns(sensor: Sensor) -> list[str]:
    """Return the names of the columns of the point form's input.

    The graph cannot unfold a scan, so for `rows: unfold` its caller gives each point's image row.
    """
    columns = input_columns(sensor)
    if sensor.rows == "unfold":
        columns.insert(RING_COLUMN, IMAGE_ROW)
    return columns


def graph_input(
    scan: Scan, cloud: Cloud | None, sensor: Sensor, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    """Return the point form's input (N, columns), which holds the scan's values as read.

    Without a `cloud`, the scan's ring is taken for its image row.
    """
    columns = [*scan.xyz.T, 0 if scan.intensity is None else scan.intensity]
    if sensor.rows_are_given:
        # The graph looks a ring's row up, so a point gets the ring of the row that it should have.
        rows = None if cloud is None else np.asarray(cloud.rows).astype(int)
        columns.append(scan.ring if rows is None else np.take(ring_order(sensor), rows))
    columns += [scan.fields[name] for name in graph_columns(sensor)[len(columns) :]]
    points = np.empty((len(scan), len(columns)), np.float32, order)
    for index, values in enumerate(columns):
        points[:, index] = values
    return points


def _field_names(sensor: Sensor) -> list[list[str]]:
    """Return the fields that may hold each input column; none if the model does not read it."""
    names = [[column] for column in graph_columns(sensor)]
    if sensor.intensity_field.lower() == "auto":
        names[3] = list(INTENSITY_FIELDS)
    if not sensor.has_intensity:
        names[3] = []
    return names


def metadata_of(model: SavedModel, config: Config, form: str) -> dict[str, Any]:
    """Return the metadata for an exported model. docs/robots.md describes its keys."""
    classes, plain = ClassMap(config.data), config.plain()
    plain["data"] |= PRIVATE
    plain["arch"]["dataset"]["sensor"]["name"] = "sensor"  # `init` names it after the scans' folder
    plain["arch"]["network"]["args"] = {}  # they may hold paths, such as a teacher's
    return {
        "form": form,
        "precision": "fp32",
        "columns": graph_columns(config.sensor),
        "fields": _field_names(config.sensor),
        "sensor": plain["arch"]["dataset"]["sensor"],
        "post": plain["arch"]["post"],
        "class_names": classes.names,
        "class_ids": classes.ids[:-1].tolist(),
        "class_colors_rgb": classes.colours[:-1].tolist(),
        "ignored_classes": np.flatnonzero(classes.ignored).tolist(),
        "ground_classes": np.flatnonzero(classes.is_ground).tolist(),
        "object_sizes": [classes.sizes.get(index) for index in range(classes.count)],
        "needs": NEEDS_32_BITS,
        "rangeseg": {
            "format": FORMAT,
            "config": plain,
            "profile": model.profile,
            "trained_on": without_names(model.trained_on),
            "pretrained": model.pretrained,
        },
    }


def data_path(path: Path) -> Path:
    """Return the place of the file that tells the exported model at `path` where its scans are."""
    return path.with_suffix(".data.json")


def data_note(content: bytes, config: Config) -> str:
    """Return that file's text: the `PRIVATE` keys, and the digest of the model that they are of."""
    data = config.plain()["data"]
    note = {"model": digest(content), "data": {key: data[key] for key in PRIVATE}}
    return json.dumps(note, indent=1) + "\n"


def _private_keys(path: Path, model_digest: str) -> dict[str, Any]:
    """Return the `PRIVATE` keys of the model at `path`, or none if nothing tells them."""
    if data_path(path).is_file():
        with reading(data_path(path)):
            note = json.loads(data_path(path).read_bytes())
            if note["model"] == model_digest:
                return dict(note["data"])
    return data_of_earlier_export(model_digest)


@dataclass(frozen=True, kw_only=True)
class ExportedModel(SavedModel):
    """An ONNX file that takes points and gives their labels. Its `weights` are empty."""

    config: Config
    content: bytes
    precision: str
    outputs: list[str]


def read_exported(path: Path, content: bytes) -> ExportedModel:
    """Return the model in the bytes of an ONNX file, which must be of the point form."""
    file_digest = digest(content)
    with reading(path):
        model = onnx.load_from_string(content)
        stored = {entry.key: entry.value for entry in model.metadata_props}
        if "class_ids" not in stored:
            raise UserError(f"{path} is no whole file of `rangeseg export`.")
        if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            raise UserError(f"{path} has its weights in other files. Export the model again.")
        metadata = lift_export(stored, path)
        if metadata["form"] != "points":
            raise UserError(f"{path} is the image form. Export the model without --image.")
        entry = metadata["rangeseg"]
        entry["config"]["data"] |= _private_keys(path, file_digest)
        return ExportedModel(
            path=path,
            digest=file_digest,
            weights={},
            content=content,
            config=restore_config(entry["config"], str(path)),
            precision=metadata["precision"],
            outputs=[output.name for output in model.graph.output],
            profile=entry["profile"],
            trained_on=entry["trained_on"],
            pretrained=entry["pretrained"],
        )


class OnnxLabeller(Labeller):
    """A labeller whose graph takes a scan's values as they were read, and gives their labels."""

    def __init__(
        self, model: SavedModel, config: Config, runtime: str | None, warn: Callable[[str], None]
    ) -> None:
        super().__init__(model, config, warn)
        assert isinstance(model, ExportedModel)
        self.exported, self.precision = model, model.precision
        self._refuse_changes()
        self.runtime = choose_runtime(runtime)
        self._sessions: dict[tuple[str, ...], Session] = {}  # by the names of their outputs
        ids = ClassMap(model.config.data).ids
        self._class_of_id = np.zeros(NO_LABEL + 1, np.int64)
        self._class_of_id[ids] = np.arange(len(ids))

    def _refuse_changes(self) -> None:
        """Refuse an override of a key that is fixed in the graph, as it could have no effect."""
        exported, asked = self.exported.config, self.config
        keys = [key for key, _, _ in exported.differences(asked, Affects.COURSE)]
        fixed = [key for key in keys if key.partition(".")[0] in Arch.model_fields]
        fixed = [key for key in fixed if effect_of(key) != Affects.READING]
        if exported.sensor.has_intensity != asked.sensor.has_intensity:
            fixed.append("dataset.sensor.intensity_field")
        if not np.array_equal(ClassMap(exported.data).ignored, self.classes.ignored):
            fixed.append("which classes are ignored")
        if fixed:
            raise UserError(
                f"{fixed[0]} is fixed in {self.model.path}. Export the checkpoint again with that "
                "value in --set."
            )

    def prepare(self, extras: Extras = ()) -> None:
        self._session(extras)

    def _session(self, extras: Extras) -> Session:
        """Return a session that computes the labels and `extras`, and compile it on first use."""
        if "probabilities" in extras:
            raise UserError(
                f"{self.model.path} gives only each label's confidence. For probabilities, and for "
                "averaging models, use its checkpoint."
            )
        if lacking := [name for name in extras if name not in self.exported.outputs]:
            raise UserError(
                f"{self.model.path} gives no {lacking[0]}. Export the checkpoint again."
            )
        # A runtime computes all outputs, and the confidence would add a tenth to its time.
        names = ("labels", *extras)
        if names not in self._sessions:
            graph = with_outputs(self.exported.content, names)
            self._sessions[names] = self.runtime.opened(graph, self.model.path)
        return self._sessions[names]

    def predict(self, scan: Scan, cloud: Cloud, extras: Extras = ()) -> Outputs:
        points = graph_input(scan, cloud, self.config.sensor, self.runtime.order)
        ids, *others = self._session(extras)(points)
        tensors = map(torch.from_numpy, (self._class_of_id.take(ids), *others))
        return dict(zip(("classes", *extras), tensors, strict=True))

    def time_stages(self, scan: Scan, cloud: Cloud, timed: Timer) -> None:
        self._stages(graph_input(scan, cloud, self.config.sensor, self.runtime.order), timed=timed)

    @cached_property
    def _stages(self) -> StagedGraph:
        return StagedGraph(with_outputs(self.exported.content, ["labels"]), self.runtime.of_stage)

    def __str__(self) -> str:
        return f"{self.runtime.name}, {self.precision}"
