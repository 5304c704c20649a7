"""Pictures of range images and labels, with their lettering. All are RGB (H, W, 3) of uint8."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from rangeseg.common.text import warn
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud

FONT_FILE = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FILE, 13)


@cache
def _alphabet() -> frozenset[str]:
    return frozenset(map(chr, FT2Font(FONT_FILE).get_charmap()))


def drawable(text: str) -> str:
    """Return `text` on one line, with ? for each character that the font lacks."""
    return "".join(c if c in _alphabet() else "?" for c in " ".join(text.split()))


@cache
def _warn_once(names: tuple[str, ...]) -> None:
    warn(f"the pictures' font cannot draw {', '.join(names)}; they show the id instead")


def drawn_names(classes: ClassMap) -> list[str]:
    """Return each class's name for a picture, or its id where the font cannot draw the name."""
    names, lacking = [], []
    for name, raw_id in zip(classes.names, classes.ids, strict=False):
        line = " ".join(name.split())
        if drawable(line) != line:
            lacking.append(line)
            line = f"id {raw_id}"
        names.append(line)
    if lacking:
        _warn_once(tuple(lacking))
    return names


LINE = 20  # the height of a line of text
PAGE_WIDTH, MAX_VIEW_HEIGHT = 1024, 512
TILE_AREA = 100_000  # in pixels, of each view on a sheet
# A range image is sparse if a smaller share of its pixels has a point.
SPARSE, VERY_SPARSE = 0.5, 0.2
UNSCORED, RIGHT, WRONG = (0, 0, 0), (90, 90, 90), (255, 60, 60)


def _occupied(features: np.ndarray) -> np.ndarray:
    return np.asarray(features.any(0))


def _on_scale(shares: np.ndarray, colour_map: int) -> np.ndarray:
    """Return the colours (..., 3) at these `shares` (...) of the way along one of OpenCV's maps."""
    # Through a table, since OpenCV 4 gives None for the values of an empty scan.
    table = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], colour_map)[:, 0, ::-1]
    return table[(shares.clip(0, 1) * 255).astype(np.uint8)]


def _heat(values: np.ndarray, occupied: np.ndarray) -> np.ndarray:
    return _on_scale(values, cv2.COLORMAP_TURBO) * occupied[..., None]


def feature_view(features: np.ndarray, name: str, sensor: Sensor) -> np.ndarray:
    """Draw one channel of the input (channels, H, W), from blue for low to red for high."""
    normalised = features[sensor.features.index(name)]
    if name != "range":
        return _heat(normalised / 5 + 0.5, _occupied(features))
    mean, std = sensor.means[name], sensor.stds[name]
    metres = (normalised * std + mean).clip(0)
    return _heat(np.sqrt(metres / (abs(mean) + 4 * std)), _occupied(features))


