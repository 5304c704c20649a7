"""Labelling many scans into a ROS 2 bag, with the fields that the example node publishes."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.common.outputs import PREDICTED
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.bags.clouds import stamp_of
from rangeseg.dataset.bags.transforms import pose_messages
from rangeseg.dataset.bags.writer import BagWriter, Header
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.writing import as_points, plain_type
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.layouts.times import FRAME_PERIOD, moments_of, name_of
from rangeseg.dataset.provenance import Marker
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import CHECKED, PROPOSED, Fields, ScanRef
from rangeseg.modules.inference.planning import planning_fields
from rangeseg.modules.inference.predictor import LabelledScan, Predictor
from rangeseg.modules.predict.editor_clouds import fields_to_keep, height_of

TOPIC = "/labelled"
# For scans that come from files.
FRAME_ID = "lidar"
Message = tuple[np.ndarray, Header]


def message_maker(
    refs: Sequence[ScanRef], predictor: Predictor, instances: bool
) -> Callable[[LabelledScan], Message]:
    """Return the function that turns one of `refs`, once it is labelled, into its message."""
    reader = Reader(predictor.config)
    marker, moments = Marker(reader, predictor.true_keys), moments_of(list(map(name_of, refs)))
    # A stamp of 0 would mean "the latest" to ROS, so files without a time begin a step later.
    times = {
        ref: (moment.timeline is None and moment.nanoseconds) or position * FRAME_PERIOD
        for position, (ref, moment) in enumerate(zip(refs, moments, strict=True), 1)
    }

    def message(result: LabelledScan) -> Message:
        if result.checked is None or result.checked.min(initial=0) < 0:
            marker.mark(result.ref, result.scan, result.ids(reader.classes))
        points, header = _as_recorded(result, reader.sensor, times[result.ref])
        further = planning_fields(result, reader, instances)
        return _with_labels(points, result, reader.classes, further), header

    return message


def write_bag(
    path: Path, refs: Sequence[ScanRef], messages: Iterable[Message], predictor: Predictor
) -> None:
    """Write the predictor's messages as the bag `path`, with the poses of the scans' own bags."""
    classes = ClassMap(predictor.config.data)
    about = {
        "labels": PREDICTED,
        "weights": predictor.weights,
        "class_ids": json.dumps(classes.ids[:-1].tolist()),
        "class_names": json.dumps(classes.names),
    }
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        bag = BagWriter(file, TOPIC, about)
        for place in dict.fromkeys(ref.frame.bag for ref in refs if isinstance(ref, BagScan)):
            for poses in pose_messages(place):
                bag.copy(poses)
        for points, header in messages:
            bag.add(points, header)
        bag.finish()


def _as_recorded(result: LabelledScan, sensor: Sensor, time: int) -> Message:
    """Return a scan's points (height, width) with all their fields, and its message's header."""
    ref, scan = result.ref, result.scan
    if isinstance(ref, BagScan):
        data, topic = ref.frame.data(), ref.frame.topic
        header = Header(stamp_of(data, topic), ref.frame.frame_id, ref.frame.recorded)
        return ref.frame.points(data), header
    # Viewers take coordinates only in 32 bits.
    fields = fields_to_keep(scan, sensor)
    fields |= {axis: fields[axis].astype(np.float32) for axis in "xyz"}
    return as_points(fields, height_of(scan)), Header(time, FRAME_ID, time)


def _with_labels(
    points: np.ndarray, result: LabelledScan, classes: ClassMap, further: Fields
) -> np.ndarray:
    """Add the labels with their confidence, colour and trace. A field in the way is renamed."""
    colours = (classes.colours @ np.array([65536, 256, 1])).astype("<u4")
    added = {
        "label": result.ids(classes),
        "confidence": np.asarray(result.confidence, "<f4"),
        # RViz and PCL expect a colour's three bytes in a field that is declared as a float.
        "rgb": colours[result.classes].view("<f4"),
        **further,
        PROPOSED: result.ids(classes),
        **({} if result.checked is None else {CHECKED: result.checked >= 0}),
    }
    fields = {name: values.reshape(points.shape) for name, values in added.items()}
    kept = {}
    for name in points.dtype.names or ():
        free = name
        while free.lower() in (*added, CHECKED) or (
            free != name and free in (points.dtype.names or ())
        ):
            free = f"input_{free}"
        kept[free] = points[name]
    fields = kept | fields
    kinds = [(name, _ros_type(v), v.shape[2:]) for name, v in fields.items()]
    labelled = np.zeros(points.shape, np.dtype(kinds, align=True))
    for name, values in fields.items():
        labelled[name] = values
    return labelled


def _ros_type(values: np.ndarray) -> np.dtype:
    """Return a type for the values that every ROS knows. None has integers of 64 bits."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return plain_type(values.dtype)
    narrow = (np.dtype(code) for code in ("<i4", "<u4"))
    return next((kind for kind in narrow if (values.astype(kind) == values).all()), np.dtype("<f8"))
