"""Labelling many scans into a ROS 2 bag, with the fields that the example node publishes."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.config.sensor import Sensor
from rangeseg.dataset import provenance
from rangeseg.dataset.bags.clouds import frame_id_of, stamp_of
from rangeseg.dataset.bags.writer import BagWriter, Header
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.writing import as_points, plain_type
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.layouts.splitting import FRAME_SECONDS, nanoseconds_of
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.predictor import LabelledScan, Predictor
from rangeseg.modules.predict.editor_clouds import fields_to_keep, height_of

TOPIC = "/labelled"
# For scans that come from files.
FRAME_ID = "lidar"
Message = tuple[np.ndarray, Header]


def message_maker(
    refs: Sequence[ScanRef], predictor: Predictor
) -> Callable[[LabelledScan], Message]:
    """Return the function that turns one of `refs`, once it is labelled, into its message."""
    classes, sensor = ClassMap(predictor.config.data), predictor.config.sensor
    positions = {ref: position for position, ref in enumerate(refs)}

    def message(result: LabelledScan) -> Message:
        provenance.mark(result.scan.xyz, classes.ids[result.classes], predictor.true_keys)
        points, header = _as_recorded(result, sensor, positions[result.ref])
        return _with_labels(points, result, classes), header

    return message


def write_bag(path: Path, messages: Iterable[Message], predictor: Predictor) -> None:
    """Write the predictor's messages as the bag `path`."""
    classes = ClassMap(predictor.config.data)
    about = {
        "labels": "predicted, and no ground truth",
        "weights": predictor.weights,
        "class_ids": json.dumps(classes.ids[:-1].tolist()),
        "class_names": json.dumps(classes.names),
    }
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        bag = BagWriter(file, TOPIC, about)
        for points, header in messages:
            bag.add(points, header)
        bag.finish()


def _as_recorded(result: LabelledScan, sensor: Sensor, position: int) -> Message:
    """Return a scan's points (height, width) with all their fields, and its message's header."""
    ref, scan = result.ref, result.scan
    if isinstance(ref, BagScan):
        data, topic = ref.frame.data(), ref.frame.topic
        header = Header(stamp_of(data, topic), frame_id_of(data, topic), ref.frame.recorded)
        return ref.frame.points(data), header
    # A stamp of 0 would mean "the latest" to ROS, so files without a time begin a step later.
    time = nanoseconds_of(ref) or round((position + 1) * FRAME_SECONDS * 10**9)
    # Viewers take coordinates only in 32 bits.
    fields = fields_to_keep(scan, sensor)
    fields |= {axis: fields[axis].astype(np.float32) for axis in "xyz"}
    return as_points(fields, height_of(scan)), Header(time, FRAME_ID, time)


def _with_labels(points: np.ndarray, result: LabelledScan, classes: ClassMap) -> np.ndarray:
    """Add the fields label, confidence and rgb. An input field of such a name is kept beside."""
    colours = (classes.colours @ np.array([65536, 256, 1])).astype("<u4")
    added = {
        "label": classes.ids[result.classes].astype("<u4"),
        "confidence": np.asarray(result.confidence, "<f4"),
        # RViz and PCL expect a colour's three bytes in a field that is declared as a float.
        "rgb": colours[result.classes].view("<f4"),
    }
    fields = {name: values.reshape(points.shape) for name, values in added.items()}
    kept = {}
    for name in points.dtype.names or ():
        free = name
        while free.lower() in added or (free != name and free in (points.dtype.names or ())):
            free = f"input_{free}"
        kept[free] = points[name]
    fields = kept | fields
    kinds = [(name, plain_type(v.dtype), v.shape[2:]) for name, v in fields.items()]
    labelled = np.zeros(points.shape, np.dtype(kinds, align=True))
    for name, values in fields.items():
        labelled[name] = values
    return labelled
