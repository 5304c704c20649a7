"""`Segmenter`: a trained model as a function from points to labels."""

import warnings
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.config.load import Overrides, sets
from rangeseg.dataset.formats.arrays import fields_of
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.image.features import file_fields, input_columns
from rangeseg.dataset.scan import scan_from
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.predict.load_labeller import LabellerOptions, as_paths, open_model
from rangeseg.modules.user_code import Given

Points = np.ndarray | Tensor
# This names the caller's points in messages. It is never read.
INPUT = FileScan("the input", "", Path("the input"), None)


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=4)  # at the line that called the segmenter


class Segmenter:
    """A trained model as a function: `labels = Segmenter.load(path)(points)`."""

    def __init__(self, labeller: Labeller, *, has_stated_columns: bool = False) -> None:
        self._labeller = labeller
        self._has_stated_columns = has_stated_columns  # the order of the caller's arrays
        self._told_order = False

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
        options = LabellerOptions(overrides, network, device, runtime)
        labeller = options.load_together(models, models[0].configured(overrides), _warn)
        labeller.prepare()
        return cls(labeller, has_stated_columns=sets(overrides, "dataset.sensor.columns"))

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
        sensor = self._labeller.config.sensor
        # The checks of a scan run on the host, wherever a tensor lies.
        points = points.numpy(force=True) if isinstance(points, Tensor) else np.asarray(points)
        source = INPUT.source
        scan = scan_from(fields_of(points, self._columns(points), source), sensor, source)
        (result,) = self._labeller.label([(INPUT, scan, to_cloud(scan, sensor, source))], extras)
        ids = self._labeller.classes.ids[result.classes]
        return (ids, *(getattr(result, name) for name in extras)) if extras else ids

    def _columns(self, points: np.ndarray) -> list[str]:
        """Name the array's columns: x, y, z, intensity and so on, or as in the training files."""
        sensor = self._labeller.config.sensor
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
                stacklevel=3,
            )
        return order
