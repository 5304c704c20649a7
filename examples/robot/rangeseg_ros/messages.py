"""From PointCloud2 to arrays, and from results to clouds and markers."""

from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import Header
from visualization_msgs.msg import Marker, MarkerArray

from rangeseg_ros.objects import Found

TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))
# RViz and PCL expect a colour's three bytes in a field that is declared as a float.
ADDED = {
    "label": PointField.UINT32,
    "confidence": PointField.FLOAT32,
    "rgb": PointField.FLOAT32,
    "obstacle": PointField.UINT32,
}
UNKNOWN_COLOUR, LEAST_SIZE = (255, 255, 255), 0.05


def bytes_of_points(cloud: PointCloud2) -> np.ndarray:
    """(N, point_step), without any padding at the end of a row."""
    data = np.frombuffer(cloud.data, np.uint8)
    row = cloud.width * cloud.point_step
    step = cloud.row_step if row < cloud.row_step <= len(data) // max(cloud.height, 1) else row
    rows = data[: cloud.height * step].reshape(cloud.height, step)
    return rows[:, :row].reshape(cloud.height * cloud.width, cloud.point_step)


def fields_of(cloud: PointCloud2, points: np.ndarray) -> dict[str, np.ndarray]:
    """Values (N,) by their name in lower case, with each point's place in an organised cloud."""
    order = ">" if cloud.is_bigendian else "<"
    rows, columns = np.indices((cloud.height, cloud.width), np.int32).reshape(2, -1)
    fields = {"grid_row": rows, "grid_column": columns} if cloud.height > 1 else {}
    for field in cloud.fields:
        if field.datatype in TYPES:
            kind = np.dtype(order + TYPES[field.datatype])
            raw = points[:, field.offset : field.offset + kind.itemsize]
            fields[field.name.lower()] = raw.view(kind)[:, 0]
    return fields


def labelled_cloud(cloud: PointCloud2, points: np.ndarray, values: list[np.ndarray]) -> PointCloud2:
    """Return the cloud with the `ADDED` fields, whose `values` (N,) have four bytes each."""
    # Records copy a point's bytes at once, where `hstack` would take them one by one.
    given, word = f"V{cloud.point_step}", ">u4" if cloud.is_bigendian else "<u4"
    records = np.rec.fromarrays(
        [points.view(given)[:, 0], *(each.view("u4") for each in values)],
        formats=[given, *[word] * len(values)],
    )
    fields = [
        PointField(
            name=f"input_{field.name}" if field.name in ADDED else field.name,
            offset=field.offset,
            datatype=field.datatype,
            count=field.count,
        )
        for field in cloud.fields
    ]
    fields += [
        PointField(name=name, offset=cloud.point_step + 4 * place, datatype=kind, count=1)
        for place, (name, kind) in enumerate(ADDED.items())
    ]
    joined = np.asarray(records)[:, None].view(np.uint8)
    return _cloud(cloud, fields, joined, (cloud.height, cloud.width), cloud.is_dense)


def part_of(cloud: PointCloud2, points: np.ndarray, mask: np.ndarray) -> PointCloud2:
    """Return the masked points (N, point_step), with the sensor's own fields and no others."""
    kept = points.compress(mask, 0)
    return _cloud(cloud, cloud.fields, kept, (1, len(kept)), is_dense=True)


def _cloud(
    like: PointCloud2,
    fields: list[PointField],
    points: np.ndarray,
    shape: tuple[int, int],
    is_dense: bool,
) -> PointCloud2:
    cloud = PointCloud2(header=like.header, fields=fields, is_bigendian=like.is_bigendian)
    cloud.height, cloud.width = shape
    cloud.point_step, cloud.is_dense = points.shape[1], is_dense
    cloud.row_step = cloud.point_step * cloud.width
    cloud.data.frombytes(np.ascontiguousarray(points))
    return cloud


@cache
def _box(index: int) -> Marker:
    """Return the marker of that index. It is used again, since making one takes long."""
    return Marker(id=index, type=Marker.CUBE)


def markers(objects: list[Found], header: Header, about: dict) -> MarkerArray:
    """Return a box for each object in the place of all earlier ones. Its namespace is its class.

    The next call changes these boxes, so publish them first.
    """
    names = [*about["class_names"], "unknown"]
    colours = [*about["class_colors_rgb"], UNKNOWN_COLOUR]
    result = MarkerArray(markers=[Marker(header=header, action=Marker.DELETEALL)])
    turns = Rotation.from_matrix([found.box.axes for found in objects]).as_quat() if objects else []
    for index, (found, turn) in enumerate(zip(objects, turns, strict=True)):
        box = _box(index)
        box.header, box.ns = header, names[found.number]
        place, way, size, colour = box.pose.position, box.pose.orientation, box.scale, box.color
        place.x, place.y, place.z = found.box.centre.tolist()
        way.x, way.y, way.z, way.w = turn.tolist()
        size.x, size.y, size.z = found.box.size.clip(LEAST_SIZE).tolist()
        colour.r, colour.g, colour.b = (value / 255 for value in colours[found.number])
        colour.a, box.text = 0.5, f"{found.confidence:.2f}"
        result.markers.append(box)
    return result
