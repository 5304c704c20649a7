"""An evaluation as one HTML page that needs no other file."""

import base64
from importlib.resources import files

import jinja2
import numpy as np
import torch

from rangeseg.dataset import pictures
from rangeseg.dataset.projection import project
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.evaluate import Evaluation, Source


def _embedded(picture: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(pictures.png(picture)).decode()


def _views(ref: ScanRef, source: Source, reader: Reader) -> dict[str, tuple[str, str]]:
    """Range view and bird's-eye view, by what they show."""
    cloud, classes = reader.cloud(ref), reader.classes
    assert cloud.classes is not None
    predicted, truth = source(ref, cloud).numpy(), cloud.classes.numpy()
    image, valid = project(cloud, reader.sensor), cloud.valid.numpy()
    xyz = cloud.points.numpy()[:3, valid]
    reach = max(1, float(np.quantile(np.hypot(*xyz[:2]), 0.9))) if valid.any() else 1
    colourings = {
        "truth": classes.colours[truth],
        "prediction": classes.colours[predicted],
        "errors (red)": pictures.error_colours(predicted, truth, classes),
    }
    return {
        title: (
            _embedded(np.dstack([image.paint(torch.from_numpy(part), 0) for part in colours.T])),
            _embedded(pictures.birds_eye(xyz, colours[valid], reach)),
        )
        for title, colours in colourings.items()
    }


def render(evaluation: Evaluation, source: Source, reader: Reader) -> str:
    text = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        text
    )
    total, classes = evaluation.total, reader.classes
    return template.render(
        evaluation=evaluation,
        total=total,
        colours=[bytes(classes.colours[index]).hex() for index in classes.scored],
        shares=total.scored / np.maximum(total.support, 1)[:, None],
        worst=[(ref.id, share, _views(ref, source, reader)) for share, ref in evaluation.worst],
    )
