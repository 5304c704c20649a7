"""HTML pages that need no other file."""

import base64
from collections.abc import Mapping
from importlib.resources import files

import jinja2
import numpy as np
import torch

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.image.projection import project
from rangeseg.modules.drawing.views import birds_eye, in_proportion, png


def embedded(picture: np.ndarray) -> str:
    """Encode an RGB picture (H, W, 3) as a data URL, for the `src` of an image."""
    return "data:image/png;base64," + base64.b64encode(png(picture)).decode()


def both_views(
    cloud: Cloud, sensor: Sensor, colourings: Mapping[str, np.ndarray], size: int
) -> dict[str, tuple[str, str]]:
    """Draw the range view and the view from above for each set of point colours (N, 3).

    Each title gets both pictures as data URLs. The second is `size` pixels wide and high.
    """
    image = project(cloud, sensor)
    valid = cloud.valid.numpy()
    xyz = cloud.points.numpy()[:3, valid]
    # A sensor that looks ahead is at the edge of what it sees, and not in the middle.
    low, high = np.quantile(xyz[:2], [0.02, 0.98], 1) if valid.any() else np.zeros((2, 2))
    radius = max(1, 0.55 * float((high - low).max()))
    pictures = {}
    for title, colours in colourings.items():
        range_view = np.dstack([image.paint(torch.from_numpy(part), 0) for part in colours.T])
        from_above = birds_eye(xyz, colours[valid], radius, size, (low + high) / 2)
        range_view = in_proportion(range_view, image.occupied.numpy(), sensor)
        pictures[title] = embedded(range_view), embedded(from_above)
    return pictures


def page(template: str, **values: object) -> str:
    """Fill in a template of this folder. Text is escaped, so a class name stays a name."""
    loader = jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(template).render(**values)
