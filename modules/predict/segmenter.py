"""`Segmenter`: a trained model as a function from points to labels."""

import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.config.load import Overrides, sets
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.arrays import fields_of
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.image.features import file_fields, input_columns
from rangeseg.dataset.scan import Fields
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.pipeline import Extras
from rangeseg.modules.inference.planning import Object, objects_of, obstacles_of
from rangeseg.modules.inference.predictor import LabelledScan
from rangeseg.modules.predict.load_labeller import LabellerOptions, as_paths, open_model
from rangeseg.modules.user_code import Given

Points = np.ndarray | Tensor
# The sensor is looked at again once the number of points has changed by this factor.
OTHER_SIZE = 1.5


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=5)  # at the line that called the segmenter


@dataclass(frozen=True, eq=False)
class _Input(FileScan):
    """The caller's points, as a scan that needs no reading."""

    points: np.ndarray
    columns: Callable[[np.ndarray, Sensor], list[str]]

    def read_fields(self, sensor: Sensor) -> Fields:
        return fields_of(self.points, self.columns(self.points, sensor), self.source)

    def size(self) -> int:
        return self.points.nbytes


class Segmenter:
    """A trained model as a function: `labels = Segmenter.load(path)(points)`."""

    def __init__(self, models: Sequence[SavedModel], options: LabellerOptions) -> None:
        self._models, self._options = models, options
        # That is the order of the caller's arrays.
        self._has_stated_columns = sets(options.overrides, "dataset.sensor.columns")
        self._told_order = False
        self._labeller = self._as_trained = self._loaded(models)
        self._size = 0  # of the input for which the labeller was chosen
        self._lock = threading.Lock()

    @classmethod
    def load(
        cls,
        path: str | Path | Sequence[str | Path],
        *,
        device: str | torch.device | None = None,
        overrides: Overrides = (),
        network: Given | None = None,
        runtime: str | None = None,
    ) -> Self:
        """Open a model, or a list of models to average. docs/python.md has the arguments."""
        models = list(map(open_model, as_paths(path)))
        return cls(models, LabellerOptions(overrides, network, device, runtime))

    def _loaded(self, models: Sequence[SavedModel]) -> Labeller:
        config = models[0].configured(self._options.overrides)
        labeller = self._options.load_together(models, config, _warn)
        labeller.prepare()
        return labeller

    def _labeller_for(self, given: _Input) -> Labeller:
        """Return the labeller that suits the input's sensor, which is measured on first sight."""
        labeller, size = self._labeller, given.points.size
        # Beams that met nothing in the measured scan may have begun to return.
        is_outgrown = labeller is not self._as_trained and labeller.misses_beams
        if is_outgrown or not self._size / OTHER_SIZE < size < self._size * OTHER_SIZE:
            notes: list[str] = []
            models = [
                adapted(m, [given], self._options.overrides, notes.append) for m in self._models
            ]
            if models[0].is_for_any_sensor:
                return labeller  # it has next to no returns
            is_own = all(map(operator.is_, models, self._models))
            labeller = self._as_trained if is_own else self._loaded(models)
            self._labeller, self._size = labeller, size
            for note in notes[: not self._models[0].is_for_any_sensor]:
                _warn(note)
        return labeller

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each id that a call can return."""
        classes = self._labeller.classes
        return dict(zip(classes.ids.tolist(), [*classes.names, "no label"], strict=True))

    @property
    def class_ids(self) -> np.ndarray:
        """The id (C,) of each column of the probabilities."""
        return self._labeller.classes.ids[:-1].copy()

    @overload
    def __call__(self, points: Points) -> np.ndarray: ...

    @overload
    def __call__(
        self, points: Points, *, confidence: bool = ..., probabilities: bool = ...
    ) -> Any: ...

    def __call__(
        self, points: Points, *, confidence: bool = False, probabilities: bool = False
    ) -> Any:
        """Return the ids (N,) of points (N, columns).

        With `confidence` (N,) or `probabilities` (N, C), return a tuple in that order.
        """
        extras = list(compress(("confidence", "probabilities"), (confidence, probabilities)))
        result, labeller = self._labelled(points, extras)
        ids = labeller.classes.ids[result.classes]
        return (ids, *(getattr(result, name) for name in extras)) if extras else ids

    def obstacles(self, points: Points) -> np.ndarray:
        """Return a mask (N,) of the returns among points (N, columns) that are no free ground."""
        result, labeller = self._labelled(points, [])
        return obstacles_of(result, labeller.classes, labeller.config.sensor)

    def objects(self, points: Points) -> list[Object]:
        """Return the people, vehicles and unknown obstacles among points (N, columns)."""
        result, labeller = self._labelled(points, ["confidence"])
        return objects_of(result, labeller.classes, labeller.config.sensor)

    def _labelled(self, points: Points, extras: Extras) -> tuple[LabelledScan, Labeller]:
        # The checks of a scan run on the host, wherever a tensor lies.
        points = points.numpy(force=True) if isinstance(points, Tensor) else np.asarray(points)
        given = _Input("the input", "", Path("the input"), None, points, self._columns)
        with self._lock:
            labeller = self._labeller_for(given)
        scan = given.read(sensor := labeller.config.sensor)
        (result,) = labeller.label([(given, scan, to_cloud(scan, sensor, given.source))], extras)
        return result, labeller

    def _columns(self, points: np.ndarray, sensor: Sensor) -> list[str]:
        """Name the array's columns: x, y, z, intensity and so on, or as in the training files."""
        if self._has_stated_columns or points.dtype.names or points.ndim < 2:
            return sensor.columns
        width = points.shape[-1]
        order = input_columns(sensor)
        if file_fields(sensor) and width not in (len(order), len(sensor.columns)):
            raise UserError(
                f"the input has {width} columns, and this model takes {len(order)}: "
                f"{', '.join(order)}."
            )
        if width not in (3, len(order)):
            return sensor.columns
        order = order[:width]
        files = [name.lower() for name in sensor.columns]
        moved = any(name in files and files.index(name) != i for i, name in enumerate(order))
        if moved and len(files) == width and not self._told_order:
            self._told_order = True
            warnings.warn(
                f"the input is read as {', '.join(order)}, but the training files held "
                f"{', '.join(files)}. For that order, override dataset.sensor.columns.",
                stacklevel=6,
            )
        return order