def class_view(labels: np.ndarray, features: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Draw the classes (H, W) in their colours, black where the input (channels, H, W) is empty."""
    return classes.colours[labels] * _occupied(features)[..., None]


def error_colours(predicted: np.ndarray, truth: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Return each point's colour (N, 3): red if it is wrong, grey if right, black if ignored."""
    colours = np.where((predicted == truth)[:, None], RIGHT, WRONG).astype(np.uint8)
    colours[~np.isin(truth, classes.scored)] = UNSCORED
    return colours


def doubt_colours(confidence: np.ndarray) -> np.ndarray:
    """Return a colour (N, 3) for each confidence, from bright yellow for 0 to purple for 1."""
    # The map's darkest quarter would vanish on black.
    return _on_scale(1 - 0.75 * confidence.clip(0, 1), cv2.COLORMAP_PLASMA)


def scene_colours(cloud: Cloud) -> np.ndarray:
    """Return each point's colour (N, 3), with a hue by range and a brightness by intensity."""
    points, valid = cloud.points.numpy(), cloud.valid.numpy()
    ranges, intensities = (
        np.sort(values[valid]).searchsorted(values, "right") / max(valid.sum(), 1)
        for values in (np.linalg.norm(points[:3], axis=0), points[3])
    )
    return _heat(0.1 + 0.8 * ranges[:, None], 0.4 + 0.6 * intensities[:, None])[:, 0].astype(
        np.uint8
    )


def with_gaps_filled(picture: np.ndarray, occupied: np.ndarray, radius: float) -> np.ndarray:
    """Give each empty pixel the colour of the nearest `occupied` one (H, W) within `radius`."""
    if not occupied.any():
        return picture
    distance, nearest = cv2.distanceTransformWithLabels(
        (~occupied).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return picture[occupied][nearest - 1] * (distance <= radius)[..., None]


def _aspect(view: np.ndarray, sensor: Sensor) -> float:
    """Return the true height over the true width of a range view, which may be of one sector."""
    span = sensor.span * min(1, view.shape[1] / sensor.img_prop.width)
    return (sensor.fov_up - sensor.fov_down) / span


def in_proportion(
    view: np.ndarray, occupied: np.ndarray, sensor: Sensor, widest: int = PAGE_WIDTH
) -> np.ndarray:
    """Resize a range view to the proportions of the sensor's field of view."""
    if (share := occupied.mean()) < SPARSE:  # single pixels on black show no shape
        view = with_gaps_filled(view, occupied, 1.5 / max(share, 0.01) ** 0.5)
    aspect = _aspect(view, sensor)
    width = round(min(widest, MAX_VIEW_HEIGHT / aspect))
    size = max(width, 1), max(round(width * aspect), min(len(view), 128))  # no beam is lost
    return cv2.resize(view, size, interpolation=cv2.INTER_NEAREST)


def birds_eye(
    xyz: np.ndarray, colours: np.ndarray, radius: float, size: int, centre: ArrayLike = (0, 0)
) -> np.ndarray:
    """Draw points (3, N) from above, `radius` metres round `centre`. Higher ones cover lower."""
    order = np.argsort(xyz[2])
    offsets = xyz[:2, order] - np.reshape(centre, (2, 1))
    rows, columns = np.floor((radius - offsets) / (2 * radius) * size)
    inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < size)
    picture = np.zeros((size, size, 3), np.uint8)
    picture[rows[inside].astype(int), columns[inside].astype(int)] = colours[order][inside]
    return with_gaps_filled(picture, np.asarray(picture.any(2)), 1)


def _write(picture: np.ndarray, text: str, x: int) -> None:
    canvas = Image.fromarray(picture)
    ImageDraw.Draw(canvas).text((x, 2), drawable(text), (235, 235, 235), font())
    picture[:] = np.asarray(canvas)


def _strip(width: int) -> np.ndarray:
    return np.full((LINE, width, 3), 28, np.uint8)


def _legend(classes: ClassMap, shown: Iterable[int], width: int) -> list[np.ndarray]:
    """Return lines of that width with a colour and a name for each class that is `shown`."""
    strips, x = [_strip(width)], 4
    names = drawn_names(classes)
    for index in shown:
        length = round(font().getlength(names[index])) + 30
        if x + length > width:
            strips, x = [*strips, _strip(width)], 4
        strips[-1][4:16, x : x + 12] = classes.colours[index]
        _write(strips[-1], names[index], x + 16)
        x += length
    return strips


def sheet(
    views: Mapping[str, np.ndarray],
    features: np.ndarray,
    sensor: Sensor,
    classes: ClassMap,
    *labels: np.ndarray,
) -> np.ndarray:
    """Lay titled views of the input `features` out, above a legend of the classes in `labels`."""
    usual_width = (TILE_AREA / _aspect(next(iter(views.values())), sensor)) ** 0.5
    across = max(1, min(len(views), round(PAGE_WIDTH / usual_width)))
    # Empty rows tell of an image that does not fit the sensor, so only a far sparser one is filled.
    occupied = _occupied(features) | (_occupied(features).mean() >= VERY_SPARSE)
    tiles = []
    for title, view in views.items():
        picture = in_proportion(view, occupied, sensor, PAGE_WIDTH // across)
        strip = _strip(picture.shape[1])
        _write(strip, title, 4)
        tiles.append(np.vstack([strip, picture]))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % across)
    rows = [np.hstack(tiles[first : first + across]) for first in range(0, len(tiles), across)]
    shown = np.unique(np.concatenate([part.ravel() for part in labels]))
    return np.vstack([*rows, *_legend(classes, shown[shown < classes.count], rows[0].shape[1])])


def png(picture: np.ndarray) -> bytes:
    return cv2.imencode(".png", picture[..., ::-1])[1].tobytes()
